{# Each work-item takes an equal, contiguous share of the tasks. A task takes a band of queries through the keys, a block
   at a time, for a panel of the values' columns. Scores lie in vectors along the keys, and sums along the columns. #}
{% import "common/epilogue.cl" as epilogue with context %}
{% import "cpu/softmax.cl" as softmax with context %}
{% set V = "float" ~ lanes %}
{% set along_keys, along_columns = block // lanes, panel // lanes %}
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
    #pragma unroll 4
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

{{ softmax.numbers(block) }} scores[{{ band }}];
{{ softmax.numbers(panel) }} sums[{{ band }}];
{{ softmax.numbers(slab) }} queries[{{ down }}];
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

        {{ softmax.advance() }}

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
        {{ softmax.fold("total", "totals[row]", "{} + {}") }}
        #pragma unroll 1
        for (int place = 0; place < {{ along_columns }}; place++) {
            const idx m = top + row, column = left + place * {{ lanes }};
            const {{ V }} mean = {{ hooks.mean("sums[row].vectors[place]", "total", lanes) }};
            {{ epilogue.store("mean") }}
        }
    }
}
