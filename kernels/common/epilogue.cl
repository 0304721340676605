{# Finish and store `value`, the vector of row m that starts at `column`. It may reach past the last column. #}
{% macro store(value) %}
if (column + {{ lanes }} <= {{ c(columns) }}) {
    const idx n = QUO(column, {{ lanes }});
    {{ hooks.store(value, lanes) }}
}
{% if ragged %}
else {
    float parts[{{ lanes }}];
    vstore{{ lanes }}({{ value }}, 0, parts);
    #pragma unroll 1
    AS_WRITTEN for (idx n = column; n < {{ c(columns) }}; n++)
        {{ hooks.store("parts[n - column]", 1) }}
}
{% endif %}
{% endmacro %}
