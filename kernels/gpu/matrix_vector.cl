{# A row by packed weights, which are read once, 16 bytes at a time. A team of work-items shares the sum for some columns.
   Each member takes every team-th step of it: it holds those terms of the row in registers, and goes through the columns
   a few at a time, fetching the next few meanwhile. The teams of a work-group are interleaved, and keep their sums in
   local memory. Two products of the same row may share the kernel. An RMS norm before them is finished afterwards, from
   one more sum. #}
{% import "common/codes.cl" as codes with context %}
{% import "common/unrolled.cl" as unrolled with context %}
{% set teams, products = items // team, range(hooks.products | length) %}
{% set count = products | length * across + (1 if hooks.op.normed else 0) %}
{% set width = [team, 8] | min %}
{% set pitch = items + teams * width %}
{% set has_codes, per_piece = weights.bits <= 8, quads // pieces %}
{% macro each() %}
{% for p in products %}{% for i in range(few) %}{{ caller(p, i, "%d_%d" % (p, i)) }}{% endfor %}{% endfor %}
{% endmacro %}
{% macro fetch(at, first) %}
{
    const idx fetched = {{ at }};
    {% call(p, i, name) each() %}
    const idx n{{ name }} = MIN(left + {{ first }} + {{ i }}, {{ columns - 1 }});
    next_words{{ name }} = {{ hooks.words(p, "n" ~ name) }};
    {% for piece in range(pieces) if has_codes %}
    {{ hooks.fetch_parameters("%s_%d" % (name, piece), p, "n" ~ name, piece) }}
    {% endfor %}
    {% endcall %}
}
{% endmacro %}
{{ local("float", "shared", count * pitch) }}
const int id = get_local_id(0);
const idx m = REM(worker, {{ rows }}), group = QUO(worker, {{ rows }}), left = (group * {{ teams }} + id % {{ teams }}) * {{ across }};
const uint opaque = get_group_id(2);
{% call(p, i, name) each() %}
uint4 next_words{{ name }};
{% for piece in range(pieces) if has_codes %}
{{ hooks.declare_parameters("%s_%d" % (name, piece), p) }}
{% endfor %}
{% endcall %}
{{ fetch("MIN(id / %d, %d)" % (teams, steps - 1), 0) }}
#pragma unroll
for (int line = 0; line < {{ count }}; line++) shared[line * {{ pitch }} + id] = 0;
$wait
#pragma unroll 1
for (idx step = id / {{ teams }}; step < {{ steps }}; step += {{ team }}) {
    {% for four in range(quads) %}
    float4 a{{ four }};
    {{ hooks.load("a%d" % four, 0, four) }}
    {% endfor %}
    {% if hooks.op.normed %}
    float4 squares = 0, gain;
    {% for four in range(quads) %}
    squares = multiply_add4(a{{ four }}, a{{ four }}, squares);
    {{ hooks.load("gain", 4, four) }}
    a{{ four }} *= gain;
    {% endfor %}
    shared[{{ (count - 1) * pitch }} + id] += (squares.x + squares.y) + (squares.z + squares.w);
    {% endif %}
    {% for piece in range(pieces) if as_denormals %}
    {{ codes.magnify(piece, range(piece * per_piece, (piece + 1) * per_piece)) }}
    {% endfor %}
    #pragma unroll 1
    for (int first = 0; first < {{ unrolled.hidden(across) }}; first += {{ few }}) {
        {% call(p, i, name) each() %}
        const uint4 words{{ name }} = next_words{{ name }};
        {% for piece in range(pieces) if has_codes %}
        {{ hooks.take_parameters("%s_%d" % (name, piece), p) }}
        {% endfor %}
        {% endcall %}
        const bool is_last = first + {{ few }} == {{ across }};
        if (!is_last || step + {{ team }} < {{ steps }})
        {{ fetch("is_last ? step + %d : step" % team, "(is_last ? 0 : first + %d)" % few) }}
        {% call(p, i, name) each() %}
        {
            local float *sum = shared + ({{ p * across + i }} + first) * {{ pitch }} + id;
            float total = *sum;
            {% for piece in range(pieces) %}
            {% set own = "%s_%d" % (name, piece) %}
            float dot{{ piece }} = 0;
            {% for term in range(4 * piece * per_piece, 4 * (piece + 1) * per_piece) %}
            {% set word = "words%s.s%d" % (name, term // per_word) if has_codes %}
            {% if not has_codes %}
            {% set weight = "%s.s%d" % (hooks.floats(p, "words" ~ name, term // 4), term % 4) %}
            {% elif as_denormals %}
            {% set weight = codes.denormal(word, term % per_word) %}
            {% else %}
            {% set weight = codes.centred(word, term % per_word, "zero" ~ own, opaque="opaque") %}
            {% endif %}
            dot{{ piece }} = multiply_add(a{{ term // 4 }}.s{{ term % 4 }}, {{ weight | trim }}, dot{{ piece }});
            {% endfor %}
            {{ codes.restore("dot%d" % piece, piece, "zero" ~ own) if as_denormals }}
            total = multiply_add(dot{{ piece }}, {{ "scale" ~ own if has_codes else 1 }}, total);
            {% endfor %}
            *sum = total;
        }
        {% endcall %}
    }
}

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
#pragma unroll 1
for (int at = id; at < {{ teams * across }}; at += {{ items }}) {
    const idx n = group * {{ teams * across }} + at;
    local const float *ends = shared + {{ items }} + at / {{ across }};
    float squares = 0{% for p in products %}, total{{ p }} = 0{% endfor %};
    #pragma unroll
    for (int member = 0; member < {{ teams * width }}; member += {{ teams }}) {
        {% for p in products %}
        total{{ p }} += ends[({{ p * across }} + at % {{ across }}) * {{ pitch }} + member];
        {% endfor %}
        {{ "squares += ends[%d + member];" % ((count - 1) * pitch) if hooks.op.normed }}
    }
    {% for p in products if hooks.op.normed %}
    total{{ p }} /= sqrt(squares / {{ hooks.op.normed }} + {{ epsilon }});
    {% endfor %}
    if (n < {{ columns }}) {{ hooks.store() }}
}
