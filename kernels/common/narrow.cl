{# Conversions for the floats that fit in a byte. They work on a float's bits, so a device may flush its denormals. #}
{% macro from_byte(f, n) %}
    const uint{{ n }} code = convert_uint{{ n }}(byte), size = code & {{ f.sign - 1 }}u;
    uint{{ n }} bits = (size << {{ f.dropped }}) + ({{ 127 - f.bias }}u << 23);
    bits = size < {{ 2 ** f.mantissa }}u ? as_uint{{ n }}(convert_float{{ n }}(size) * 0x1p{{ f.finest }}f) : bits;
{% if f.special == "infinity" %}
    bits = size > {{ f.last }}u ? bits | 0x7f800000u : bits;
{% elif f.special == "nan" %}
    bits = size > {{ f.last }}u ? (uint{{ n }})0x7fc00000u : bits;
{% elif f.special == "one nan" %}
    bits = code == {{ f.sign }}u ? (uint{{ n }})0x7fc00000u : bits;
{% endif %}
    return as_float{{ n }}(bits | code >> {{ f.bits - 1 }} << 31);
{%- endmacro %}

{% macro to_byte(f, n) %}
    const uint{{ n }} size = as_uint{{ n }}(x) & 0x7fffffffu, sign = as_uint{{ n }}(x) >> 31 << {{ f.bits - 1 }};
    const uint{{ n }} nearest_even = (size + {{ 2 ** (f.dropped - 1) - 1 }}u + (size >> {{ f.dropped }} & 1u)) >> {{ f.dropped }};
    // Floats of this size lie as far apart as the format's denormals, so the addition rounds to one of those.
    const float large = 0x1p{{ 23 + f.finest }}f;
    const uint{{ n }} denormal = as_uint{{ n }}(as_float{{ n }}(size) + large) - as_uint(large);
    uint{{ n }} code = size < ({{ 128 - f.bias }}u << 23) ? denormal : nearest_even - ({{ 127 - f.bias }}u << {{ f.mantissa }});
    code = min(code, {{ f.last + (f.special != "none") }}u);
{% if f.special == "infinity" %}
    const uint{{ n }} payload = size >> {{ f.dropped }} & {{ 2 ** f.mantissa - 1 }}u;
    code = size > 0x7f800000u ? code | max(payload, 1u) : code;
{% endif %}
{% if f.special == "one nan" %}
    return convert_uchar{{ n }}(code == 0u ? code : code | sign);
{% elif f.special == "none" %}
    // NaN becomes a zero of the other sign, as in ml_dtypes.
    return convert_uchar{{ n }}(size > 0x7f800000u ? sign ^ {{ f.sign }}u : code | sign);
{% else %}
    return convert_uchar{{ n }}(code | sign);
{% endif %}
{%- endmacro %}

{# A float's exponent alone. Its least value, 2⁻¹²⁷, is the denormal 0x400000. #}
{% macro from_exponent(n) %}
    const uint{{ n }} code = convert_uint{{ n }}(byte), bits = code << 23;
    return as_float{{ n }}((code == 0u) | (code == 255u) ? bits | 0x400000u : bits);
{%- endmacro %}

{% macro to_exponent(n) %}
    const uint{{ n }} bits = as_uint{{ n }}(x), nearest = bits < 0x600000u ? (uint{{ n }})0u : (bits + 0x400000u) >> 23;
    return convert_uchar{{ n }}((bits == 0u) | (bits >= 0x7f800000u) ? (uint{{ n }})255u : nearest);
{%- endmacro %}

{% macro conversions(name, f, n) %}
HELPER float{{ n }} from_{{ name }}_{{ n }}(uchar{{ n }} byte) {
{{ from_byte(f, n) if f.mantissa else from_exponent(n) }}
}
HELPER uchar{{ n }} to_{{ name }}_{{ n }}(float{{ n }} x) {
{{ to_byte(f, n) if f.mantissa else to_exponent(n) }}
}
{% endmacro %}
