{# Finish and store `value`, the `stored` lanes of row m from `column` on. It may reach past the last column. #}
{% macro store(value, stored=lanes) %}
{{ "if (column + %d <= %s)" % (stored, c(columns)) if overhangs }}
{
    const idx n = QUO(column, {{ stored }});
    {{ hooks.store(value, stored) }}
}
{% if ragged %}
{% set T = scalar | default("float") %}
else {
    {% if stored == 4 and target.backend == "gpu" %}
    {# An array that a variable indexes would go to memory. #}
    {{ T }}4 rest = {{ value }};
    #pragma unroll 1
    for (idx n = column; n < {{ c(columns) }}; n++, rest = rest.s1233)
        {{ hooks.store("rest.s0", 1) }}
    {% else %}
    {{ T }} parts[{{ stored }}];
    vstore{{ stored }}({{ value }}, 0, parts);
    #pragma unroll 1
    AS_WRITTEN for (idx n = column; n < {{ c(columns) }}; n++)
        {{ hooks.store("parts[n - column]", 1) }}
    {% endif %}
}
{% endif %}
{% endmacro %}

{# A GPU's tile repeats the last row, or the last four, where it reaches beyond them. Storing those again does no harm,
   and leaves no branch between the stores, so that all of their loads can be under way at once. #}
{% macro row(m) %}
const idx m = {{ "MIN((%s) / 4, %s) * 4 + (%s) %% 4" % (m, c(rows // 4 - 1), m) if readings.left == "across" else "MIN(%s, %s)" % (m, c(rows - 1)) }};
{% endmacro %}
