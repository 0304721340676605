{# A work-group computes one tile, or a slice of its sum, and each of its warps a part, held as blocks of 16 × 8 sums.
   A step stages 128 bytes of every row and column in local memory, as eight chunks at `chunk ^ (row & 7)`, a few steps
   ahead of the products. Where the unit is `emulated`, plain C stands for each instruction.
   The columns are staged out of order, so that the sums which one work-item ends up with lie side by side. #}
{% import "common/epilogue.cl" as epilogue with context %}
{% import "nvidia/split_k.cl" as split_k with context %}
{% import "nvidia/ptx.cl" as ptx %}
{% set unit = tile.unit %}
{% set down, blocks = tile.part_rows // 16, tile.part_columns // 8 %}
{% set sweep = items // 8 %}
{% set stage = (tile.rows + tile.columns) * 128 %}
{% set overlap = 1 if unit == "wgmma" and tile.stages > 3 else 0 %}
{% set ahead = tile.stages - 1 - overlap %}
{% set is_even = run is integer and run % tile.depth == 0 %}
{% set masked = hooks.is_padded and taps is integer and taps < 32 %}
{{ local("uint4", "memory", local_bytes // 16) }}
{% if emulated %}
const uint start = 0;
{% else %}
const uint start = {{ "((uint)(size_t)memory + 1023) & ~1023u" if unit == "wgmma" else "(uint)(size_t)memory" }};
{% endif %}
const int id = get_local_id(0), warp = id / 32, member = id % 32;
{% if unit == "wgmma" %}
int team = 0;  // of four warps
{{ ptx.agree("team", "warp / 4") if items > 128 }}
const int top = team * {{ 64 * down }} + warp % 4 * 16, edge = 0, spacing = 64;
{% else %}
{% set across = tile.columns // tile.part_columns %}
const int top = warp / {{ across }} * {{ tile.part_rows }}, edge = warp % {{ across }} * {{ tile.part_columns }}, spacing = 16;
{% endif %}
const idx bands = {{ c(bands) }}, panels = {{ c(panels) }}, steps = {{ c(steps) }}, chunks = QUO({{ c(run) }}, {{ lanes }});
const idx item = QUO(worker, {{ tile.split_k }}), slice = REM(worker, {{ tile.split_k }});
const idx panel = REM(item, panels), band = REM(QUO(item, panels), bands), g = QUO(item, panels * bands);
const idx begin = QUO(slice * steps, {{ tile.split_k }}), end = QUO((slice + 1) * steps, {{ tile.split_k }});
global const {{ hooks.image_type() }} *image = {{ hooks.image() }};
{{ ptx.opaque("image") if not emulated }}
global const uint4 *weights = (global const uint4 *){{ hooks.weights(lanes) }} + (g * panels + panel) * steps * {{ tile.columns * 8 }} + id;

{% macro each_row() %}
    #pragma unroll
    for (int i = 0; i < {{ tile.rows // sweep }}; i++) {
        const int row = id / 8 + i * {{ sweep }};
        const idx m = MIN(band * {{ tile.rows }} + row, {{ c(rows - 1) }});
        {{ caller() }}
    }
{% endmacro %}
{% macro place(row, chunk) %}({{ row }}) * 128 + (({{ chunk }}) ^ (({{ row }}) & 7)) * 16{% endmacro %}
{% macro copy(to, source, valid) %}
{% if emulated %}
    memory[({{ to }}) / 16] = {{ valid }} ? *(global const uint4 *)({{ source }}) : (uint4)0;
{% else %}
    {{ ptx.copy(to, source, valid) }}
{% endif %}
{% endmacro %}
{% macro fetch(step, slot, left=true, right=true) %}
    if ({{ step }} < end) {
        const uint to = start + {{ slot }};
        {% if left %}
        {# Where a step lies within one tap, all work-items share this arithmetic, and a GPU does it once for them. #}
        {% if is_even %}
        const idx tap = {{ "0" if taps is integer and taps == 1 else "QUO(%s, %d)" % (step, run // tile.depth) }};
        const idx along = ({{ step }} - tap * {{ run // tile.depth }}) * {{ tile.depth }} + id % 8 * {{ lanes }};
        {% else %}
        const idx chunk = ({{ step }}) * 8 + id % 8, tap = QUO(chunk, chunks), along = (chunk - tap * chunks) * {{ lanes }};
        {% endif %}
        const idx further = ({{ hooks.tap_offset() }}) + along;
        {% call each_row() %}
            const bool valid = {{ "masks[i] & 1u << MIN(tap, 31)" if masked else hooks.inside() ~ ("" if is_even else " & (tap < %s)" % c(taps)) }};
            {{ copy("to + " ~ place("row", "id % 8"), "image + (offsets[i] + further)", "valid") }}
        {% endcall %}
        {% endif %}
        {% if right %}
        #pragma unroll
        for (int i = 0; i < {{ -(-tile.columns // sweep) }}; i++) {
            const int column = id / 8 + i * {{ sweep }}, own = column % {{ 4 * lanes }};
            const int row = column - own + own % {{ lanes }} / 2 * 8 + own / {{ lanes }} * 2 + own % 2;
            {{ "if (column < %d)" % tile.columns if tile.columns % sweep }}
            {
                {{ copy("to + %d + %s" % (tile.rows * 128, place("row", "id % 8")), "weights + (%s) * %d + i * %d" % (step, tile.columns * 8, items), "true") }}
            }
        }
        {% endif %}
    }
    {{ ptx.end_copies() if left and not emulated }}
{% endmacro %}

idx offsets[{{ tile.rows // sweep }}];
{% if masked %}
uint masks[{{ tile.rows // sweep }}];
{% endif %}
{% call each_row() %}
    offsets[i] = {{ hooks.row_offset() }};
    {% if masked %}
    masks[i] = 0;
    #pragma unroll
    for (idx tap = 0; tap < {{ taps }}; tap++) masks[i] |= (uint)({{ hooks.inside() }}) << tap;
    {% endif %}
{% endcall %}
float sums[{{ down }}][{{ blocks }}][4] = {0};
{% if is_early %}
#pragma unroll
for (int step = 0; step < {{ ahead }}; step++) {
    {{ fetch("begin + step", "step * %d" % stage, left=false) }}
}
{% endif %}
$wait
#pragma unroll
for (int step = 0; step < {{ ahead }}; step++) {
    {{ fetch("begin + step", "step * %d" % stage, right=not is_early) }}
}

{% macro advance(slot) %}{{ slot }} = {{ slot }} == {{ (tile.stages - 1) * stage }} ? 0 : {{ slot }} + {{ stage }}{% endmacro %}
uint used = 0, filled = {{ ahead * stage }};
#pragma unroll 1
for (idx step = begin; step < end; step++, {{ advance("used") }}, {{ advance("filled") }}) {
    {{ ptx.await_copies(ahead - 1) if not emulated }}
    {{ ptx.hopper("fence.proxy.async.shared::cta") if unit == "wgmma" }}
    barrier(CLK_LOCAL_MEM_FENCE);
    const uint left = start + used, right = left + {{ tile.rows * 128 }};
{% if unit == "wgmma" %}
    const uint a = left + team * {{ 64 * 128 * down }} >> 4, b = right >> 4;
    {{ ptx.hopper("wgmma.fence.sync.aligned") }}
    {% for k in range(4) %}
    {% for i in range(down) %}
    {{ ptx.wgmma(operands, i, tile.columns, ptx.descriptor("a", 2 * k + 512 * i), ptx.descriptor("b", 2 * k)) }}
    {% endfor %}
    {% endfor %}
    {{ ptx.hopper("wgmma.commit_group.sync.aligned") }}
    {{ fetch("step + %d" % ahead, "filled") }}
    {{ ptx.hopper("wgmma.wait_group.sync.aligned %d" % overlap) }}
{% elif unit == "mma" %}
    {{ fetch("step + %d" % ahead, "filled") }}
    #pragma unroll
    for (int k = 0; k < 8; k += 2) {
        uint a[{{ down }}][4], b[{{ blocks // 2 }}][4];
        {% for i in range(down) %}
        {{ ptx.load_blocks("a[%d]" % i, "left + %d + " % (i * 2048) ~ place("top + member % 16", "k + member / 16")) }}
        {% endfor %}
        {% for j in range(blocks // 2) %}
        {{ ptx.load_blocks("b[%d]" % j, "right + %d + " % (j * 2048) ~ place("edge + member / 16 * 8 + member % 8", "k + member / 8 % 2")) }}
        {% endfor %}
        {% for i in range(down) %}
        {% for j in range(blocks) %}
        {{ ptx.mma(operands, "sums[%d][%d]" % (i, j), "a[%d]" % i, "b[%d][%d]" % (j // 2, j % 2 * 2), "b[%d][%d]" % (j // 2, j % 2 * 2 + 1)) }}
        {% endfor %}
        {% endfor %}
    }
{% else %}
    {{ fetch("step + %d" % ahead, "filled") }}
    for (int at = 0; at < {{ down * blocks * 4 * 8 }}; at++) {
        const int k = at % 8, sum = at / 8 % 4, j = at / 32 % {{ blocks }}, i = at / {{ 32 * blocks }};
        const int row = top + i * spacing + member / 4 + sum / 2 * 8, column = edge + j * 8 + member % 4 * 2 + sum % 2;
        const uint4 a = memory[(left + {{ place("row", "k") }}) / 16], b = memory[(right + {{ place("column", "k") }}) / 16];
        {% if operands == "fp16" %}
        const float8 products = from_float16_8(as_ushort8(a)) * from_float16_8(as_ushort8(b));
        sums[i][j][sum] += dot(products.lo + products.hi, (float4)1);
        {% else %}
        sums[i][j][sum] += dot(as_float4(a & 0xffffe000u), as_float4(b & 0xffffe000u));
        {% endif %}
    }
{% endif %}
}
{% if unit == "wgmma" %}
{{ ptx.hopper("wgmma.wait_group.sync.aligned 0") }}
{% for i in range(down) %}
{{ ptx.hold(i, tile.columns) }}
{% endfor %}
{% endif %}
{{ split_k.add_up(down, blocks) if tile.split_k > 1 }}

#pragma unroll
for (int i = 0; i < {{ 2 * down }}; i++) {
    {{ epilogue.row("band * %d + top + i / 2 * spacing + i %% 2 * 8 + member / 4" % tile.rows) }}
    #pragma unroll
    for (int j = 0; j < {{ blocks }}; j += {{ lanes // 2 }}) {
        const idx column = panel * {{ tile.columns }} + edge + j * 8 + member % 4 * {{ lanes }};
        const float{{ lanes }} sum = (float{{ lanes }})({% for k in range(lanes) %}sums[i / 2][j + {{ k // 2 }}][i % 2 * 2 + {{ k % 2 }}]{{ ", " if not loop.last }}{% endfor %});
        {{ epilogue.store("sum") }}
    }
}
