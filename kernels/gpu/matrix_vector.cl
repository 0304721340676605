{# A few rows by packed weights, which are read once, 16 bytes at a time. A team of work-items shares the sum for some
   columns: each member takes every team-th step of it, so that it loads those terms of the rows once for all of the
   columns. The teams of a work-group are interleaved, and add up their members' sums in local memory. Two products of
   the same rows may share the kernel. An RMS norm before them is finished afterwards, from one more sum. #}
{% import "common/codes.cl" as codes with context %}
{% set teams, products = items // team, range(hooks.products | length) %}
{% set count = (products | length * across + (1 if hooks.op.normed else 0)) * rows %}
{% set width = [team, 8] | min %}
{% set pitch = items + teams * width %}
{% macro each() %}
{% for p in products %}{% for i in range(across) %}{{ caller(p, i, "%d_%d" % (p, i)) }}{% endfor %}{% endfor %}
{% endmacro %}
{{ local("float", "shared", count * pitch) }}
const int id = get_local_id(0);
const idx left = ((idx)worker * {{ teams }} + id % {{ teams }}) * {{ across }};
const uint opaque = get_group_id(2);
{% for row in range(rows) %}
float squares{{ row }} = 0{% call(p, i, name) each() %}, sum{{ name }}_{{ row }} = 0{% endcall %};
{% endfor %}
#pragma unroll {{ unroll }}
for (idx step = id / {{ teams }}; step < {{ steps }}; step += {{ team }}) {
    {% call(p, i, name) each() %}
    const idx n{{ name }} = MIN(left + {{ i }}, {{ columns - 1 }});
    const uint4 words{{ name }} = {{ hooks.words(p, "n" ~ name) }};
    {% endcall %}
    {% for piece in range(pieces) %}
    {
        {% call(p, i, name) each() %}
        {% if weights.bits <= 8 %}
        float scale{{ name }}, zero{{ name }};
        {{ hooks.parameters("scale" ~ name, "zero" ~ name, p, "n" ~ name, piece) }}
        {% endif %}
        float {% for row in range(rows) %}dot{{ name }}_{{ row }} = 0{{ ";" if loop.last else ", " }}{% endfor +%}
        {% endcall %}
        {% for quad in range(piece * quads // pieces, (piece + 1) * quads // pieces) %}
        {
            {% for row in range(rows) %}
            float4 a{{ row }};
            {{ hooks.load("a%d" % row, 0, row, quad) }}
            {% if hooks.op.normed %}
            float4 gain{{ row }};
            {{ hooks.load("gain%d" % row, 4, 0, quad) }}
            {% for lane in range(4) %}squares{{ row }} = multiply_add(a{{ row }}.s{{ lane }}, a{{ row }}.s{{ lane }}, squares{{ row }}); {% endfor +%}
            a{{ row }} *= gain{{ row }};
            {% endif %}
            {% endfor %}
            {% call(p, i, name) each() %}
            {% if weights.bits > 8 %}
            const float4 b{{ name }} = {{ hooks.floats(p, "words" ~ name, quad) }};
            {% else %}
            const float4 b{{ name }} = (float4)({% for term in range(4 * quad, 4 * quad + 4) %}{{ codes.centred("words%s.s%d" % (name, term // per_word), term % per_word, "zero" ~ name, opaque="opaque") }}{{ ", " if not loop.last }}{% endfor %});
            {% endif %}
            {% for row in range(rows) %}
            {% for lane in range(4) %}dot{{ name }}_{{ row }} = multiply_add(a{{ row }}.s{{ lane }}, b{{ name }}.s{{ lane }}, dot{{ name }}_{{ row }}); {% endfor +%}
            {% endfor %}
            {% endcall %}
        }
        {% endfor %}
        {% call(p, i, name) each() %}
        {% for row in range(rows) %}
        sum{{ name }}_{{ row }} = multiply_add(dot{{ name }}_{{ row }}, {{ "scale" ~ name if weights.bits <= 8 else 1 }}, sum{{ name }}_{{ row }});
        {% endfor %}
        {% endcall %}
    }
    {% endfor %}
}

{% for row in range(rows) %}
{% call(p, i, name) each() %}
shared[{{ ((p * across + i) * rows + row) * pitch }} + id] = sum{{ name }}_{{ row }};
{% endcall %}
{% if hooks.op.normed %}
shared[{{ (count - rows + row) * pitch }} + id] = squares{{ row }};
{% endif %}
{% endfor %}
barrier(CLK_LOCAL_MEM_FENCE);
// The end of each line takes a few partial sums for each team.
for (int at = id; at < {{ count * teams * width }}; at += {{ items }}) {
    local float *line = shared + at / {{ teams * width }} * {{ pitch }} + at % {{ teams * width }};
    float sum = 0;
    #pragma unroll
    for (int member = 0; member < {{ items }}; member += {{ teams * width }}) sum += line[member];
    line[{{ items }}] = sum;
}
barrier(CLK_LOCAL_MEM_FENCE);
for (int at = id; at < {{ teams * across * rows }}; at += {{ items }}) {
    const int i = at % {{ across }}, own = at / {{ across }} % {{ teams }};
    const idx m = at / {{ across * teams }}, n = ((idx)worker * {{ teams }} + own) * {{ across }} + i;
    local const float *ends = shared + m * {{ pitch }} + {{ items }} + own;
    float squares = 0{% for p in products %}, total{{ p }} = 0{% endfor %};
    #pragma unroll
    for (int member = 0; member < {{ teams * width }}; member += {{ teams }}) {
        {% for p in products %}
        total{{ p }} += ends[({{ p * across }} + i) * {{ rows * pitch }} + member];
        {% endfor %}
        {{ "squares += ends[%d + member];" % ((count - rows) * pitch) if hooks.op.normed }}
    }
    {% for p in products if hooks.op.normed %}
    total{{ p }} /= sqrt(squares / {{ hooks.op.normed }} + {{ epsilon }});
    {% endfor %}
    if (n < {{ columns }}) {{ hooks.store() }}
}
