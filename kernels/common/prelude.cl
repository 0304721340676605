{# What every kernel of a program shares. Each kernel names its own index types, idx and uidx. #}
{% import "common/narrow.cl" as narrow %}
{% import "common/elementary.cl" as elementary %}
{% import "common/exact.cl" as exact %}
{% import "common/dots.cl" as dots %}
{% import (target.units[-1].folder if target.has_native_units else "common") ~ "/conversions.cl" as conversions with context %}
{% set sub_groups = target.features.sub_groups %}
{% if sub_groups and sub_groups.build_option %}
// Build options: {{ sub_groups.build_option }}
#ifdef cl_khr_subgroups
#pragma OPENCL EXTENSION cl_khr_subgroups : enable
#endif
{% endif %}
{% if target.features.has_half or (target.features.instruction and not target.features.instruction.is_emulated) %}
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
{% endif %}
// A value that is computed twice must come out the same twice, so products fuse with sums only where we say so.
#pragma OPENCL FP_CONTRACT OFF
{% if "double" not in target.lacking %}
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
{% endif %}

typedef {{ "int" if "long" in target.lacking else "long" }} widest;

#define QUO(a, b) ((idx)((uidx)(a) / (uidx)(b)))
#define REM(a, b) ((idx)((uidx)(a) % (uidx)(b)))
#define FLOOR_QUO(a, b) ((a) / (b) - ((a) % (b) < 0))
#define FLOOR_REM(a, b) ((a) % (b) + ((a) % (b) < 0 ? (b) : 0))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

// Without this, recent LLVM splits the widest vectors in two.
{% if target.backend == "cpu" and target.lanes == 16 %}
#define WIDE __attribute__((min_vector_width(512)))
{% else %}
#define WIDE
{% endif %}
// Our vectors are explicit. Some CPU drivers get the mask wrong when they vectorise a loop that loads under
// nested conditions, so no loop around fused operators is left to its vectoriser.
#define AS_WRITTEN {{ '_Pragma("clang loop vectorize(disable)")' if target.backend == "cpu" else "" }}
{% if target.is_processor %}
#ifdef __has_builtin
#if __has_builtin(__builtin_prefetch)
#define PREFETCH(address) __builtin_prefetch((const void *)(address), 0, 2)
#endif
#endif
{% endif %}
#ifndef PREFETCH
#define PREFETCH(address)
#endif
#define HELPER static inline __attribute__((always_inline))

{% if target.dot %}
{{ dots.functions(target.dot, target.lanes) }}
{% endif %}
{% for n in ["", 4, 8, 16] if n != 16 or target.backend == "cpu" %}
HELPER float{{ n }} multiply_add{{ n }}(float{{ n }} a, float{{ n }} b, float{{ n }} c) {
{% if target.backend == "cpu" %}
    #pragma OPENCL FP_CONTRACT ON
    return a * b + c;
{% else %}
    return mad(a, b, c);
{% endif %}
}
{{ exact.functions(n, target.has_fma) }}
{% if target.backend == "cpu" or not target.has_lean_library %}
{{ elementary.functions(n) }}
{% else %}
{% for name in ("exp", "erf", "tanh") %}
#define own_{{ name }}{{ n }} {{ name }}
{% endfor %}
{% endif %}
{{ conversions.float16(n) }}
{{ conversions.tfloat32(n) }}
HELPER float{{ n }} from_bfloat16_{{ n }}(ushort{{ n }} bits) {
    return as_float{{ n }}(convert_uint{{ n }}(bits) << 16);
}
HELPER ushort{{ n }} to_bfloat16_{{ n }}(float{{ n }} x) {
    const uint{{ n }} bits = as_uint{{ n }}(x), nearest_even = bits + 0x7fffu + (bits >> 16 & 1u);
    return convert_ushort{{ n }}((x != x ? bits | 0x400000u : nearest_even) >> 16);
}
{% for name, form in byte_floats | dictsort %}
{{ narrow.conversions(name, form, n) }}
{% endfor %}
{% endfor %}
