{# A work-item takes some neighbouring columns, and goes down them. It adds up a block of rows apart from the blocks
   before, so that a long sum does not round its small terms away. #}
{% macro columns(lanes, first, count) %}
{{ type(lanes) }} earlier[{{ chunk }}], recent[{{ chunk }}];
const idx first = {{ first }}, count = {{ count }};
for (idx i = 0; i < count; i++) earlier[i] = 0;
AS_WRITTEN for (idx start = 0; start < {{ c(length) }}; start += {{ block }}) {
    for (idx i = 0; i < count; i++) recent[i] = 0;
    AS_WRITTEN for (idx row = start; row < MIN(start + {{ block }}, {{ c(length) }}); row++)
        AS_WRITTEN for (idx i = 0; i < count; i++) {
            const idx {{ "v" if lanes > 1 else "at" }} = first + i, place = (outer * ({{ c(length) }}) + row) * ({{ c(line.length) }}) + (first + i) * {{ lanes }};
            {{ line.load("term", lanes) }}
            const {{ type(lanes) }} next = {{ add("recent[i]", "term", lanes) }};
            {{ store(add("earlier[i]", "recent[i]" if is_exclusive else "next", lanes), "place", lanes) }}
            recent[i] = next;
        }
    for (idx i = 0; i < count; i++) earlier[i] = {{ add("earlier[i]", "recent[i]", lanes) }};
}
{% endmacro %}
const widest items = {{ c(outers * chunks) }};
AS_WRITTEN for (idx item = items * worker / workers; item < items * (worker + 1) / workers; item++) {
    const idx outer = QUO(item, {{ c(chunks) }}), own = item - outer * ({{ c(chunks) }});
    {
        {{ columns(line.lanes, "own * %d" % chunk, "MIN(%d, %s - first)" % (chunk, c(steps))) }}
    }
    {% if line.has_tail %}
    if (own == 0) {
        {{ columns(1, c(line.vectors * line.lanes), c(line.length - line.vectors * line.lanes)) }}
    }
    {% endif %}
}
