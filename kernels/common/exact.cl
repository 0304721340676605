{# Correctly rounded quotients and roots, from a driver's own, which OpenCL allows to be 2.5 and 3 units in the last
   place off. `fma` rounds once on every device, so it gives exact remainders. One step of Newton's method leaves at
   most a neighbour of the right result, and the remainders tell which. Numbers so small that their remainders would
   underflow, and those that are not finite, keep the driver's result. #}
{% macro functions(n) %}
{% set T, I = "float" ~ n, "int" ~ n %}
HELPER {{ T }} exact_div{{ n }}({{ T }} a, {{ T }} b) {
    const {{ T }} rough = a / b, near = fma(fma(-rough, b, a), 1 / b, rough), rest = fma(-near, b, a);
    const {{ T }} next = as_{{ T }}(as_{{ I }}(near) + ((as_{{ I }}(rest) ^ as_{{ I }}(a)) >> 31 | 1));
    const {{ T }} nearest = fabs(fma(-next, b, a)) < fabs(rest) ? next : near;
    return (fabs(a) > 0x1p-100f) & (fabs(nearest) > 0x1p-100f) & (fabs(nearest) < INFINITY) ? nearest : rough;
}
HELPER {{ T }} exact_sqrt{{ n }}({{ T }} x) {
    const {{ T }} rough = sqrt(x), near = fma(fma(-rough, rough, x), 0.5f / rough, rough);
    const {{ T }} below = as_{{ T }}(as_{{ I }}(near) - 1), above = as_{{ T }}(as_{{ I }}(near) + 1);
    // Tuckerman's test: the root is `near` if near * below < x <= near * above.
    const {{ T }} nearest = fma(near, below, -x) >= 0 ? below : fma(near, above, -x) < 0 ? above : near;
    return (x > 0x1p-100f) & (x < INFINITY) ? nearest : rough;
}
{% endmacro %}
