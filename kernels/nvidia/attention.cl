{# A work-group takes 64 queries, 16 for each warp, through the keys 64 at a time. A warp holds its scores and its sums
   as blocks of 16 × 8, in which four neighbouring work-items share two rows. The softmax is kept relative to the
   greatest logit so far, and the sums are scaled down whenever that grows. #}
{% import "common/epilogue.cl" as epilogue with context %}
{% import "nvidia/ptx.cl" as ptx %}
{% set half = operands == "fp16" %}
{% set per_word = 2 if half else 1 %}
{% set slabs = depth // (8 * per_word) %}
{{ local("uint4", "key_memory", 16 * key_pitch) }}
{{ local("uint4", "value_memory", 16 * value_pitch) }}
local uint *keys = (local uint *)key_memory, *values = (local uint *)value_memory;
const int id = get_local_id(0), member = id % 32, foursome = member / 4, own = member % 4, row = id / 32 * 16 + foursome;
const idx item = worker, g = QUO(item, {{ c(bands) }}), top = (item - g * ({{ c(bands) }})) * 64;
{% if emulated %}
{{ local("float", "weights", 64 * 64) }}
{{ local("float", "exchange", 128) }}
{% endif %}

{# Start loading 64 rows of x from `first` on, into registers. #}
{% macro fetch(x, first, fetched) %}
{% set vectors = x.shape[-1] // 8 %}
    #pragma unroll
    for (int i = 0; i < {{ vectors // 2 }}; i++) {
        const idx m = MIN({{ first }} + (id + i * 128) / {{ vectors }}, {{ c(x.shape[-2] - 1) }}), k = (id + i * 128) % {{ vectors }};
        {{ (hooks.load_halves if half else hooks.load)(fetched ~ "[i]", x) }}
    }
{% endmacro %}
{# Put them into local memory. Values are spread out, so that each work-item ends with 8 neighbouring sums. #}
{% macro stage(x, fetched, to, pitch, spread=false) %}
{% set vectors = x.shape[-1] // 8 %}
    #pragma unroll
    for (int i = 0; i < {{ vectors // 2 }}; i++) {
        const int line = (id + i * 128) / {{ vectors }}, k = (id + i * 128) % {{ vectors }};
        const {{ ("uint4 words = %s[i]" if half else "uint8 words = as_uint8(to_tfloat32_8(%s[i]))") % fetched }};
        local uint *start = {{ to }} + line * {{ pitch }};
        {% if spread %}
        {% for w in range(8 // per_word) %}
        start[(k / 4 * 32 + k % 4 * 2 + {{ w * per_word // 2 * 8 + w * per_word % 2 }}) / {{ per_word }}] = words.s{{ w }};
        {% endfor %}
        {% elif half %}
        ((local uint4 *)start)[k] = words;
        {% else %}
        ((local uint4 *)start)[2 * k] = words.lo;
        ((local uint4 *)start)[2 * k + 1] = words.hi;
        {% endif %}
    }
{% endmacro %}
{% macro staged(memory, pitch, line, at) %}
{{ ("from_float16_(((local ushort *)%s)[(%s) * %d + %s])" if half else "as_float(%s[(%s) * %d + %s])") % (memory, line, pitch * per_word, at) }}
{%- endmacro %}
{# Fold `x` over the four work-items that share a row. #}
{% macro across(x, fold) %}
{% for reach in (1, 2) %}
    {
        float other;
        {% if emulated %}
        exchange[id] = {{ x }};
        barrier(CLK_LOCAL_MEM_FENCE);
        other = exchange[id ^ {{ reach }}];
        barrier(CLK_LOCAL_MEM_FENCE);
        {% else %}
        {{ ptx.swap("other", x, reach) }}
        {% endif %}
        {{ x }} = {{ fold % x }};
    }
{% endfor %}
{% endmacro %}
{% macro each(blocks) %}
    #pragma unroll
    for (int block = 0; block < {{ blocks }}; block++)
        #pragma unroll
        for (int at = 0; at < 4; at++) {
            {{ caller() }}
        }
{% endmacro %}

{{ "uint4" if half else "float8" }} own_queries[{{ depth // 16 }}], next_keys[{{ depth // 16 }}], next_values[{{ width // 16 }}];
{{ fetch(hooks.queries, "top", "own_queries") }}
{% if fetches_ahead %}
{{ fetch(hooks.keys, 0, "next_keys") }}
{{ fetch(hooks.values, 0, "next_values") }}
{% endif %}
{{ stage(hooks.queries, "own_queries", "keys", key_pitch) }}
barrier(CLK_LOCAL_MEM_FENCE);
{% if emulated %}
float queries[2][{{ depth }}];
for (int at = 0; at < {{ 2 * depth }}; at++) queries[at % 2][at / 2] = {{ staged("keys", key_pitch, "row + at % 2 * 8", "at / 2") }};
{% else %}
uint queries[{{ slabs }}][4];
{% call each(slabs) %}
    queries[block][at] = keys[(row + at % 2 * 8) * {{ key_pitch }} + block * 8 + at / 2 * 4 + own];
{% endcall %}
{% endif %}
float sums[{{ width // 8 }}][4] = {0}, peak[2] = {-INFINITY, -INFINITY}, total[2] = {0, 0};

#pragma unroll 1
for (idx first = 0; first < {{ c(length) }}; first += 64) {
    {% if not fetches_ahead %}
    {{ fetch(hooks.keys, "first", "next_keys") }}
    {{ fetch(hooks.values, "first", "next_values") }}
    {% endif %}
    barrier(CLK_LOCAL_MEM_FENCE);
    {{ stage(hooks.keys, "next_keys", "keys", key_pitch) }}
    {{ stage(hooks.values, "next_values", "values", value_pitch, true) }}
    barrier(CLK_LOCAL_MEM_FENCE);
    {% if fetches_ahead %}
    if (first + 64 < {{ c(length) }}) {
        {{ fetch(hooks.keys, "first + 64", "next_keys") }}
        {{ fetch(hooks.values, "first + 64", "next_values") }}
    }
    {% endif %}
    float scores[8][4] = {0};
{% if emulated %}
    for (int at = 0; at < 32; at++)
        for (int k = 0; k < {{ depth }}; k++)
            scores[at / 4][at % 4] += queries[at % 4 / 2][k] * {{ staged("keys", key_pitch, "at / 4 * 8 + own * 2 + at % 2", "k") }};
{% else %}
    #pragma unroll
    for (int slab = 0; slab < {{ slabs }}; slab++)
        #pragma unroll
        for (int block = 0; block < 8; block += 2) {
            uint b[4];
            {{ ptx.load_blocks("b", "(uint)(size_t)(keys + (block * 8 + member / 16 * 8 + member %% 8) * %d + slab * 8 + member / 8 %% 2 * 4)" % key_pitch) }}
            {{ ptx.mma(operands, "scores[block]", "queries[slab]", "b[0]", "b[1]") }}
            {{ ptx.mma(operands, "scores[block + 1]", "queries[slab]", "b[2]", "b[3]") }}
        }
{% endif %}
    float high[2] = {peak[0], peak[1]}, scale[2];
    {% call each(8) %}
        const idx key = first + block * 8 + own * 2 + at % 2;
        const idx m = MIN(top + row + at / 2 * 8, {{ c(rows - 1) }}), j = MIN(key, {{ c(length - 1) }});
        {{ hooks.logit("scores[block][at]") }}
    {% endcall %}
    if (first + 64 > {{ c(length) }}) {
        {% call each(8) %}
        if (first + block * 8 + own * 2 + at % 2 >= {{ c(length) }}) scores[block][at] = -INFINITY;
        {% endcall %}
    }
    {% call each(8) %}high[at / 2] = fmax(high[at / 2], scores[block][at]);{% endcall %}
    {% for i in range(2) %}
    {{ across("high[%d]" % i, "fmax(%s, other)") }}
    scale[{{ i }}] = peak[{{ i }}] == high[{{ i }}] ? 1 : native_exp(peak[{{ i }}] - high[{{ i }}]);
    peak[{{ i }}] = high[{{ i }}];
    total[{{ i }}] *= scale[{{ i }}];
    // While every key so far is masked out, there is no peak to measure from.
    if (high[{{ i }}] == -INFINITY) high[{{ i }}] = 0;
    {% endfor %}
    {% call each(8) %}
        const float exponent = (scores[block][at] - high[at / 2]) * M_LOG2E_F;
        {{ "scores[block][at] = exp2(exponent);" if emulated else ptx.power_of_two("scores[block][at]", "exponent") }}
        total[at / 2] += scores[block][at];
        {% if hooks.factor is not none %}
        const idx key = first + block * 8 + own * 2 + at % 2, m = MIN(top + row + at / 2 * 8, {{ c(rows - 1) }}), j = key;
        if (key < {{ c(length) }}) {{ hooks.weigh("scores[block][at]") }}
        {% endif %}
    {% endcall %}
    {% call each(width // 8) %}
        sums[block][at] *= scale[at / 2];
    {% endcall %}
{% if emulated %}
    for (int at = 0; at < 32; at++) weights[(row + at % 4 / 2 * 8) * 64 + at / 4 * 8 + own * 2 + at % 2] = scores[at / 4][at % 4];
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int at = 0; at < {{ width // 2 }}; at++)
        for (int k = 0; k < 64; k++)
            sums[at / 4][at % 4] += weights[(row + at % 4 / 2 * 8) * 64 + k] * {{ staged("values", value_pitch, "k", "at / 4 * 8 + own * 2 + at % 2") }};
{% elif half %}
    #pragma unroll
    for (int slab = 0; slab < 4; slab++) {
        const uint4 words = as_uint4(to_float16_8((float8)({% for k in range(8) %}scores[2 * slab + {{ k // 4 }}][{{ k % 4 }}]{{ ", " if not loop.last }}{% endfor %})));
        const uint a[4] = {words.s0, words.s1, words.s2, words.s3};
        #pragma unroll
        for (int block = 0; block < {{ width // 8 }}; block += 2) {
            uint b[4];
            {{ ptx.load_blocks("b", "(uint)(size_t)(values + (slab * 16 + member %% 16) * %d + (block + member / 16) * 4)" % value_pitch, transposed=true) }}
            {{ ptx.mma(operands, "sums[block]", "a", "b[0]", "b[1]") }}
            {{ ptx.mma(operands, "sums[block + 1]", "a", "b[2]", "b[3]") }}
        }
    }
{% else %}
    // The instruction wants keys `own` and `own + 4` from a work-item. Any two will do, if the values' rows match.
    #pragma unroll
    for (int slab = 0; slab < 8; slab++) {
        const uint a[4] = { {% for k in (0, 2, 1, 3) %}as_uint(to_tfloat32_(scores[slab][{{ k }}])), {% endfor %} };
        #pragma unroll
        for (int block = 0; block < {{ width // 8 }}; block++) {
            local const uint *value = values + (slab * 8 + own * 2) * {{ value_pitch }} + block * 8 + foursome;
            {{ ptx.mma(operands, "sums[block]", "a", "value[0]", "value[%d]" % value_pitch) }}
        }
    }
{% endif %}
}

{% for i in range(2) %}
{{ across("total[%d]" % i, "%s + other") }}
{% endfor %}
#pragma unroll
for (int i = 0; i < 2; i++) {
    const idx m = top + row + i * 8;
    if (m < {{ c(rows) }}) {
        #pragma unroll
        for (int block = 0; block < {{ width // 8 }}; block += 4) {
            const idx column = block * 8 + own * 8;
            const float8 sum = (float8)({% for k in range(8) %}sums[block + {{ k // 2 }}][i * 2 + {{ k % 2 }}]{{ ", " if not loop.last }}{% endfor %});
            const float8 mean = {{ hooks.mean("sum", "total[i]", 8) }};
            {{ epilogue.store("mean") }}
        }
    }
}
