{# A work-group takes a few queries through one part of the keys, a block at a time. Keys and then values pass through
   local memory. A work-item first has one query's score for one key, and then four columns of one query's sums. The
   softmax is kept relative to the greatest logit so far, and the sums are scaled down whenever that grows. #}
{% import "common/unrolled.cl" as unrolled with context %}
{% set along_depth, along_columns = depth // 4, panel // 4 %}
{% set pitch = [along_depth, along_columns] | max + 1 %}
{{ local("float4", "queries", band * along_depth) }}
{{ local("float4", "staged", block * pitch) }}
{{ local("float", "logits", band * block) }}
{{ local("float", "weights", band * block) }}
{{ local("float", "scales", band) }}
const int id = get_local_id(0);
const idx parts = {{ c(parts) }}, item = worker;
const idx top = REM(item, {{ bands }}) * {{ band }}, part = REM(QUO(item, {{ bands }}), parts), g = QUO(item, {{ bands }} * parts);
const idx stop = MIN((part + 1) * ({{ c(keys) }}), {{ c(length) }});

{% macro turns(count) %}{{ -(-count // items) }}{% endmacro %}
{# Share out a table among the work-items. Each has its elements number `i`, at `line` and `place`. #}
{% macro each(lines, places) %}
{% set body = caller() %}
{% call unrolled.over("i", turns(lines * places) | int) %}
    const int at = id + i * {{ items }}, line = at / {{ places }}, place = at % {{ places }};
    {{ "if (at < %d)" % (lines * places) if lines * places % items }}
    {
        {{ body }}
    }
{% endcall %}
{% endmacro %}
{% macro fetch(name, side, places) %}
float4 {{ name }}[{{ turns(block * places) }}];
{% call each(block, places) %}
    const idx m = MIN(first + line, stop - 1), k = place;
    {{ hooks.load(name ~ "[i]", side) }}
{% endcall %}
{% endmacro %}

float peaks[{{ turns(band * block) }}], totals[{{ turns(band * along_columns) }}];
float4 sums[{{ turns(band * along_columns) }}];
{% call each(band, block) %}peaks[i] = -INFINITY;{% endcall %}
{% call each(band, along_columns) %}sums[i] = totals[i] = 0;{% endcall %}
{% call each(band, along_depth) %}
    const idx m = MIN(top + line, {{ rows - 1 }}), k = place;
    {{ hooks.load("queries[at]", hooks.queries) }}
{% endcall %}
#pragma unroll 1
for (idx first = part * ({{ c(keys) }}); first < stop; first += {{ block }}) {
    {{ fetch("next_keys", hooks.keys, along_depth) }}
    {{ fetch("next_values", hooks.values, along_columns) }}
    barrier(CLK_LOCAL_MEM_FENCE);
    {% call each(block, along_depth) %}staged[line * {{ pitch }} + place] = next_keys[i];{% endcall %}
    barrier(CLK_LOCAL_MEM_FENCE);
    {% call each(band, block) %}
        float4 dots = 0;
        #pragma unroll 8
        for (int k = 0; k < {{ unrolled.hidden(along_depth) }}; k++)
            dots = multiply_add4(queries[line * {{ along_depth }} + k], staged[place * {{ pitch }} + k], dots);
        const idx m = MIN(top + line, {{ rows - 1 }}), j = MIN(first + place, stop - 1);
        float score = (dots.x + dots.y) + (dots.z + dots.w);
        {{ hooks.logit("score") }}
        logits[at] = first + place < stop ? score : -INFINITY;
    {% endcall %}
    barrier(CLK_LOCAL_MEM_FENCE);
    {% call each(block, along_columns) %}
        staged[line * {{ pitch }} + place] = first + line < stop ? next_values[i] : (float4)0;
    {% endcall %}
    {% call each(band, block) %}
        float high = peaks[i];
        #pragma unroll 8
        for (int key = 0; key < {{ unrolled.hidden(block) }}; key++) high = fmax(high, logits[line * {{ block }} + key]);
        if (place == 0) scales[line] = peaks[i] == high ? 1 : exp2((peaks[i] - high) * M_LOG2E_F);
        peaks[i] = high;
        // While every key so far is masked out, there is no peak to measure from.
        weights[at] = exp2((logits[at] - (high == -INFINITY ? 0 : high)) * M_LOG2E_F);
    {% endcall %}
    barrier(CLK_LOCAL_MEM_FENCE);
    {% call each(band, along_columns) %}
        sums[i] *= scales[line];
        totals[i] *= scales[line];
        #pragma unroll 8
        for (int key = 0; key < {{ unrolled.hidden(block) }}; key++) {
            const float weight = weights[line * {{ block }} + key];
            sums[i] = multiply_add4(weight, staged[key * {{ pitch }} + place], sums[i]);
            totals[i] += weight;
        }
    {% endcall %}
}

{% call each(band, block) %}
    const idx m = top + line;
    if (place == 0 && m < {{ rows }}) {{ hooks.store_statistic(0, "peaks[i]") }}
{% endcall %}
{% call each(band, along_columns) %}
    const idx m = top + line, n = place;
    if (m < {{ rows }}) {{ hooks.store_sums("sums[i]") }}
    if (place == 0 && m < {{ rows }}) {{ hooks.store_statistic(1, "totals[i]") }}
{% endcall %}
