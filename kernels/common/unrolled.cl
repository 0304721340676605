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
