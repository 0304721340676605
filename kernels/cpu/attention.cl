{# Each work-item takes an equal, contiguous share of the tasks. A task takes a band of queries through the keys, a block
   at a time, for a panel of the values' columns. Scores lie in vectors along the keys, and sums along the columns. The
   softmax is kept relative to the greatest logit so far, and the sums are scaled down whenever that grows. #}
{% import "common/epilogue.cl" as epilogue with context %}
{% set V = "float" ~ lanes %}
{% set along_keys, along_columns = block // lanes, panel // lanes %}
{% macro numbers(count) %}
union { {{ V }} vectors[{{ count // lanes }}]; float scalars[{{ count }}]; }
{%- endmacro %}
{# Add the product of `left` and `right` to `sums`, for the rows from `row` on, with the sums in registers. #}
{% macro multiply(sums, left, right, terms, vectors, is_first="0") %}
{% set wide = [vectors, across] | min %}
{% set wide = wide if vectors % wide == 0 else 2 if vectors % 2 == 0 else 3 if vectors % 3 == 0 and across > 2 else 1 %}
#pragma unroll 1
for (int n = 0; n < {{ vectors }}; n += {{ wide }}) {
    {% for i in range(down) %}
    {% for j in range(wide) %}
    {{ V }} sum{{ i }}_{{ j }} = {{ is_first }} ? ({{ V }})0 : {{ sums }}[row + {{ i }}].vectors[n + {{ j }}];
    {% endfor %}
    {% endfor %}
    #pragma unroll 1
    for (size_t k = 0; k < {{ terms }}; k++) {
        {% for i in range(down) %}
        {% for j in range(wide) %}
        sum{{ i }}_{{ j }} = multiply_add{{ lanes }}({{ left.format(i) }}.scalars[k], {{ right }}[k][n + {{ j }}], sum{{ i }}_{{ j }});
        {% endfor %}
        {% endfor %}
    }
    {% for i in range(down) %}
    {% for j in range(wide) %}
    {{ sums }}[row + {{ i }}].vectors[n + {{ j }}] = sum{{ i }}_{{ j }};
    {% endfor %}
    {% endfor %}
}
{% endmacro %}
{# Fold the lanes of a vector into the float `name`. #}
{% macro fold(name, vector, function) %}
{% for width in [8, 4, 2, 1] if width < lanes %}
{% set whole = vector if loop.first else name ~ 2 * width %}
const float{{ width if width > 1 }} {{ name }}{{ width if width > 1 }} = {{ function.format(whole ~ ".lo", whole ~ ".hi") }};
{% endfor %}
{% endmacro %}
{# Apply a hook to the scores of row `m` in this block: to whole vectors, and then to the keys that fill none. #}
{% macro each_score(hook) %}
{% if length is not integer or length >= lanes %}
#pragma unroll 1
AS_WRITTEN for (int n = 0; n < count / {{ lanes }}; n++) {
    const idx j = first / {{ lanes }} + n;
    {{ hook("scores[row].vectors[n]", lanes) }}
}
{% endif %}
{% if length is not integer or length % lanes %}
#pragma unroll 1
AS_WRITTEN for (int n = count / {{ lanes }} * {{ lanes }}; n < count; n++) {
    const idx j = first + n;
    {{ hook("scores[row].scalars[n]", 1) }}
}
{% endif %}
{% endmacro %}

{{ numbers(block) }} scores[{{ band }}];
{{ numbers(panel) }} sums[{{ band }}];
{{ numbers(slab) }} queries[{{ down }}];
{{ V }} keys[{{ slab }}][{{ along_keys }}], values[{{ block }}][{{ along_columns }}], totals[{{ band }}];
float peaks[{{ band }}];
const idx bands = {{ c(bands) }};
const widest tasks = ({{ c(batch) }}) * bands * {{ panels }};
const idx begin = tasks * worker / workers, end = tasks * (worker + 1) / workers;
for (idx item = begin; item < end; item++) {
    const idx left = REM(item, {{ panels }}) * {{ panel }}, top = REM(QUO(item, {{ panels }}), bands) * {{ band }}, g = QUO(item, {{ panels }} * bands);
    const int height = MIN({{ band }}, {{ c(rows) }} - top);
    for (int row = 0; row < {{ band }}; row++) {
        peaks[row] = -INFINITY;
        totals[row] = 0;
        for (int n = 0; n < {{ along_columns }}; n++) sums[row].vectors[n] = 0;
    }
    #pragma unroll 1
    for (idx first = 0; first < {{ c(length) }}; first += {{ block }}) {
        const int count = MIN({{ block }}, {{ c(length) }} - first);
        #pragma unroll 1
        for (int along = 0; along < {{ depth // lanes }}; along += {{ slab // lanes }}) {
            // A square of keys is transposed by parting its even and odd lanes, once for each halving of its side.
            #pragma unroll 1
            for (int square = 0; square < {{ along_keys * slab // lanes }}; square++) {
                const int n = square / {{ slab // lanes }}, piece = square % {{ slab // lanes }};
                {{ V }} lines[{{ lanes }}];
                #pragma unroll 1
                AS_WRITTEN for (int i = 0; i < {{ lanes }}; i++) {
                    const idx m = MIN(first + n * {{ lanes }} + i, {{ c(length - 1) }}), k = along + piece;
                    {{ hooks.load("lines[i]", hooks.keys) }}
                }
                {% for round in [1, 2, 3, 4] if 2 ** round <= lanes %}
                {% set old = "lines" if loop.first else "lines" ~ (round - 1) %}
                const {{ V }} lines{{ round }}[{{ lanes }}] = {
                    {% for half in ("even", "odd") %}
                    {% for i in range(0, lanes, 2) %}({{ V }})({{ old }}[{{ i }}].{{ half }}, {{ old }}[{{ i + 1 }}].{{ half }}), {% endfor +%}
                    {% endfor %}
                };
                {% if loop.last %}
                #pragma unroll
                for (int i = 0; i < {{ lanes }}; i++) keys[piece * {{ lanes }} + i][n] = lines{{ round }}[i];
                {% endif %}
                {% endfor %}
            }
            #pragma unroll 1
            for (int row = 0; row < height; row += {{ down }}) {
                #pragma unroll 1
                for (int i = 0; i < {{ down }}; i++)
                    AS_WRITTEN for (int piece = 0; piece < {{ slab // lanes }}; piece++) {
                        const idx m = MIN(top + row + i, {{ c(rows - 1) }}), k = along + piece;
                        {{ hooks.load("queries[i].vectors[piece]", hooks.queries) }}
                    }
                {{ multiply("scores", "queries[{}]", "keys", slab, along_keys, "along == 0") }}
            }
        }

        #pragma unroll 1
        for (int row = 0; row < height; row++) {
            const idx m = top + row;
            {{ each_score(hooks.logit) }}
            for (int n = count; n < {{ block }}; n++) scores[row].scalars[n] = -INFINITY;
        }
        #pragma unroll 1
        for (int row = 0; row < height; row++) {
            {{ V }} highs = peaks[row];
            #pragma unroll
            for (int n = 0; n < {{ along_keys }}; n++) highs = MAX(scores[row].vectors[n], highs);
            {{ fold("high", "highs", "MAX({}, {})") }}
            {{ V }} total = totals[row];
            if (high > peaks[row]) {
                const {{ V }} scale = own_exp{{ lanes }}(peaks[row] - high);
                total *= scale;
                #pragma unroll
                for (int n = 0; n < {{ along_columns }}; n++) sums[row].vectors[n] *= scale;
                peaks[row] = high;
            }
            // While every key so far is masked out, there is no peak to measure from.
            const float from = high == -INFINITY ? 0 : high;
            #pragma unroll
            for (int n = 0; n < {{ along_keys }}; n++) total += scores[row].vectors[n] = own_exp{{ lanes }}(scores[row].vectors[n] - from);
            totals[row] = total;
            {% if hooks.factor is not none %}
            const idx m = top + row;
            {{ each_score(hooks.weigh) }}
            {% endif %}
        }

        #pragma unroll 1
        for (int i = 0; i < count; i++)
            AS_WRITTEN for (int n = 0; n < {{ along_columns }}; n++) {
                const idx m = first + i, k = MIN(left / {{ lanes }} + n, {{ width // lanes - 1 }});
                {{ hooks.load("values[i][n]", hooks.values) }}
            }
        #pragma unroll 1
        for (int row = 0; row < height; row += {{ down }}) {
            {{ multiply("sums", "scores[row + {}]", "values", "count", along_columns) }}
        }
    }
    #pragma unroll 1
    for (int row = 0; row < height; row++) {
        {{ fold("total", "totals[row]", "{} + {}") }}
        #pragma unroll 1
        for (int place = 0; place < {{ along_columns }}; place++) {
            const idx m = top + row, column = left + place * {{ lanes }};
            const {{ V }} mean = {{ hooks.mean("sums[row].vectors[place]", "total", lanes) }};
            {{ epilogue.store("mean") }}
        }
    }
}
