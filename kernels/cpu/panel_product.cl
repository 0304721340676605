{# A product with packed weights. Each work-item takes an equal, contiguous share of the tasks. A task is a panel of two
   vectors of columns, for a chunk of rows. Its sum goes in pieces, each of which has one scale and one zero point.
   Bytes are multiplied with the codes themselves. For a few rows of floats, codes become floats in registers; for many,
   a slab of them does so once, in the core's cache. #}
{% import "common/epilogue.cl" as epilogue with context %}
{% import "common/codes.cl" as codes with context %}
{% set V, U = "float" ~ lanes, "uint" ~ lanes %}
{% macro each() %}
{% for i in range(band) %}{% for j in range(2) %}{{ caller(i, j) }}{% endfor %}{% endfor %}
{% endmacro %}
{% macro parameters() %}
{% for j in range(2) %}
{{ V }} scale{{ j }}, zero{{ j }};
{{ hooks.parameters("scale%d" % j, "zero%d" % j, j) }}
{% endfor %}
global const {{ U }} *b = words + piece * {{ 2 * piece_words }};
{% for line in range(-(-piece_words * lanes // 8)) %}
PREFETCH((size_t)b + {{ 2048 + 64 * line }});
{% endfor %}
{% endmacro %}
{% macro row_pointers(type) %}
{% for i in range(band) %}
const idx m{{ i }} = MIN(top + row + {{ i }}, {{ c(rows - 1) }});
global const {{ type }} *a{{ i }} = (global const {{ type }} *)({{ hooks.row("m%d" % i) }});
{% endfor %}
{% endmacro %}

const idx chunks = {{ c(chunks) }};
const widest tasks = chunks * (widest){{ panels }};
const idx first = tasks * worker / workers, last = tasks * (worker + 1) / workers;
for (idx item = first; item < last; item++) {
    const idx panel = QUO(item, chunks), top = REM(item, chunks) * {{ chunk }};
    const int height = MIN({{ chunk }}, {{ c(rows) }} - top);
    global const {{ U }} *words = (global const {{ U }} *){{ hooks.words() }} + (size_t)panel * {{ 2 * pieces * piece_words }};
    {{ V }} sums[{{ chunk }}][2];
    for (int row = 0; row < {{ chunk }}; row++) sums[row][0] = sums[row][1] = 0;
{% if form == "bytes" %}
    const int row = 0;
    {{ row_pointers("uint") }}
    #pragma unroll 1
    for (idx piece = 0; piece < {{ pieces }}; piece++) {
        {{ parameters() }}
        {% call(i, j) each() %}{{ U }} dot{{ i }}_{{ j }} = 0; {% endcall +%}
        #pragma unroll {{ piece_words if band == 1 else 1 }}
        for (size_t word = 0; word < {{ piece_words }}; word++) {
            {% for turn in range(per_word // 4) %}
            {% for j in range(2) %}
            const {{ U }} b{{ turn }}_{{ j }} = b[2 * word + {{ j }}] >> {{ turn * bits }} & {{ "%#x" % (0x01010101 * (2 ** bits - 1)) }}u;
            {% endfor %}
            {% call(i, j) each() %}
            dot{{ i }}_{{ j }} = {{ add_codes }}(b{{ turn }}_{{ j }}, a{{ i }}[((size_t)piece * {{ piece_words }} + word) * {{ per_word // 4 }} + {{ turn }}], dot{{ i }}_{{ j }});
            {% endcall %}
            {% endfor %}
        }
        {% call(i, j) each() %}
        {
            const {{ V }} dot = convert_{{ V }}(as_int{{ lanes }}({{ finish_codes }}(dot{{ i }}_{{ j }})));
            const {{ V }} centred = multiply_add{{ lanes }}(dot, {{ hooks.of_piece(0, "m%d" % i) }}, -zero{{ j }} * {{ hooks.of_piece(1, "m%d" % i) }});
            sums[{{ i }}][{{ j }}] = multiply_add{{ lanes }}(centred, scale{{ j }}, sums[{{ i }}][{{ j }}]);
        }
        {% endcall %}
    }
{% elif form == "few" %}
    const int row = 0;
    {{ row_pointers("float") }}
    #pragma unroll 1
    for (idx piece = 0; piece < {{ pieces }}; piece++) {
        {{ parameters() }}
        {# One row alone has too few sums to cover the latency of a multiply. #}
        {% set chains = 2 if band == 1 else 1 %}
        {% call(i, j) each() %}{% for chain in range(chains) %}{{ V }} dot{{ i }}_{{ j }}_{{ chain }} = 0; {% endfor %}{% endcall +%}
        #pragma unroll 1
        for (size_t word = 0; word < {{ piece_words }}; word++) {
            {% for place in range(per_word) %}
            {% for j in range(2) %}
            const {{ V }} b{{ place }}_{{ j }} = {{ codes.centred("b[2 * word + %d]" % j, place, "zero%d" % j, lanes) }};
            {% endfor %}
            {% call(i, j) each() %}
            dot{{ i }}_{{ j }}_{{ place % chains }} = multiply_add{{ lanes }}(a{{ i }}[((size_t)piece * {{ piece_words }} + word) * {{ per_word }} + {{ place }}], b{{ place }}_{{ j }}, dot{{ i }}_{{ j }}_{{ place % chains }});
            {% endcall %}
            {% endfor %}
        }
        {% call(i, j) each() %}
        sums[{{ i }}][{{ j }}] = multiply_add{{ lanes }}(dot{{ i }}_{{ j }}_0{{ " + dot%d_%d_1" % (i, j) if chains > 1 }}, scale{{ j }}, sums[{{ i }}][{{ j }}]);
        {% endcall %}
    }
{% else %}
    #pragma unroll 1
    for (idx start = 0; start < {{ pieces }}; start += {{ slab }}) {
        const idx count = MIN({{ slab }}, {{ pieces }} - start);
        {{ V }} floats[{{ slab * piece_words * per_word }}][2];
        #pragma unroll 1
        for (idx piece = start; piece < start + count; piece++) {
            {{ parameters() }}
            #pragma unroll 1
            for (int word = 0; word < {{ piece_words }}; word++) {
                {% for place in range(per_word) %}
                {% for j in range(2) %}
                floats[((piece - start) * {{ piece_words }} + word) * {{ per_word }} + {{ place }}][{{ j }}] = {{ codes.centred("b[2 * word + %d]" % j, place, "zero%d" % j, lanes) }} * scale{{ j }};
                {% endfor %}
                {% endfor %}
            }
        }
        #pragma unroll 1
        for (int row = 0; row < height; row += {{ band }}) {
            {{ row_pointers("float") }}
            {% for i in range(band) %}a{{ i }} += start * {{ piece_words * per_word }}; {% endfor +%}
            {% call(i, j) each() %}{{ V }} sum{{ i }}_{{ j }} = sums[row + {{ i }}][{{ j }}]; {% endcall +%}
            #pragma unroll 1
            for (size_t k = 0; k < count * {{ piece_words * per_word }}; k++) {
                {% call(i, j) each() %}
                sum{{ i }}_{{ j }} = multiply_add{{ lanes }}(a{{ i }}[k], floats[k][{{ j }}], sum{{ i }}_{{ j }});
                {% endcall %}
            }
            {% call(i, j) each() %}sums[row + {{ i }}][{{ j }}] = sum{{ i }}_{{ j }}; {% endcall +%}
        }
    }
{% endif %}
    // The sums above can stay in registers only if no variable indexes them.
    {{ V }} results[{{ chunk }}][2];
    {{ "#pragma unroll" if form != "many" }}
    for (int i = 0; i < {{ chunk }}; i++) results[i][0] = sums[i][0], results[i][1] = sums[i][1];
    #pragma unroll 1
    for (int i = 0; i < height; i++)
        for (int j = 0; j < 2; j++) {
            const idx m = top + i, column = (panel * 2 + j) * {{ lanes }};
            {{ epilogue.store("results[i][j]") }}
        }
}
