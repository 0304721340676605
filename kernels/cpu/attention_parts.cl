{# Each work-item takes an equal, contiguous share of the tasks. A task takes a few queries through one part of the keys,
   which it reads once, where they lie: a score is a sum along vectors, and a vector of scores is folded from as many. #}
{% import "cpu/softmax.cl" as softmax with context %}
{% set V = "float" ~ lanes %}
{% set along_depth, along_columns = depth // lanes, panel // lanes %}
{{ softmax.numbers(block) }} scores[{{ band }}];
{{ softmax.numbers(panel) }} sums[{{ band }}];
{{ V }} queries[{{ band }}][{{ along_depth }}], totals[{{ band }}];
float peaks[{{ band }}];
const idx parts = {{ c(parts) }};
const widest tasks = ({{ c(batch) }}) * parts * {{ bands }};
const idx begin = tasks * worker / workers, end = tasks * (worker + 1) / workers;
for (idx item = begin; item < end; item++) {
    const idx top = REM(item, {{ bands }}) * {{ band }}, part = REM(QUO(item, {{ bands }}), parts), g = QUO(item, {{ bands }} * parts);
    const idx stop = MIN((part + 1) * ({{ c(keys) }}), {{ c(length) }});
    const int height = MIN({{ band }}, {{ rows }} - top);
    #pragma unroll 1
    for (int row = 0; row < {{ band }}; row++) {
        const idx m = MIN(top + row, {{ rows - 1 }});
        peaks[row] = -INFINITY;
        totals[row] = 0;
        for (int n = 0; n < {{ along_columns }}; n++) sums[row].vectors[n] = 0;
        #pragma unroll 1
        AS_WRITTEN for (idx k = 0; k < {{ along_depth }}; k++) {
            {{ hooks.load("queries[row][k]", hooks.queries) }}
        }
    }
    #pragma unroll 1
    for (idx first = part * ({{ c(keys) }}); first < stop; first += {{ block }}) {
        const int count = MIN({{ block }}, stop - first);
        #pragma unroll 1
        for (int n = 0; n * {{ lanes }} < count; n++) {
            {{ V }} dots[{{ band }}][{{ lanes }}];
            #pragma unroll 1
            for (int i = 0; i < {{ lanes }}; i++) {
                const idx m = MIN(first + n * {{ lanes }} + i, stop - 1);
                {{ V }} {% for row in range(band) %}dot{{ row }} = 0{{ ";" if loop.last else ", " }}{% endfor +%}
                #pragma unroll {{ [along_depth, 8] | min }}
                for (idx k = 0; k < {{ along_depth }}; k++) {
                    {{ V }} key;
                    {{ hooks.load("key", hooks.keys) }}
                    {% for row in range(band) %}
                    dot{{ row }} = multiply_add{{ lanes }}(queries[{{ row }}][k], key, dot{{ row }});
                    {% endfor %}
                }
                {% for row in range(band) %}dots[{{ row }}][i] = dot{{ row }}; {% endfor +%}
            }
            #pragma unroll 1
            for (int row = 0; row < {{ band }}; row++) {
                {{ V }} *line = dots[row];
                {% for width in [8, 4, 2, 1] if width < lanes %}
                #pragma unroll
                for (int i = 0; i < {{ width }}; i++)
                    line[i] = ({{ V }})(line[2 * i].even, line[2 * i + 1].even) + ({{ V }})(line[2 * i].odd, line[2 * i + 1].odd);
                {% endfor %}
                scores[row].vectors[n] = line[0];
            }
        }

        {{ softmax.advance() }}

        #pragma unroll 1
        for (int n = 0; n < {{ along_columns }}; n += {{ across }}) {
            {% for row in range(band) %}
            {{ V }} {% for j in range(across) %}sum{{ row }}_{{ j }} = sums[{{ row }}].vectors[n + {{ j }}]{{ ";" if loop.last else ", " }}{% endfor +%}
            {% endfor %}
            #pragma unroll 1
            for (int i = 0; i < count; i++) {
                {% for j in range(across) %}
                {
                    const idx m = first + i, k = n + {{ j }};
                    {{ V }} value;
                    {{ hooks.load("value", hooks.values) }}
                    {% for row in range(band) %}
                    sum{{ row }}_{{ j }} = multiply_add{{ lanes }}(scores[{{ row }}].scalars[i], value, sum{{ row }}_{{ j }});
                    {% endfor %}
                }
                {% endfor %}
            }
            {% for row in range(band) %}
            {% for j in range(across) %}sums[{{ row }}].vectors[n + {{ j }}] = sum{{ row }}_{{ j }}; {% endfor +%}
            {% endfor %}
        }
    }
    #pragma unroll 1
    for (int row = 0; row < height; row++) {
        const idx m = top + row;
        {{ softmax.fold("total", "totals[row]", "{} + {}") }}
        for (idx n = 0; n < {{ along_columns }}; n++) {{ hooks.store_sums("sums[row].vectors[n]") }}
        {{ hooks.store_statistic(0, "peaks[row]") }}
        {{ hooks.store_statistic(1, "total") }}
    }
}
