{# Finish and store `value`, the `stored` lanes of row m from `column` on. It may reach past the last column. #}
{% macro store(value, stored=lanes) %}
if (column + {{ stored }} <= {{ c(columns) }}) {
    const idx n = QUO(column, {{ stored }});
    {{ hooks.store(value, stored) }}
}
{% if ragged %}
else {
    float parts[{{ stored }}];
    vstore{{ stored }}({{ value }}, 0, parts);
    #pragma unroll 1
    AS_WRITTEN for (idx n = column; n < {{ c(columns) }}; n++)
        {{ hooks.store("parts[n - column]", 1) }}
}
{% endif %}
{% endmacro %}
