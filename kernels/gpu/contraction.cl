{# A work-group computes one tile: a band of rows by a panel of columns. Both sides pass through two local buffers, with
   a line for each term of the sum, and the next step is fetched into registers while this one is multiplied. A work-item
   holds its sums as blocks of 4 × 4, spread over the tile so that its neighbours read neighbouring vectors. With
   split-K, each team multiplies a part of every step, and the parts are added up in local memory. #}
{% import "common/epilogue.cl" as epilogue with context %}
{% import "gpu/sides.cl" as sides with context %}
{% import "gpu/parts.cl" as parts with context %}
{% set across, down, T = parts.across, parts.down, parts.T %}
{% set pitch, b_pitch = tile.rows // 4 + 1, tile.columns // 4 + (readings.right == "along") %}
{% set fours = tile.depth // 4 %}
{% set a_count, b_count = tile.rows * fours, tile.columns * fours %}
{% set a_loads, b_loads = -(-a_count // items), -(-b_count // items) %}
{% set stage = tile.depth * (pitch + b_pitch) %}
{% set side = [across, 8] | min %}
{{ local(T ~ "4", "memory", local_bytes // 16) }}
const int id = get_local_id(0), slice = id / {{ across * down }}, own = id % {{ across * down }};
// 32 neighbouring work-items cover a patch 8 wide, which keeps what they read from local memory small.
const int x = own % {{ side }} + own / {{ side * down }} * {{ side }}, y = own / {{ side }} % {{ down }};
const idx bands = {{ c(bands) }}, panels = {{ c(panels) }}, per_tap = QUO({{ c(run) }}, {{ tile.depth }});
const idx item = worker, panel = REM(item, panels), band = REM(QUO(item, panels), bands), g = QUO(item, panels * bands);
const idx steps = ({{ c(taps) }}) * per_tap;
{% if not readings.right %}
{% set weight = "uint2" if sides.as_stored.right else scalar ~ "4" %}
global const {{ weight }} *b = (global const {{ weight }} *){{ hooks.weights(4) }} + (g * panels + panel) * steps * {{ b_count }} + id;
{% endif %}
{{ "uint2" if sides.as_stored.left else scalar ~ "4" }} a_next[{{ a_loads }}];
{{ "uint2" if sides.as_stored.right else scalar ~ "4" }} b_next[{{ b_loads }}];
{{ scalar }}4 sums[{{ tile.part_rows }}][{{ parts.vectors }}];
{% call parts.each() %}sums[i][j] = 0;{% endcall %}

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
{% macro stage_in(start, fetched, side, width, pitch) %}
    const {{ T }}4 value = convert_{{ T }}4({{ "from_%s_4(as_ushort4(%s))" % (sides.as_stored[side], fetched) if sides.as_stored[side] else fetched }});
{% if readings[side] == "along" %}
    local {{ T }} *to = (local {{ T }} *)(memory + {{ start }}) + at % {{ fours }} * {{ 16 * pitch }} + at / {{ fours }};
    {% for lane in range(4) %}
    to[{{ lane * 4 * pitch }}] = value.s{{ lane }};
    {% endfor %}
{% else %}
    memory[{{ start }} + at{{ " + at / %d" % (width // 4) if pitch > width // 4 }}] = value;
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
        b_next[i] = b[{{ step }} * {{ b_count }} + i * {{ items }}];
        {% endif %}
    {% endcall %}
{% endmacro %}
{% macro put(buffer) %}
    {% call each(a_loads, a_count) %}
        {{ stage_in("%s * %d" % (buffer, stage), "a_next[i]", "left", tile.rows, pitch) }}
    {% endcall %}
    {% call each(b_loads, b_count) %}
        {{ stage_in("%s * %d + %d" % (buffer, stage, tile.depth * pitch), "b_next[i]", "right", tile.columns, b_pitch) }}
    {% endcall %}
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
    {% set part = tile.depth // tile.split_k %}
    local const {{ T }}4 *left = memory + (step & 1) * {{ stage }} + slice * {{ part * pitch }} + y;
    local const {{ T }}4 *right = memory + (step & 1) * {{ stage }} + {{ tile.depth * pitch }} + slice * {{ part * b_pitch }} + x;
    {{ parts.begin_step() }}
    #pragma unroll
    for (int k = 0; k < {{ part }}; k++) {
        {% for j in range(tile.part_columns // 4) %}
        const {{ T }}4 b{{ j }} = right[k * {{ b_pitch }} + {{ j * across }}];
        {% endfor %}
        {% for i in range(tile.part_rows // 4) %}
        const {{ T }}4 a{{ i }} = left[k * {{ pitch }} + {{ i * down }}];
        {% endfor %}
        {% for i in range(tile.part_rows) %}
        {% for j in range(tile.part_columns // 4) %}
        {{ parts.add_term(i, j, "a%d.s%d" % (i // 4, i % 4), "b%d" % j) }}
        {% endfor %}
        {% endfor %}
    }
    {{ parts.end_step() }}
    {{ "if (step + 1 < steps)" if not target.sinks_products }}
    {
        {{ put("(~step & 1)") }}
    }
    barrier(CLK_LOCAL_MEM_FENCE);
}

{% if tile.split_k == 1 %}
{{ parts.mend() }}
{{ parts.store() }}
{% else %}
{% call parts.each() %}
    memory[(slice * {{ tile.rows }} + {{ parts.row("i") }}) * {{ tile.columns // 4 }} + j * {{ across }} + x] = sums[i][j];
{% endcall %}
{% set count = tile.rows * tile.columns // 4 %}
barrier(CLK_LOCAL_MEM_FENCE);
for (int at = id; at < {{ count }}; at += {{ items }}) {
    {{ scalar }}4 sum = memory[at];
    for (int part = 1; part < {{ tile.split_k }}; part++) sum += memory[part * {{ count }} + at];
    const idx m = band * {{ tile.rows }} + at / {{ tile.columns // 4 }}, column = panel * {{ tile.columns }} + at % {{ tile.columns // 4 }} * 4;
    if (m < {{ c(rows) }}) {
        {{ epilogue.store("sum") }}
    }
}
{% endif %}
