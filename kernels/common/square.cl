{# One square of vectors, mixed down its columns and then along its rows. Where registers are few and the square
   shrinks, each column is added to the results at once, so that the whole of the half-way square is never held.

   Where the square is a tile of results, each has a rounding error in proportion to the whole square. A result that is
   far smaller than the square is therefore in doubt, and is summed again from its own terms. A GPU then stores it again.
   A CPU stores each result once, at the end, so it can update a variable in place. #}
{% set stores_last = hooks.terms and target.backend == "cpu" %}
{% import "common/unrolled.cl" as unrolled with context %}
{% macro over(name, count) %}
{% set body = caller() %}
{% if target.backend == "gpu" %}
{% call unrolled.over(name, count) %}{{ body }}{% endcall %}
{% else %}
#pragma unroll 1
AS_WRITTEN
for (idx {{ name }} = 0; {{ name }} < {{ count }}; {{ name }}++) {
    {{ body }}
}
{% endif %}
{% endmacro %}

{% macro square() %}
{% set vector, n = "float" ~ hooks.suffix, hooks.size %}
const idx square = QUO(item, {{ c(hooks.vectors) }}), c = item - square * ({{ c(hooks.vectors) }});
{% for place in hooks.places() %}
const idx at{{ loop.index0 }} = {{ place }};
{% endfor %}
{% set at_once = target.backend == "gpu" and target.gpu_costs.most_sums <= 32 and m < n %}
{{ vector }} {{ "results[%d][%d]" % (m, m) if at_once else "half_way[%d][%d]" % (m, n) }}{{ ", magnitudes = 0" if hooks.terms }};
{% set load_column %}
    {% for row in range(n) %}
    {{ vector }} given{{ row }};
    {{ hooks.load("given" ~ row, row) }}
    {% endfor %}
    {% if hooks.terms %}
    magnitudes += {% for row in range(n) %}{{ " + " if row }}fabs(given{{ row }}){% endfor %};
    {% endif %}
{% endset %}
{% if at_once %}
{% for row in range(m) %}
{% for column in range(m) %}results[{{ row }}][{{ column }}] = 0; {% endfor +%}
{% endfor %}
// Unrolled, all of the square would be loaded first.
#pragma unroll 1
for (idx j = 0; j < {{ n }}; j++) {
    {{ load_column }}
    const float {% for column in range(m) %}factor{{ column }} = {{ hooks.factor(column, "j") }}{{ ";" if loop.last else ", " }}{% endfor +%}
    {% for row in range(m) %}
    const {{ vector }} part{{ row }} = {{ hooks.mixed(row, "given%d") }};
    {% for column in range(m) %}
    results[{{ row }}][{{ column }}] = multiply_add{{ hooks.suffix }}(({{ vector }})factor{{ column }}, part{{ row }}, results[{{ row }}][{{ column }}]);
    {% endfor %}
    {% endfor %}
}
{% else %}
{% call over("j", n) %}
    {{ load_column }}
    {% for row in range(m) %}
    half_way[{{ row }}][j] = {{ hooks.mixed(row, "given%d") }};
    {% endfor %}
{% endcall %}
{% endif %}
{% if hooks.terms %}
const float magnitude = {{ hooks.sum_of_lanes("magnitudes") }};
const float least = magnitude < {{ hooks.most }} ? magnitude * {{ hooks.fraction }} - {{ hooks.negligible }} : NAN;
uint in_doubt = 0;
{{ "%s mended[%d];" % (vector, m * m) if stores_last }}
{% endif %}
{% call over("i", m) %}
    const idx y = {{ "at1 * %d + " % m if image }}i;
    {% for column in range(m) %}
    {
        const idx x = {{ "at2 * %d + " % m if image }}{{ column }};
        const {{ vector }} mixed = {{ "results[i][%d]" % column if at_once else hooks.mixed(column, "half_way[i][%d]") }};
        {{ "if (y < %s && x < %s)" % (c(image[0]), c(image[1])) if image }} {
            {{ "mended[i * %d + %d] = mixed;" % (m, column) if stores_last else hooks.store("mixed") }}
            {% if hooks.terms %}
            in_doubt |= (uint)!{{ hooks.in_any_lane("fabs(mixed) >= least") }} << (i * {{ m }} + {{ column }});
            {% endif %}
        }
    }
    {% endfor %}
{% endcall %}
{% if hooks.terms %}
{{ direct_sums(vector) }}
{% endif %}
{% if stores_last %}
{% call over("i", m) %}
{% call over("column", m) %}
    const idx y = {{ "at1 * %d + " % m if image }}i, x = {{ "at2 * %d + " % m if image }}column;
    {{ "if (y < %s && x < %s)" % (c(image[0]), c(image[1])) if image }}
    {{ hooks.store("mended[i * %d + column]" % m) }}
{% endcall %}
{% endcall %}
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
    if (!is_by_chance) {{ "mended[place] = sum;" if stores_last else hooks.store("sum") }}
}
{% endmacro %}
