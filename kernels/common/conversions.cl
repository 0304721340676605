{# To and from the types that matrix units take, in vectors of `n`. A maker's folder may have quicker ones. #}

{% macro float16(n) %}
{% if target.features.has_half %}
HELPER float{{ n }} from_float16_{{ n }}(ushort{{ n }} bits) {
    return convert_float{{ n }}(as_half{{ n }}(bits));
}
HELPER ushort{{ n }} to_float16_{{ n }}(float{{ n }} x) {
    return as_ushort{{ n }}(convert_half{{ n }}(x));
}
{% else %}
HELPER float{{ n }} from_float16_{{ n }}(ushort{{ n }} bits) {
    return vload_half{{ n }}(0, (const private half *)&bits);
}
HELPER ushort{{ n }} to_float16_{{ n }}(float{{ n }} x) {
    ushort{{ n }} bits;
    vstore_half{{ n }}_rte(x, 0, (private half *)&bits);
    return bits;
}
{% endif %}
{% endmacro %}

{% macro tfloat32(n) %}
HELPER float{{ n }} to_tfloat32_{{ n }}(float{{ n }} x) {
    return x != x ? x : as_float{{ n }}((as_uint{{ n }}(x) + 0x1000u) & 0xffffe000u);
}
{% endmacro %}
