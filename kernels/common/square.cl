{# One square of vectors, mixed down its columns and then along its rows. `hint` goes before each loop.

   Where the square is a tile of results, each has a rounding error in proportion to the whole square. A result that is
   far smaller than the square is therefore in doubt, and is summed again from its own terms. #}
{% macro square(hint) %}
{% set vector, n = "float" ~ hooks.suffix, hooks.size %}
const idx square = QUO(item, {{ c(hooks.vectors) }}), c = item - square * ({{ c(hooks.vectors) }});
{% for place in hooks.places() %}
const idx at{{ loop.index0 }} = {{ place }};
{% endfor %}
{{ vector }} half_way[{{ m }}][{{ n }}]{{ ", magnitudes = 0" if hooks.terms }};
{{ hint }}
for (idx j = 0; j < {{ n }}; j++) {
    {% for row in range(n) %}
    {{ vector }} given{{ row }};
    {{ hooks.load("given" ~ row, row) }}
    {% endfor %}
    {% for row in range(m) %}
    half_way[{{ row }}][j] = {{ hooks.mixed(row, "given%d") }};
    {% endfor %}
    {% if hooks.terms %}
    magnitudes += {% for row in range(n) %}{{ " + " if row }}fabs(given{{ row }}){% endfor %};
    {% endif %}
}
{% if hooks.terms %}
const float magnitude = {{ hooks.sum_of_lanes("magnitudes") }};
const float least = magnitude < {{ hooks.most }} ? magnitude * {{ hooks.fraction }} - {{ hooks.negligible }} : NAN;
uint in_doubt = 0;
{% endif %}
{{ hint }}
for (idx i = 0; i < {{ m }}; i++) {
    const idx y = {{ "at1 * %d + " % m if image }}i;
    {% for column in range(m) %}
    {
        const idx x = {{ "at2 * %d + " % m if image }}{{ column }};
        const {{ vector }} mixed = {{ hooks.mixed(column, "half_way[i][%d]") }};
        {{ "if (y < %s && x < %s)" % (c(image[0]), c(image[1])) if image }} {
            {{ hooks.store("mixed") }}
            {% if hooks.terms %}
            in_doubt |= (uint)!{{ hooks.in_any_lane("fabs(mixed) >= least") }} << (i * {{ m }} + {{ column }});
            {% endif %}
        }
    }
    {% endfor %}
}
{% if hooks.terms %}
{{ direct_sums(vector) }}
{% endif %}
{% endmacro %}

{# A large partial sum shows that a result is small by chance, and not because its own inputs are. #}
{% macro direct_sums(vector) %}
while (in_doubt) {
    const idx place = 31 - clz(in_doubt);
    in_doubt ^= 1u << place;
    const idx y = {{ "at1 * %d + " % m if image }}QUO(place, {{ m }}), x = {{ "at2 * %d + " % m if image }}REM(place, {{ m }});
    {{ vector }} sum = 0;
    bool is_by_chance = false;
    AS_WRITTEN for (idx run = 0; run < {{ c(hooks.runs) }}; run++) {
        AS_WRITTEN for (idx k = 0; k < {{ c(hooks.run_length) }}; k++) {
            {{ vector }} left, right;
            {{ hooks.load_factors("left", "right") }}
            sum = multiply_add{{ hooks.suffix }}(left, right, sum);
        }
        is_by_chance = {{ hooks.in_any_lane("fabs(sum) >= least") }};
        if (is_by_chance || !{{ hooks.in_any_lane("sum == sum") }}) break;  // NaN stays NaN
    }
    if (!is_by_chance) {{ hooks.store("sum") }}
}
{% endmacro %}
