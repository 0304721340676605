{# A product without local memory or barriers. Each work-item loads the terms for its own part of the tile, four at a
   time, and leaves it to the caches that its neighbours want the same. Where the work-items that have the same rows are
   a sub-group, each loads only one of those rows, and broadcasts it to the others. #}
{% import "gpu/parts.cl" as parts with context %}
{% import "common/unrolled.cl" as unrolled with context %}
{% set across, T, fours = parts.across, parts.T, tile.depth // 4 %}
{% set may_differ = broadcasts and not target.features.sub_groups.attribute %}
const int id = get_local_id(0);
{% if broadcasts %}
// A compiler that chooses the size of sub-groups may choose another for each kernel.
const bool shares = {{ "get_max_sub_group_size() == %d" % across if may_differ else "true" }};
const int x = shares ? (int)get_sub_group_local_id() : id % {{ across }}, y = shares ? (int)get_sub_group_id() : id / {{ across }};
{% else %}
const int x = id % {{ across }}, y = id / {{ across }};
{% endif %}
const idx bands = {{ c(bands) }}, panels = {{ c(panels) }};
const idx item = worker, panel = REM(item, panels), band = REM(QUO(item, panels), bands), g = QUO(item, panels * bands);
{{ scalar }}4 sums[{{ tile.part_rows }}][{{ parts.vectors }}];
{% call parts.each() %}sums[i][j] = 0;{% endcall %}

{# Four terms of row `i`, which are in `a`. #}
{% macro multiply(i) %}
    {% for term in range(4) %}
    {% for j in range(parts.vectors) %}
    {{ parts.add_term(i, j, "a.s%d" % term, "convert_%s4(b[%d][%d])" % (T, term, j)) }}
    {% endfor %}
    {% endfor %}
{% endmacro %}
{% macro by_broadcasts() %}
    {% set words = 2 if halves else 4 %}
    {{ scalar }}4 loaded;
    {{ parts.load_left("loaded", parts.row("x %% %d" % tile.part_rows), "four") }}
    const uint{{ words }} held = as_uint{{ words }}(convert_{{ T }}4(loaded));
    {% for i in range(tile.part_rows) %}
    {
        const {{ T }}4 a = as_{{ T }}4((uint{{ words }})({% for word in range(words) %}sub_group_broadcast(held.s{{ word }}, {{ i }}){{ ", " if not loop.last }}{% endfor %}));
        {{ multiply(i) }}
    }
    {% endfor %}
{% endmacro %}
{% macro along_rows() %}
    {% call unrolled.over("i", tile.part_rows) %}
        {{ scalar }}4 loaded;
        {{ parts.load_left("loaded", parts.row("i"), "four") }}
        const {{ T }}4 a = convert_{{ T }}4(loaded);
        {{ multiply("i") }}
    {% endcall %}
{% endmacro %}
{% macro across_rows() %}
    #pragma unroll
    for (int block = 0; block < {{ tile.part_rows // 4 }}; block++)
        #pragma unroll
        for (int term = 0; term < 4; term++) {
            const idx m = MIN(band * {{ tile.rows // 4 }} + block * {{ parts.down }} + y, {{ c(rows // 4 - 1) }}), k = four * 4 + term;
            {{ scalar }}4 a;
            {{ hooks.load("a", "left", "m") }}
            {% for i in range(4) %}
            {% for j in range(parts.vectors) %}
            {{ parts.add_term("block * 4 + %d" % i, j, "a.s%d" % i, "b[term][%d]" % j) }}
            {% endfor %}
            {% endfor %}
        }
{% endmacro %}

{{ "if (shares)" if broadcasts }}
#pragma unroll 1
for (idx tap = 0; tap < {{ c(taps) }}; tap++)
    #pragma unroll 1
    for (idx step = 0; step < {{ unrolled.hidden(c(run // tile.depth)) }}; step++) {
        {{ parts.begin_step() }}
        #pragma unroll 1
        for (int part = 0; part < {{ unrolled.hidden(fours) if fours > 1 else 1 }}; part++) {
            const idx four = step * {{ fours }} + part;
            {{ parts.load_right("four") }}
            {{ by_broadcasts() if broadcasts else along_rows() if readings.left == "along" else across_rows() }}
        }
        {{ parts.end_step() }}
    }
{{ parts.mend("!shares" if may_differ) }}
{{ parts.store() }}
