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
