{# Split-K: several work-groups compute a tile. Each leaves its part of the sum in memory and counts itself, and the last
   to arrive adds the parts in a fixed order and goes on. Nobody waits, and the count ends at zero again. #}
{% import ("gpu" if emulated else "nvidia") ~ "/counters.cl" as counters %}
{% import "nvidia/ptx.cl" as ptx %}
{% macro add_up(down, blocks) %}
{% set count = tile.rows * tile.columns // 4 %}
global float4 *parts = (global float4 *){{ hooks.parts() }} + item * {{ tile.split_k * count }} + id;
volatile global int *arrived = {{ hooks.counters() }} + item;
{% macro each() %}
    #pragma unroll
    for (int at = 0; at < {{ down * blocks }}; at++) {
        float *sum = sums[at / {{ blocks }}][at % {{ blocks }}];
        global float4 *part = parts + s * {{ count }} + at * {{ items }};
        {{ caller() }}
    }
{% endmacro %}
{
    const int s = slice;
    {% call each() %}
        {% if emulated %}
        for (int k = 0; k < 4; k++) atomic_xchg((global float *)part + k, sum[k]);
        {% else %}
        {{ ptx.publish("part", "sum") }}
        {% endif %}
    {% endcall %}
}
barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
if (id == 0) {
    uint earlier;
    {{ counters.count("earlier", "arrived", tile.split_k) }}
    memory[0].x = earlier;
}
barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
if (memory[0].x != {{ tile.split_k - 1 }}) return;
#pragma unroll
for (int at = 0; at < {{ down * blocks * 4 }}; at++) sums[at / {{ blocks * 4 }}][at / 4 % {{ blocks }}][at % 4] = 0;
// As many parts at once as 64 registers hold.
#pragma unroll {{ [[16 // (down * blocks), 1] | max, tile.split_k] | min }}
for (int s = 0; s < {{ tile.split_k }}; s++) {
    {% call each() %}
        float theirs[4];
        {% if emulated %}
        for (int k = 0; k < 4; k++) theirs[k] = as_float(atomic_or((global int *)part + k, 0));
        {% else %}
        {{ ptx.collect("theirs", "part") }}
        {% endif %}
        #pragma unroll
        for (int k = 0; k < 4; k++) sum[k] += theirs[k];
    {% endcall %}
}
{% endmacro %}
