{# Correctly rounded quotients and roots, from a driver's own, which OpenCL allows to be 2.5 and 3 units in the last
   place off. One step of Newton's method leaves at most a neighbour of the right result, and exact remainders tell
   which. Numbers so small that their remainders would underflow, and those that are not finite, keep the driver's. #}
{% macro functions(n, has_fma) %}
{% set T, I = "float" ~ n, "int" ~ n %}
{% set least = "0x1p-100f" if has_fma else "0x1p-78f" %}
// whole - a * b with one rounding, where the two are close.
HELPER {{ T }} less_product{{ n }}({{ T }} whole, {{ T }} a, {{ T }} b) {
{% if has_fma %}
    return fma(-a, b, whole);
{% else %}
    // Dekker's way, by factors of 12 bits. A driver's own stand-in for fma is slow, or missing.
    const {{ T }} a_high = as_{{ T }}((as_uint{{ n }}(a) + 0x800u) & 0xfffff000u), a_low = a - a_high, rounded = a * b;
    const {{ T }} b_high = as_{{ T }}((as_uint{{ n }}(b) + 0x800u) & 0xfffff000u), b_low = b - b_high;
    return (whole - rounded) - (a_high * b_high - rounded + a_high * b_low + a_low * b_high + a_low * b_low);
{% endif %}
}
HELPER {{ T }} exact_div{{ n }}({{ T }} a, {{ T }} b) {
    const {{ T }} rough = a / b, near = rough + less_product{{ n }}(a, rough, b) * (1 / b), rest = less_product{{ n }}(a, near, b);
    const {{ T }} next = as_{{ T }}(as_{{ I }}(near) + ((as_{{ I }}(rest) ^ as_{{ I }}(a)) >> 31 | 1));
    const {{ T }} nearest = fabs(less_product{{ n }}(a, next, b)) < fabs(rest) ? next : near;
    return (fabs(a) > {{ least }}){{ " & (fabs(b) > 0x1p-100f)" if not has_fma }} & (fabs(nearest) > 0x1p-100f) & (fabs(nearest) < INFINITY) ? nearest : rough;
}
HELPER {{ T }} exact_sqrt{{ n }}({{ T }} x) {
    const {{ T }} rough = sqrt(x), near = rough + less_product{{ n }}(x, rough, rough) * (0.5f / rough);
    const {{ T }} below = as_{{ T }}(as_{{ I }}(near) - 1), above = as_{{ T }}(as_{{ I }}(near) + 1);
    // Tuckerman's test: the root is `near` if near * below < x <= near * above.
    const {{ T }} nearest = less_product{{ n }}(x, near, below) <= 0 ? below : less_product{{ n }}(x, near, above) > 0 ? above : near;
    return (x > {{ least }}) & (nearest < INFINITY) ? nearest : rough;
}
{% endmacro %}
