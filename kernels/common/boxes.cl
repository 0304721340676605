{# Whether `box` overlaps `other` too much. A box is its top, bottom, left and right, and those of `other` may be
   vectors. A side that is NaN makes its area NaN, so that it overlaps nothing. #}
{% macro overlap(other, n="") %}
{% set T = "float%s" % n %}
const {{ T }} top = {{ other[0] }}, bottom = {{ other[1] }}, left = {{ other[2] }}, right = {{ other[3] }};
const {{ T }} down = MIN(bottom, ({{ T }})box.s1) - MAX(top, ({{ T }})box.s0), across = MIN(right, ({{ T }})box.s3) - MAX(left, ({{ T }})box.s2);
const {{ T }} shared = down * across;
const int{{ n }} meets = (down > 0) & (shared > 0);
{% endmacro %}

{% macro is_too_much(n="") -%}
(meets & (exact_div{{ n }}(shared, (bottom - top) * (right - left) + (box.s1 - box.s0) * (box.s3 - box.s2) - shared) > threshold))
{%- endmacro %}
