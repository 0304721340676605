{# exp, erf and tanh for a CPU, whose driver would call a library and spill every register to do so. The polynomials are
   minimax fits, and each function is within 2 units in the last place. #}
{% macro polynomial(n, x, factors) -%}
{{ ("multiply_add%s(" % n) * (factors | length - 1) }}(float{{ n }}){{ factors[0] }}f
{%- for factor in factors[1:] %}, {{ x }}, (float{{ n }}){{ factor }}f){% endfor %}
{%- endmacro %}

{# For an x from -0.5 to 0.5. #}
{% macro two_to(n, x) -%}
{{ polynomial(n, x, [0.00132647461, 0.0096715204, 0.0555073377, 0.24022242, 0.693146978, 1.0]) }}
{%- endmacro %}

{% macro functions(n) %}
{% set T = "float" ~ n %}
// Adding this leaves a float's nearest whole number in its lowest bits.
#define ROUNDER 12582912.0f
HELPER {{ T }} with_sign{{ n }}({{ T }} positive, {{ T }} x) {
    return as_{{ T }}(as_uint{{ n }}(positive) | (as_uint{{ n }}(x) & 0x80000000u));
}
HELPER {{ T }} own_exp{{ n }}({{ T }} given) {
    // Nothing is computed that underflows to zero, which is slow.
    const {{ T }} x = given < -103.97f ? ({{ T }})0 : given > 89.0f ? ({{ T }})89 : given;
    const {{ T }} shifted = multiply_add{{ n }}(x, ({{ T }})1.44269504f, ({{ T }})ROUNDER), whole = shifted - ROUNDER;
    const {{ T }} r = multiply_add{{ n }}(whole, ({{ T }})2.12194440e-4f, multiply_add{{ n }}(whole, ({{ T }})-0.693359375f, x));
    const {{ T }} rest = {{ polynomial(n, "r", [0.00138146162, 0.00836871935, 0.041668388, 0.166665206, 0.499999934]) }};
    // The power of two comes in two factors, since it may be out of range where the result is not.
    const uint{{ n }} both = as_uint{{ n }}(shifted) - as_uint(ROUNDER) + 254u, one = both >> 1;
    const {{ T }} y = (multiply_add{{ n }}(rest, r * r, r) + 1) * as_{{ T }}(one << 23) * as_{{ T }}((both - one) << 23);
    return given < -103.97f ? ({{ T }})0 : y;
}
// For a softmax, where `given` is at most 0. The error grows with its size, but more slowly than its own rounding does.
HELPER {{ T }} decay{{ n }}({{ T }} given) {
    const {{ T }} x = given < -88.0f ? ({{ T }})-88 : given;  // where the power of two has become 0
    const {{ T }} shifted = multiply_add{{ n }}(x, ({{ T }})1.44269504f, ({{ T }})(ROUNDER + 127));
    const {{ T }} r = multiply_add{{ n }}(x, ({{ T }})1.44269504f, (ROUNDER + 127) - shifted);
    return {{ two_to(n, "r") }} * as_{{ T }}(as_uint{{ n }}(shifted) << 23);
}
HELPER {{ T }} own_erf{{ n }}({{ T }} x) {
    const {{ T }} square = x * x, size = fabs(x) < 4.0f ? fabs(x) : ({{ T }})4;
    const {{ T }} near = {{ polynomial(n, "square", [-0.000609028702, 0.00501194908, -0.0267788998, 0.112821406, -0.376125233, 0.128379154]) }};
    const {{ T }} power = {{ polynomial(n, "size", [0.000284476467, -0.00440834286, 0.0321391742, -0.150094454, -0.919082639, -1.62699888, -0.000256026831]) }};
    const {{ T }} shifted = power + ROUNDER, r = power - (shifted - ROUNDER);
    const {{ T }} tail = {{ two_to(n, "r") }};
    const {{ T }} far = 1 - as_{{ T }}(as_uint{{ n }}(tail) + (as_uint{{ n }}(shifted) << 23));
    return fabs(x) >= 0.9f ? with_sign{{ n }}(far, x) : multiply_add{{ n }}(near, x, x);
}
HELPER {{ T }} own_tanh{{ n }}({{ T }} x) {
    const {{ T }} square = x * x, twice = fabs(x) < 10.0f ? 2 * fabs(x) : ({{ T }})20;
    const {{ T }} shifted = multiply_add{{ n }}(twice, ({{ T }})1.44269504f, ({{ T }})(ROUNDER + 127));
    const {{ T }} r = multiply_add{{ n }}(twice, ({{ T }})1.44269504f, (ROUNDER + 127) - shifted);
    const {{ T }} far = 1 - 2 / multiply_add{{ n }}({{ two_to(n, "r") }}, as_{{ T }}(as_uint{{ n }}(shifted) << 23), ({{ T }})1);
    const {{ T }} near = {{ polynomial(n, "square", [-0.00570490893, 0.0206390206, -0.0537396957, 0.13331442, -0.333332819]) }};
    return with_sign{{ n }}(fabs(x) >= 0.625f ? far : multiply_add{{ n }}(near * square, fabs(x), fabs(x)), x);
}
{% endmacro %}
