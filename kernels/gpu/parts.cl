{# For products in which each work-item holds a part of the tile: `sums`, in vectors of four columns. The template
   declares the work-item's place `x` and `y`, and `g`, `band` and `panel`. With halves, the terms of one step are added
   up in `partial`, and the steps in floats. #}
{% import "common/epilogue.cl" as epilogue with context %}
{% import "common/unrolled.cl" as unrolled with context %}
{% set across, down = tile.columns // tile.part_columns, tile.rows // tile.part_rows %}
{% set vectors = tile.part_columns // 4 %}
{% set T = "half" if halves else scalar %}

{# The row in the tile of a part's row `i`. Rows come in fours, which is how a left side may lie in memory. #}
{% macro row(i) -%}
{% set block = [tile.part_rows, 4] | min %}
(({{ i }}) / {{ block }} * {{ down }} + y) * {{ block }} + ({{ i }}) % {{ block }}
{%- endmacro %}

{% macro each() %}
{% set body = caller() %}
{% call unrolled.over("i", tile.part_rows) %}{% call unrolled.over("j", vectors) %}{{ body }}{% endcall %}{% endcall %}
{% endmacro %}

{% macro begin_step() %}
{% if halves %}
half4 partial[{{ tile.part_rows }}][{{ vectors }}];
{% call each() %}partial[i][j] = 0;{% endcall %}
{% endif %}
{% endmacro %}

{% macro add_term(i, j, a, b) %}
{% if halves %}
partial[{{ i }}][{{ j }}] = mad((half4)({{ a }}), {{ b }}, partial[{{ i }}][{{ j }}]);
{% else %}
sums[{{ i }}][{{ j }}] = {{ multiply_add }}4({{ a }}, {{ b }}, sums[{{ i }}][{{ j }}]);
{% endif %}
{% endmacro %}

{% macro end_step() %}
{% if halves %}
{% call each() %}sums[i][j] += convert_float4(partial[i][j]);{% endcall %}
{% endif %}
{% endmacro %}

{# Terms 4 × `four` and the next three of `tap`, for a row of the tile, into a float4. #}
{% macro load_left(to, row, four) %}
{
    const idx m = MIN(band * {{ tile.rows }} + {{ row }}, {{ c(rows - 1) }}), k = {{ four }};
    {{ hooks.load(to, "left", "k") }}
}
{% endmacro %}

{# The same terms for the part's columns, into `float4 b[4][vectors]`. #}
{% macro load_right(four) %}
{{ scalar }}4 b[4][{{ vectors }}];
{% if readings.right == "along" %}
#pragma unroll
for (int j = 0; j < {{ vectors }}; j++) {
    float4 columns[4];
    #pragma unroll
    for (int at = 0; at < 4; at++) {
        const idx n = MIN(panel * {{ tile.columns }} + (j * {{ across }} + x) * 4 + at, {{ c(columns - 1) }}), k = {{ four }};
        {{ hooks.load("columns[at]", "right", "k") }}
    }
    {% for term in range(4) %}
    b[{{ term }}][j] = (float4)({% for at in range(4) %}columns[{{ at }}].s{{ term }}{{ ", " if not loop.last }}{% endfor %});
    {% endfor %}
}
{% else %}
#pragma unroll
for (int term = 0; term < 4; term++)
    #pragma unroll
    for (int j = 0; j < {{ vectors }}; j++) {
        const idx k = ({{ four }}) * 4 + term;
        {% if readings.right %}
        const idx n = MIN(panel * {{ tile.columns // 4 }} + j * {{ across }} + x, {{ c(columns // 4 - 1) }});
        {{ hooks.load("b[term][j]", "right", "n") }}
        {% else %}
        const idx line = ((g * panels + panel) * ({{ c(taps) }}) + tap) * ({{ c(run) }}) + k;
        b[term][j] = {{ hooks.weight("%s[line * %d + j * %d + x]" % (hooks.weights(4), tile.columns // 4, across), 4) }};
        {% endif %}
    }
{% endif %}
{% endmacro %}

{# The whole part again, slowly: in floats, a row at a time, and without any other work-item. #}
{% macro recompute() %}
#pragma unroll 1
for (int mine = 0; mine < {{ tile.part_rows }}; mine++) {
    {{ scalar }}4 totals[{{ vectors }}];
    {% for j in range(vectors) %}
    totals[{{ j }}] = 0;
    {% endfor %}
    #pragma unroll 1
    for (idx tap = 0; tap < {{ c(taps) }}; tap++)
        #pragma unroll 1
        for (idx four = 0; four < {{ c(run // 4) }}; four++) {
            {{ scalar }}4 a;
            {{ load_left("a", row("mine"), "four") }}
            {{ load_right("four") }}
            {% for term in range(4) %}
            {% for j in range(vectors) %}
            totals[{{ j }}] = {{ multiply_add }}4(a.s{{ term }}, b[{{ term }}][{{ j }}], totals[{{ j }}]);
            {% endfor %}
            {% endfor %}
        }
    {% call each() %}sums[i][j] = i == mine ? totals[j] : sums[i][j];{% endcall %}
}
{% endmacro %}

{# A half may overflow where a float would not. That leaves a sum that is not finite, and the part is computed again. #}
{% macro mend(is_due=none) %}
{% if halves %}
float4 spoilt = 0;
{% call each() %}spoilt = multiply_add4(sums[i][j], 0, spoilt);{% endcall %}
{% endif %}
{% set reasons = [is_due, "any(spoilt != spoilt)" if halves] | select | list %}
{% if reasons %}
if ({{ reasons | join(" || ") }}) {
    {{ recompute() }}
}
{% endif %}
{% endmacro %}

{% macro store() %}
{% call each() %}
    {{ epilogue.row("band * %d + %s" % (tile.rows, row("i"))) }}
    const idx column = panel * {{ tile.columns }} + (j * {{ across }} + x) * 4;
    {{ epilogue.store("sums[i][j]") }}
{% endcall %}
{% endmacro %}
