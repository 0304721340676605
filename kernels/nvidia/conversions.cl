{# The macros of common/conversions.cl, as single instructions. #}
{% import "common/conversions.cl" as plain %}

{% macro float16(n) %}
HELPER float{{ n }} from_float16_{{ n }}(ushort{{ n }} bits) {
    float{{ n }} x;
    {% for i in range(n or 1) %}
    { float part; asm("cvt.f32.f16 %0, %1;" : "=f"(part) : "h"(bits{{ ".s%d" % i if n }})); x{{ ".s%d" % i if n }} = part; }
    {% endfor %}
    return x;
}
HELPER ushort{{ n }} to_float16_{{ n }}(float{{ n }} x) {
    {% if n %}
    uint{{ n // 2 }} pairs;
    {% for i in range(n // 2) %}
    { uint pair; asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(x.s{{ 2 * i + 1 }}), "f"(x.s{{ 2 * i }})); pairs.s{{ i }} = pair; }
    {% endfor %}
    return as_ushort{{ n }}(pairs);
    {% else %}
    ushort bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
    {% endif %}
}
{% endmacro %}

{# Only Hopper has an instruction for this. #}
{% macro tfloat32(n) %}
{% if target.units[-1].name == "wgmma" %}
HELPER float{{ n }} to_tfloat32_{{ n }}(float{{ n }} x) {
    {% for i in range(n or 1) %}
    {% set lane = "x.s%d" % i if n else "x" %}
    { uint bits; asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"({{ lane }})); {{ lane }} = as_float(bits); }
    {% endfor %}
    return x;
}
{% else %}
{{ plain.tfloat32(n) }}
{% endif %}
{% endmacro %}
