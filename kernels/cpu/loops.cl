{# Each work-item takes an equal, contiguous share of the chunks. A chunk is some vectors of one line of rows. #}
{% import "common/row.cl" as common with context %}
const widest items = {{ c(rows.lines * chunks) }};
const idx first = items * worker / workers, last = items * (worker + 1) / workers;
AS_WRITTEN for (idx item = first; item < last; item++) {
    const idx line = QUO(item, {{ c(chunks) }}), chunk = item - line * ({{ c(chunks) }});
    {{ common.place(rows, "line", rows.lines) }}
    const idx end = MIN((chunk + 1) * {{ chunk }}, {{ c(rows.vectors) }});
    AS_WRITTEN for (idx r = chunk * {{ chunk }}; r < end; r++) {
        {{ common.row(rows.lanes) }}
    }
    {{ common.tail() }}
}
