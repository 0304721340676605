{# A code less its zero point, exactly, without a conversion: where it lies in its word, it becomes the mantissa of a
   float whose last place there is 1. `opaque` is a zero that keeps the exponent in a register, which lets a GPU mask and
   merge in one instruction. #}
{% macro centred(word, place, zero, n="", opaque=none) -%}
{% set shift = weights.shift(place) %}
{% set exponent = 23 - shift % 16 %}
{% set bits = "%#xu" % ((127 + exponent) * 2 ** 23) %}
{% set merged = "as_float%s((%s%s & %#xu) | %s)" % (n, word, " >> 16" if shift >= 16 else "", (2 ** weights.bits - 1) * 2 ** (shift % 16), "(%s + %s)" % (bits, opaque) if opaque else bits) %}
({{ merged }} - {{ "(0x1p%df + %s)" % (exponent, zero) if has_whole_zeros else "0x1p%df - %s" % (exponent, zero) }})
{%- endmacro %}

{# Where denormal floats are as quick as any, a masked word is a float as it stands: its code times a tiny power of two.
   The terms `a` of a piece are magnified to make up for that, the largest to about 2¹⁰⁰, and the zero point is taken off
   afterwards, by their sum. #}
{% macro denormal(word, place) -%}
{% set shift = weights.shift(place) %}
as_float({{ word }}{{ " >> 24" if shift >= 24 }} & {{ "%#xu" % ((2 ** weights.bits - 1) * 2 ** (shift % 24)) }})
{%- endmacro %}

{% macro magnify(piece, quads) %}
float4 peaks{{ piece }} = 0x1p-27f, sums{{ piece }} = 0;
{% for four in quads %}
peaks{{ piece }} = fmax(peaks{{ piece }}, fabs(a{{ four }}));
sums{{ piece }} += a{{ four }};
{% endfor %}
const uint exponent{{ piece }} = as_uint(fmax(fmax(peaks{{ piece }}.x, peaks{{ piece }}.y), fmax(peaks{{ piece }}.z, peaks{{ piece }}.w))) & 0x7f800000u;
const float up{{ piece }} = as_float((354u << 23) - exponent{{ piece }}), down{{ piece }} = as_float(exponent{{ piece }});
const float sum{{ piece }} = (sums{{ piece }}.x + sums{{ piece }}.y) + (sums{{ piece }}.z + sums{{ piece }}.w);
{% for four in quads %}
a{{ four }} *= up{{ piece }} * (float4)({% for term in range(4 * four, 4 * four + 4) %}0x1p-{{ weights.shift(term % per_word) % 24 }}f{{ ", " if not loop.last }}{% endfor %});
{% endfor %}
{% endmacro %}

{% macro restore(dot, piece, zero) %}
{{ dot }} = multiply_add({{ dot }} * 0x1p49f, down{{ piece }}, -{{ zero }} * sum{{ piece }});
{% endmacro %}
