{# Products of integers, by a `DotInstruction`. A word holds several on either side, and its sums are an int's bits. #}
{% macro each_lane(text, dot, lanes) %}
{% if dot.lanes == 1 %}
    return (uint{{ lanes }})({% for i in range(lanes) %}{{ text.format(left="left.s%x" % i, right="right.s%x" % i, sums="sums.s%x" % i, n="") }}{{ ", " if not loop.last }}{% endfor %});
{% else %}
    return {{ text.format(left="left", right="right", sums="sums", n=lanes) }};
{% endif %}
{% endmacro %}

{% macro functions(dot, lanes) %}
{% set V = "uint" ~ lanes %}
{{ dot.declarations }}
HELPER WIDE {{ V }} dot_add{{ lanes }}({{ V }} left, {{ V }} right, {{ V }} sums) {
{{ each_lane(dot.call, dot, lanes) }}
}
{% if dot.for_codes %}
HELPER WIDE {{ V }} add_codes({{ V }} left, {{ V }} right, {{ V }} sums) {
{{ each_lane(dot.for_codes[0], dot, lanes) }}
}
HELPER WIDE {{ V }} finish_codes({{ V }} sums) {
{{ each_lane(dot.for_codes[1], dot, lanes) }}
}
{% endif %}
{% endmacro %}
