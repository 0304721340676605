{# A work-group takes a band of queries through the keys, 64 at a time, for a panel of the values' columns. Its work-items
   stand 16 across, and each holds four queries' scores for four keys. Queries, keys and values pass through local memory
   in slabs. The softmax is kept relative to the greatest logit so far, and the sums are scaled down whenever that grows. #}
{% import "common/epilogue.cl" as epilogue with context %}
{% import "common/unrolled.cl" as unrolled with context %}
{% set down, band = items // 16, items // 4 %}
{% set pitch, wide, keys_at_once = down + 1, panel // 64, 2048 // panel %}
{{ local("float4", "memory", [slab * (pitch + 17), 512] | max) }}
{{ local("float4", "weights", 64 * pitch) }}
{{ local("float4", "rows_of", 16 * pitch) }}
const int id = get_local_id(0), x = id % 16, y = id / 16;
const idx bands = {{ c(bands) }}, item = worker;
const idx left = REM(item, {{ panels }}) * {{ panel }}, top = REM(QUO(item, {{ panels }}), bands) * {{ band }}, g = QUO(item, {{ panels }} * bands);
float4 peak = -INFINITY, total = 0, sums[4][{{ wide }}];

{% macro each(count) %}
{% set body = caller() %}
{% call unrolled.over("i", count) %}{{ body }}{% endcall %}
{% endmacro %}
{# A slab of `lines` rows of queries or keys. In local memory it has a line for each term. #}
{% macro fetch(side, first, lines, to) %}
{% set fours = slab // 4 %}
float4 {{ to }}[{{ lines * fours // items }}];
{% call each(lines * fours // items) %}
    const int at = id + i * {{ items }};
    const idx m = MIN({{ first }} + at / {{ fours }}, {{ c(side.shape[-2] - 1) }}), k = along + at % {{ fours }};
    {{ hooks.load(to ~ "[i]", side) }}
{% endcall %}
{% endmacro %}
{% macro put(fetched, lines, start, pitch) %}
{% set fours = slab // 4 %}
{% call each(lines * fours // items) %}
    const int at = id + i * {{ items }};
    local float *to = (local float *)(memory + {{ start }}) + at % {{ fours }} * {{ 16 * pitch }} + at / {{ fours }};
    {% for lane in range(4) %}
    to[{{ lane * 4 * pitch }}] = {{ fetched }}[i].s{{ lane }};
    {% endfor %}
{% endcall %}
{% endmacro %}
{# Apply a hook to each of a work-item's scores. Those of keys that do not exist become `beyond`. #}
{% macro each_score(hook, beyond) %}
{% call each(4) %}
    const idx key = first + x * 4 + i, j = MIN(key, {{ c(length - 1) }});
    {% for row in range(4) %}
    {
        const idx m = MIN(top + y * 4 + {{ row }}, {{ c(rows - 1) }});
        float score = scores[i].s{{ row }};
        {{ hook }}
        scores[i].s{{ row }} = key < {{ c(length) }} ? score : {{ beyond }};
    }
    {% endfor %}
{% endcall %}
{% endmacro %}

#pragma unroll
for (int n = 0; n < {{ wide }}; n++) {
    {% call each(4) %}sums[i][n] = 0;{% endcall %}
}
#pragma unroll 1
for (idx first = 0; first < {{ c(length) }}; first += 64) {
    float4 scores[4];
    {% call each(4) %}scores[i] = 0;{% endcall %}
    #pragma unroll 1
    for (int along = 0; along < {{ depth // 4 }}; along += {{ slab // 4 }}) {
        {{ fetch(hooks.queries, "top", band, "queries") }}
        {{ fetch(hooks.keys, "first", 64, "keys") }}
        barrier(CLK_LOCAL_MEM_FENCE);
        {{ put("queries", band, 0, pitch) }}
        {{ put("keys", 64, slab * pitch, 17) }}
        barrier(CLK_LOCAL_MEM_FENCE);
        #pragma unroll 8
        for (int k = 0; k < {{ unrolled.hidden(slab) }}; k++) {
            const float4 query = memory[k * {{ pitch }} + y], key = memory[{{ slab * pitch }} + k * 17 + x];
            {% for i in range(4) %}
            scores[{{ i }}] = multiply_add4(query, key.s{{ i }}, scores[{{ i }}]);
            {% endfor %}
        }
    }

    {{ each_score(hooks.logit("score"), "-INFINITY") }}
    rows_of[x * {{ pitch }} + y] = fmax(fmax(scores[0], scores[1]), fmax(scores[2], scores[3]));
    barrier(CLK_LOCAL_MEM_FENCE);
    float4 high = peak;
    #pragma unroll 4
    for (int other = 0; other < 16; other++) high = fmax(high, rows_of[other * {{ pitch }} + y]);
    const float4 scale = peak == high ? (float4)1 : exp2((peak - high) * M_LOG2E_F);
    peak = high;
    // While every key so far is masked out, there is no peak to measure from.
    high = high == -INFINITY ? (float4)0 : high;
    total *= scale;
    {% call each(4) %}
        scores[i] = exp2((scores[i] - high) * M_LOG2E_F);
        total += scores[i];
    {% endcall %}
    {{ each_score(hooks.weigh("score"), "0") if hooks.factor is not none }}
    {% call each(4) %}weights[(x * 4 + i) * {{ pitch }} + y] = scores[i];{% endcall %}
    {% for row in range(4) %}
    {% call each(wide) %}sums[{{ row }}][i] *= scale.s{{ row }};{% endcall %}
    {% endfor %}

    #pragma unroll 1
    for (int start = 0; start < 64; start += {{ keys_at_once }}) {
        float4 values[{{ 512 // items }}];
        {% call each(512 // items) %}
            const int at = id + i * {{ items }};
            const idx key = first + start + at / {{ panel // 4 }};
            const idx m = MIN(key, {{ c(length - 1) }}), k = MIN(left / 4 + at % {{ panel // 4 }}, {{ width // 4 - 1 }});
            {{ hooks.load("values[i]", hooks.values) }}
            values[i] = key < {{ c(length) }} ? values[i] : (float4)0;
        {% endcall %}
        barrier(CLK_LOCAL_MEM_FENCE);
        {% call each(512 // items) %}memory[id + i * {{ items }}] = values[i];{% endcall %}
        barrier(CLK_LOCAL_MEM_FENCE);
        #pragma unroll 8
        for (int k = 0; k < {{ unrolled.hidden(keys_at_once) }}; k++) {
            const float4 weight = weights[(start + k) * {{ pitch }} + y];
            {% call each(wide) %}
                const float4 value = memory[k * {{ panel // 4 }} + i * 16 + x];
                {% for row in range(4) %}
                sums[{{ row }}][i] = multiply_add4(weight.s{{ row }}, value, sums[{{ row }}][i]);
                {% endfor %}
            {% endcall %}
        }
    }
}

rows_of[x * {{ pitch }} + y] = total;
barrier(CLK_LOCAL_MEM_FENCE);
total = 0;
for (int other = 0; other < 16; other++) total += rows_of[other * {{ pitch }} + y];
{% for row in range(4) %}
{% call each(wide) %}
    const idx m = top + y * 4 + {{ row }}, column = left + (i * 16 + x) * 4;
    const float4 mean = {{ hooks.mean("sums[%d][i]" % row, "total.s%d" % row, 4) }};
    if (m < {{ c(rows) }}) {
        {{ epilogue.store("mean") }}
    }
{% endcall %}
{% endfor %}
