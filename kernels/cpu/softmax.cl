{# A running softmax, over a block of `count` keys from `first` on, for `height` rows from `top` on. It is kept relative
   to the greatest logit so far, in `peaks`, and `sums` and `totals` are scaled down whenever that grows. #}
{% set V = "float" ~ lanes %}
{% set along_keys, along_columns = block // lanes, panel // lanes %}
{% macro numbers(count) %}
union { {{ V }} vectors[{{ count // lanes }}]; float scalars[{{ count }}]; }
{%- endmacro %}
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
{# Turn the `scores` into weights. #}
{% macro advance() %}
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
        const {{ V }} scale = decay{{ lanes }}(peaks[row] - high);
        total *= scale;
        #pragma unroll
        for (int n = 0; n < {{ along_columns }}; n++) sums[row].vectors[n] *= scale;
        peaks[row] = high;
    }
    // While every key so far is masked out, there is no peak to measure from.
    const float from = high == -INFINITY ? 0 : high;
    #pragma unroll
    for (int n = 0; n < {{ along_keys }}; n++) total += scores[row].vectors[n] = decay{{ lanes }}(scores[row].vectors[n] - from);
    totals[row] = total;
    {% if hooks.factor is not none %}
    const idx m = top + row;
    {{ each_score(hooks.weigh) }}
    {% endif %}
}
{% endmacro %}
