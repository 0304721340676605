{# One square of vectors, mixed down its columns and then along its rows. `hint` goes before each loop. #}
{% macro square(hint) %}
{% set vector, n = "float" ~ (hooks.lanes if hooks.lanes > 1 else ""), hooks.size %}
const idx square = QUO(item, {{ c(hooks.vectors) }}), c = item - square * ({{ c(hooks.vectors) }});
{% for place in hooks.places() %}
const idx at{{ loop.index0 }} = {{ place }};
{% endfor %}
{{ vector }} half_way[{{ m }}][{{ n }}];
{{ hint }}
for (idx j = 0; j < {{ n }}; j++) {
    {% for row in range(n) %}
    {{ vector }} given{{ row }};
    {{ hooks.load("given" ~ row, row) }}
    {% endfor %}
    {% for row in range(m) %}
    half_way[{{ row }}][j] = {{ hooks.mixed(row, "given%d") }};
    {% endfor %}
}
{{ hint }}
for (idx i = 0; i < {{ m }}; i++) {
    const idx y = {{ "at1 * %d + " % m if image }}i;
    {% for column in range(m) %}
    {
        const idx x = {{ "at2 * %d + " % m if image }}{{ column }};
        const {{ vector }} mixed = {{ hooks.mixed(column, "half_way[i][%d]") }};
        {{ "if (y < %s && x < %s)" % (c(image[0]), c(image[1])) if image }}
        {{ hooks.store("mixed") }}
    }
    {% endfor %}
}
{% endmacro %}
