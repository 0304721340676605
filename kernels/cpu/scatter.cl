{# Each work-item owns some blocks of rows. It copies them, and then applies in order the updates that fall there. #}
const widest blocks = ((widest)({{ c(rows) }}) + {{ block - 1 }}) / {{ block }};
const idx first = blocks * worker / workers * {{ block }}, width = {{ c(update.length) }};
const idx last = MIN((idx)(blocks * (worker + 1) / workers * {{ block }}), {{ c(rows) }});
if (first >= last) return;
{% if start.lanes > 1 %}
AS_WRITTEN for (idx v = first * width / {{ start.lanes }}; v < last * width / {{ start.lanes }}; v++) {
    {{ start.load("value", start.lanes) }}
    {{ store("value", "v * %d" % start.lanes, start.lanes) }}
}
{% endif %}
AS_WRITTEN for (idx at = {{ "last * width / {0} * {0}".format(start.lanes) if start.lanes > 1 else "first * width" }}; at < last * width; at++) {
    {{ start.load("value", 1) }}
    {{ store("value", "at", 1) }}
}
AS_WRITTEN for (idx position = 0; position < {{ c(count) }}; position++) {
    {{ load_row }}
    if (row < first || row >= last) continue;
    {% if update.lanes > 1 %}
    AS_WRITTEN for (idx v = 0; v < {{ c(update.vectors) }}; v++) {
        {{ update.load("value", update.lanes) }}
        {{ store("value", "row * width + v * %d" % update.lanes, update.lanes, function) }}
    }
    {% endif %}
    AS_WRITTEN for (idx at = {{ c(update.vectors * update.lanes) }}; at < width; at++) {
        {{ update.load("value", 1) }}
        {{ store("value", "row * width + at", 1, function) }}
    }
}
