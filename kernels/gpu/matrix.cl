{# A product on a matrix instruction, which a row of data describes. A work-group computes one tile, and each team of
   `width` work-items a part of it, in blocks of the instruction's size. Both sides pass through two local buffers as
   halves, with a line for each row or column, and the next step is fetched into registers while this one is multiplied.
   The sums leave through local memory too, a band of blocks at a time, so that they can be stored as vectors. #}
{% import "common/epilogue.cl" as epilogue with context %}
{% import "gpu/sides.cl" as sides with context %}
{% set across, down = tile.columns // tile.part_columns, tile.rows // tile.part_rows %}
{% set blocks_down, blocks_across = tile.part_rows // instruction.rows, tile.part_columns // instruction.columns %}
{% set pitch, fours = tile.depth + 8, tile.depth // 4 %}
{% set a_count, b_count = tile.rows * fours, tile.columns * fours %}
{% set a_loads, b_loads = -(-a_count // items), -(-b_count // items) %}
{% set stage = (tile.rows + tile.columns) * pitch %}
{% set left, right, result = instruction.left, instruction.right, instruction.sums %}
{% set unroll = "#pragma unroll 1" if instruction.is_emulated else "#pragma unroll" %}
{{ local("uint4", "memory", local_bytes // 16) }}
local ushort *halves = (local ushort *)memory;
const int id = get_local_id(0), lane = id % {{ instruction.width }}, team = id / {{ instruction.width }}, x = team % {{ across }}, y = team / {{ across }};
const idx bands = {{ c(bands) }}, panels = {{ c(panels) }}, per_tap = QUO({{ c(run) }}, {{ tile.depth }});
const idx item = worker, panel = REM(item, panels), band = REM(QUO(item, panels), bands), g = QUO(item, panels * bands);
const idx steps = ({{ c(taps) }}) * per_tap;
{% if not readings.right %}
{% set weight = "uint2" if sides.as_stored.right else "float4" %}
global const {{ weight }} *b = (global const {{ weight }} *){{ hooks.weights(4) }} + (g * panels + panel) * steps * {{ b_count }};
{% endif %}
{{ "uint2" if sides.as_stored.left else "float4" }} a_next[{{ a_loads }}];
{{ "uint2" if sides.as_stored.right else "float4" }} b_next[{{ b_loads }}];
float{{ result.size }} sums[{{ blocks_down }}][{{ blocks_across }}];
#pragma unroll
for (int i = 0; i < {{ blocks_down }}; i++)
    #pragma unroll
    for (int j = 0; j < {{ blocks_across }}; j++) sums[i][j] = 0;

{% macro each(loads, count) %}
    #pragma unroll
    for (int i = 0; i < {{ loads }}; i++) {
        const int at = id + i * {{ items }};
        {{ "if (at < " ~ count ~ ")" if count % items }}
        {
            {{ caller() }}
        }
    }
{% endmacro %}
{% macro stage_in(start, fetched, side, width) %}
{% set stored = sides.as_stored[side] %}
{% set floats = "from_%s_4(as_ushort4(%s))" % (stored, fetched) if stored else fetched %}
    const ushort4 value = {{ "as_ushort4(%s)" % fetched if stored == half else "to_%s_4(%s)" % (half, floats) }};
{% if readings[side] == "across" %}
    local ushort *to = halves + {{ start }} + at % {{ width // 4 }} * {{ 4 * pitch }} + at / {{ width // 4 }};
    {% for line in range(4) %}
    to[{{ line * pitch }}] = value.s{{ line }};
    {% endfor %}
{% else %}
    *(local ushort4 *)(halves + {{ start }} + at / {{ fours }} * {{ pitch }} + at % {{ fours }} * 4) = value;
{% endif %}
{% endmacro %}
{% macro fetch(step) %}
    const idx tap = QUO({{ step }}, per_tap), along = {{ step }} - tap * per_tap;
    {% call each(a_loads, a_count) %}
        {{ sides.load("a_next[i]", "left", "m", "band", tile.rows, rows) }}
    {% endcall %}
    {% call each(b_loads, b_count) %}
        {% if readings.right %}
        {{ sides.load("b_next[i]", "right", "n", "panel", tile.columns, columns) }}
        {% else %}
        b_next[i] = b[{{ step }} * {{ b_count }} + at];
        {% endif %}
    {% endcall %}
{% endmacro %}
{% macro put(buffer) %}
    {% call each(a_loads, a_count) %}
        {{ stage_in("%s * %d" % (buffer, stage), "a_next[i]", "left", tile.rows) }}
    {% endcall %}
    {% call each(b_loads, b_count) %}
        {{ stage_in("%s * %d + %d" % (buffer, stage, tile.rows * pitch), "b_next[i]", "right", tile.columns) }}
    {% endcall %}
{% endmacro %}
{# A work-item's fragment of the block that starts at `corner`. #}
{% macro fragment(form, corner) -%}
(ushort{{ form.size }})(
    {% for first in range(0, form.size, form.run) %}
    *(local const ushort{{ form.run if form.run > 1 }} *)({{ corner }} + ({{ form.row.format(first) }}) * {{ pitch }} + {{ form.column.format(first) }}){{ "," if not loop.last }}
    {% endfor %})
{%- endmacro %}
{# The instruction in plain C. A team puts its fragments together, and each work-item computes its own sums. #}
{% macro emulate(a, b, sums) %}
    {% set size = (instruction.rows + instruction.columns) * instruction.depth %}
    {{ local("float", "exchange", across * down * size) }}
    local float *lefts = exchange + team * {{ size }}, *rights = lefts + {{ instruction.rows * instruction.depth }};
    {% for form, held, to in ((left, a, "lefts"), (right, b, "rights")) %}
    {% for e in range(form.size) %}
    {{ to }}[({{ form.row.format(e) }}) * {{ instruction.depth }} + {{ form.column.format(e) }}] = from_{{ half }}_({{ held }}.s{{ "%x" % e }});
    {% endfor %}
    {% endfor %}
    barrier(CLK_LOCAL_MEM_FENCE);
    {{ unroll }}
    for (int k = 0; k < {{ instruction.depth }}; k++) {
        {% for e in range(result.size) %}
        {{ sums }}.s{{ e }} += lefts[({{ result.row.format(e) }}) * {{ instruction.depth }} + k] * rights[({{ result.column.format(e) }}) * {{ instruction.depth }} + k];
        {% endfor %}
    }
    barrier(CLK_LOCAL_MEM_FENCE);
{% endmacro %}

{
    {{ fetch("0") }}
    {{ put("0") }}
}
barrier(CLK_LOCAL_MEM_FENCE);
#pragma unroll 1
for (idx step = 0; step < steps; step++) {
    if (step + 1 < steps) {
        {{ fetch("(step + 1)") }}
    }
    local const ushort *left = halves + (step & 1) * {{ stage }} + y * {{ tile.part_rows * pitch }};
    local const ushort *right = halves + (step & 1) * {{ stage }} + ({{ tile.rows }} + x * {{ tile.part_columns }}) * {{ pitch }};
    {{ unroll }}
    for (int first = 0; first < {{ tile.depth }}; first += {{ instruction.depth }}) {
        ushort{{ right.size }} columns[{{ blocks_across }}];
        #pragma unroll
        for (int j = 0; j < {{ blocks_across }}; j++)
            columns[j] = {{ fragment(right, "right + j * %d + first" % (instruction.columns * pitch)) }};
        {{ unroll }}
        for (int i = 0; i < {{ blocks_down }}; i++) {
            const ushort{{ left.size }} rows = {{ fragment(left, "left + i * %d + first" % (instruction.rows * pitch)) }};
            {{ unroll }}
            for (int j = 0; j < {{ blocks_across }}; j++) {
                {% if instruction.is_emulated %}
                {{ emulate("rows", "columns[j]", "sums[i][j]") }}
                {% else %}
                sums[i][j] = {{ instruction.call.format(left="rows", right="columns[j]", sums="sums[i][j]") }};
                {% endif %}
            }
        }
    }
    {{ put("(~step & 1)") }}
    barrier(CLK_LOCAL_MEM_FENCE);
}

local float *results = (local float *)memory;
#pragma unroll 1
for (int block = 0; block < {{ blocks_down }}; block++) {
    #pragma unroll
    for (int j = 0; j < {{ blocks_across }}; j++) {
        float{{ result.size }} held = sums[0][j];
        {% for i in range(1, blocks_down) %}
        held = block == {{ i }} ? sums[{{ i }}][j] : held;
        {% endfor %}
        local float *corner = results + y * {{ instruction.rows * tile.columns }} + x * {{ tile.part_columns }} + j * {{ instruction.columns }};
        {% for e in range(result.size) %}
        corner[({{ result.row.format(e) }}) * {{ tile.columns }} + {{ result.column.format(e) }}] = held.s{{ e }};
        {% endfor %}
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    #pragma unroll 1
    for (int at = id; at < {{ down * instruction.rows * tile.columns // 4 }}; at += {{ items }}) {
        const int line = at / {{ tile.columns // 4 }};
        const idx m = band * {{ tile.rows }} + line / {{ instruction.rows }} * {{ tile.part_rows }} + block * {{ instruction.rows }} + line % {{ instruction.rows }};
        const idx column = panel * {{ tile.columns }} + at % {{ tile.columns // 4 }} * 4;
        const float4 sum = ((local const float4 *)results)[at];
        if (m < {{ c(rows) }}) {
            {{ epilogue.store("sum") }}
        }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
}
