{# The macros of gpu/counters.cl, with instructions that order memory between work-groups. #}

{% macro count(earlier, counter, total, ordered=true) %}
asm volatile("atom.{{ "acq_rel" if ordered else "relaxed" }}.gpu.global.inc.u32 %0, [%1], %2;" : "=r"({{ earlier }}) : "l"({{ counter }}), "r"({{ total }} - 1) : "memory");
{% endmacro %}

{# Where nothing is needed, the count must not be read: ptxas 13.0 loses the condition around an acquiring load whose
   value is not used. #}
{% macro wait_for(counter, needed) %}
if ({{ needed }} && get_local_id(0) == 0) {
    uint seen;
    do asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"({{ counter }}) : "memory");
    while (seen < {{ needed }});
}
barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
{% endmacro %}

{% macro prefetch(address) %}
asm volatile("prefetch.global.L2 [%0];" :: "l"({{ address }}));
{% endmacro %}
