{# Each work-item takes an equal, contiguous share of the tiles. A tile is a band of rows by a panel of columns, and its
   sums stay in vector registers. Tiles are ordered so that a block of panels stays in the cache while the bands pass.
   With few bands a block is one panel, and each band fetches its share of the next while it works.
   One band alone reads several parts of a large panel at once, which memory serves sooner than one.
   The panels of a convolution's groups lie side by side, as those of one product would. #}
{% import "common/epilogue.cl" as epilogue with context %}
{% set vectors = tile.columns // lanes %}
{% set vector = scalar ~ lanes %}
{% macro row_pointers(address) %}
{% for i in range(tile.rows) %}
global const {{ scalar }} *a{{ i }};
{
    const idx m = MIN(band * {{ tile.rows }} + {{ i }}, {{ c(rows - 1) }});
    a{{ i }} = {{ address }};
}
{% endfor %}
{% endmacro %}
const idx bands = {{ c(bands) }}, panels = {{ c(panels) }}, run = {{ c(run) }};
const idx most = bands <= {{ few }} ? 1 : {{ block }};
const idx across = {{ c(batch * panels if hooks.is_interleaved else panels) }};
const widest tiles = ({{ c(batch) }}) * bands * panels;
const idx first = tiles * worker / workers, last = tiles * (worker + 1) / workers;
for (idx item = first; item < last; item++) {
    const idx whole = QUO(item, bands * across), rest = item - whole * bands * across;
    const idx block = QUO(rest, bands * most) * most, width = MIN(most, across - block);
    const idx band = QUO(rest - block * bands, width), place = block + REM(rest - block * bands, width);
    const idx {{ "g = QUO(place, panels), panel = REM(place, panels)" if hooks.is_interleaved else "g = whole, panel = place" }};
    global const {{ hooks.weight_type(lanes) }} *b = {{ hooks.weights(lanes) }} + (g * panels + panel) * ({{ c(taps * vectors) }}) * run;
    {% if prefetches %}
    const size_t pace = QUO(sizeof(*b) * {{ vectors }} + bands - 1, bands);
    size_t ahead = (size_t)b + (sizeof(*b) * {{ vectors }} + band * pace) * ({{ c(taps) }}) * run;
    {% endif %}
    {% for i in range(tile.rows) %}
    {{ vector }} {% for j in range(vectors) %}sum{{ i }}_{{ j }} = 0{{ ";" if loop.last else ", " }}{% endfor +%}
    {% endfor %}
    {{ row_pointers(hooks.first_run()) if hooks.has_even_taps }}
    #pragma unroll 1
    for (idx tap = 0; tap < {{ c(taps) }}; tap++) {
        {{ "const size_t along = %s;" % hooks.tap_offset() if hooks.has_even_taps else row_pointers(hooks.run()) }}
        {% if hooks.skips_padding %}
        if ({% for i in range(tile.rows) %}a{{ i }} == {{ hooks.zeros() }}{{ " && " if not loop.last }}{% endfor %}) {
            b += run * {{ vectors }};
            continue;
        }
        {% endif %}
        #pragma unroll 1
        for (size_t k = 0; k < run / {{ streams }}; k++, b += {{ vectors }}) {
            {% for line in range(prefetches) %}
            PREFETCH(ahead + {{ 64 * line }});
            {{ "ahead += pace;" if loop.last }}
            {% endfor %}
            {% for stream in range(streams) %}
            {% set apart = c(run // streams * stream) ~ " + " if stream %}
            const {{ vector }} {% for j in range(vectors) %}b{{ stream }}_{{ j }} = {{ hooks.weight("b[%s]" % c(run // streams * stream * vectors + j), lanes) }}{{ ";" if loop.last else ", " }}{% endfor +%}
            {% for i in range(tile.rows) %}
            {% for j in range(vectors) %}
            sum{{ i }}_{{ j }} = {{ multiply_add }}{{ lanes }}(a{{ i }}[{{ "along + " if hooks.has_even_taps }}({{ apart }}k){{ " * %d" % hooks.stride if hooks.stride > 1 }}], b{{ stream }}_{{ j }}, sum{{ i }}_{{ j }});
            {% endfor %}
            {% endfor %}
            {% endfor %}
        }
        {{ "b += %s;" % c((run - run // streams) * vectors) if streams > 1 }}
    }
    // A loop over stored sums builds many times faster than a copy of the fused operators for every register.
    union { {{ vector }} given[{{ vectors }}]; {{ scalar }}{{ stored }} taken[{{ tile.columns // stored }}]; } sums[{{ tile.rows }}];
    {% for i in range(tile.rows) %}
    {% for j in range(vectors) %}sums[{{ i }}].given[{{ j }}] = sum{{ i }}_{{ j }}; {% endfor +%}
    {% endfor %}
    const idx height = MIN({{ tile.rows }}, {{ c(rows) }} - band * {{ tile.rows }});
    #pragma unroll 1
    for (idx i = 0; i < height; i++)
        for (idx j = 0; j < {{ tile.columns // stored }}; j++) {
            const idx m = band * {{ tile.rows }} + i, column = panel * {{ tile.columns }} + j * {{ stored }};
            {{ epilogue.store("sums[i].taken[j]", stored) }}
        }
}
