{# Counters by which work-groups hand each other their results, in plain C. OpenCL 1.2 promises no order between groups,
   so these serve only the tests. A maker whose instructions do order memory has the same macros in its own folder. #}

{# Count round to `total`, and get the number before. After a barrier, that publishes what the group has written. #}
{% macro count(earlier, counter, total, ordered=true) %}
{{ earlier }} = atomic_inc({{ counter }});
if ({{ earlier }} == {{ total }} - 1) atomic_xchg({{ counter }}, 0);
{% endmacro %}

{# The whole group waits. After that it sees what those who counted have written. #}
{% macro wait_for(counter, needed) %}
if ({{ needed }} && get_local_id(0) == 0) {
    while ((uint)atomic_or({{ counter }}, 0) < {{ needed }}) {}
}
barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
{% endmacro %}

{% macro prefetch(address) %}
prefetch({{ address }}, 1);
{% endmacro %}
