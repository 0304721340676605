{# A loop over `name` that must be unrolled, since it indexes registers. #}
{% macro over(name, count) %}
{% set body = caller() %}
{% if target.obeys_unroll %}
#pragma unroll
for (int {{ name }} = 0; {{ name }} < {{ count }}; {{ name }}++) {
    {{ body }}
}
{% else %}
{% for number in range(count) %}
{
    const int {{ name }} = {{ number }};
    {{ body }}
}
{% endfor %}
{% endif %}
{% endmacro %}

{# The count of a loop that must stay rolled. A compiler that unrolls as it likes would start all of its loads at once,
   and spill; but it cannot know that this factor is 1. #}
{% macro hidden(count) %}{{ count if target.obeys_unroll else "(%s) * (int)get_num_groups(1)" % count }}{% endmacro %}
