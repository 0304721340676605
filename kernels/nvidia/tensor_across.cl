{# Tensor cores on sides that lie across the sum, as a layer's input and its cotangent do in a gradient of weights.
   A step stages 32 lines of each side, a line for each term. The instruction wants its operands in neighbouring
   registers, so a work-item loads just what one block of 16 × 8 sums takes: wider loads would all have to be moved. #}
{% import "common/epilogue.cl" as epilogue with context %}
{% import "nvidia/ptx.cl" as ptx %}
{% set down, blocks, across = tile.part_rows // 16, tile.part_columns // 8, tile.columns // tile.part_columns %}
{% set stage, ahead = (tile.rows + tile.columns) * 8, tile.stages - 1 %}
{{ local("uint4", "memory", local_bytes // 16) }}
const uint id = get_local_id(0), warp = id / 32, foursome = id % 32 / 4, own = id % 4;
const uint top = warp / {{ across }} * {{ tile.part_rows }}, edge = warp % {{ across }} * {{ tile.part_columns }};
const idx bands = {{ c(bands) }}, panels = {{ c(panels) }}, steps = {{ c(steps) }};
const idx item = worker, panel = REM(item, panels), band = REM(QUO(item, panels), bands), g = QUO(item, panels * bands);

{# The swizzle keeps the work-items that use local memory together in different banks. #}
{% macro place(width, line, vector) %}({{ line }}) * {{ width // 4 }} + (({{ vector }}) ^ (({{ line }}) % 2 * 4 + (({{ line }}) & 2))){% endmacro %}
{% macro word(side, width, line, at) %}{{ side }} + ({{ place(width, line, "(%s) / 4" % at) }}) * 4 + ({{ at }}) % 4{% endmacro %}
{% macro stage_in(side, name, start, first, width, size) %}
    #pragma unroll
    for (int i = 0; i < {{ width // 32 }}; i++) {
        const idx {{ name }} = MIN({{ first }} * {{ width // 4 }} + i * 8 + (int)id % 8, {{ c(size // 4 - 1) }});
        {% set image, offset, inside = hooks.vector(side, name) %}
        const bool valid = (k < {{ c(run) }}) & {{ inside }};
        const int to = {{ start }} + {{ place(width, "line", "i * 8 + id % 8") }};
        global const uint4 *source = (global const uint4 *)({{ image }} + (valid ? {{ offset }} : 0));
        {{ "memory[to] = valid ? *source : (uint4)0;" if emulated else ptx.copy("(uint)(size_t)memory + to * 16", "source", "valid", again=side == "left" and hooks.has_overlaps) }}
    }
{% endmacro %}
{% macro fetch(step) %}
    if ({{ step }} < steps) {
        const int left = (uint)({{ step }}) % {{ tile.stages }} * {{ stage }}, right = left + {{ tile.rows * 8 }};
        #pragma unroll
        for (int sweep = 0; sweep < {{ 256 // items }}; sweep++) {
            const int line = id / 8 + sweep * {{ items // 8 }};
            const idx k = ({{ step }}) * 32 + line, tap = 0;
            {{ stage_in("left", "m", "left", "band", tile.rows, rows) }}
            {{ stage_in("right", "n", "right", "panel", tile.columns, columns) }}
        }
    }
    {{ ptx.end_copies() if not emulated }}
{% endmacro %}

float sums[{{ down }}][{{ blocks }}][4] = {0};
#pragma unroll
for (int step = 0; step < {{ ahead }}; step++) {
    {{ fetch("step") }}
}
#pragma unroll 1
for (idx step = 0; step < steps; step++) {
    {{ ptx.await_copies(ahead - 1) if not emulated }}
    barrier(CLK_LOCAL_MEM_FENCE);
    {{ fetch("step + %d" % ahead) }}
    local const uint *left = (local const uint *)(memory + (uint)step % {{ tile.stages }} * {{ stage }}), *right = left + {{ tile.rows * 32 }};
{% if emulated %}
    for (int at = 0; at < {{ down * blocks * 4 * 32 }}; at++) {
        const int k = at % 32, sum = at / 32 % 4, j = at / 128 % {{ blocks }}, i = at / {{ 128 * blocks }};
        const uint a = *({{ word("left", tile.rows, "k", "top + i * 16 + foursome * 2 + own % 2") }});
        const uint b = *({{ word("right", tile.columns, "k", "edge + j * 8 + own / 2 * 4 + sum") }});
        sums[i][j][sum] += as_float(a & 0xffffe000u) * as_float(b & 0xffffe000u);
    }
{% else %}
    #pragma unroll
    for (int k = 0; k < 32; k += 8) {
        uint a[{{ down }}][4], b[{{ blocks }}][2];
        {% for half in range(2) %}
        {% for i in range(down) %}
        {
            const uint2 pair = *(local const uint2 *)({{ word("left + (k + %d) * %d + %d" % (4 * half, tile.rows, i // 2 * 32), tile.rows, "own", "top + %d + foursome * 2" % (i % 2 * 16)) }});
            a[{{ i }}][{{ 2 * half }}] = pair.x, a[{{ i }}][{{ 2 * half + 1 }}] = pair.y;
        }
        {% endfor %}
        {% for j in range(blocks) %}
        b[{{ j }}][{{ half }}] = *({{ word("right + (k + %d) * %d + %d" % (4 * half, tile.columns, j // 4 * 32), tile.columns, "own", "edge + %d + foursome" % (j % 4 * 8)) }});
        {% endfor %}
        {% endfor %}
        {% for i in range(down) %}
        {% for j in range(blocks) %}
        {{ ptx.mma("tf32", "sums[%d][%d]" % (i, j), "a[%d]" % i, "b[%d][0]" % j, "b[%d][1]" % j) }}
        {% endfor %}
        {% endfor %}
    }
{% endif %}
}

#pragma unroll
for (int i = 0; i < {{ down }}; i++) {
    {{ epilogue.row("band * %d + (int)(top + i * 16 + foursome * 2 + own %% 2)" % tile.rows) }}
    #pragma unroll
    for (int j = 0; j < {{ blocks }}; j++) {
        const idx column = panel * {{ tile.columns }} + (int)(edge + j * 8 + own / 2 * 4);
        float4 sum = (float4)(sums[i][j][0], sums[i][j][1], sums[i][j][2], sums[i][j][3]);
        {% if not emulated %}
        // Two neighbours hold two columns each of two rows, and trade so that each has four of one.
        float first, second;
        {{ ptx.swap("first", "own % 2 ? sum.s0 : sum.s2", 1) }}
        {{ ptx.swap("second", "own % 2 ? sum.s1 : sum.s3", 1) }}
        sum = own % 2 ? (float4)(first, second, sum.hi) : (float4)(sum.lo, first, second);
        {% endif %}
        {{ epilogue.store("sum") }}
    }
}
