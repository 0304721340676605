{# A work-item takes whole lists. It compares each box with the survivors so far, a vector of them at a time. #}
{% import "common/boxes.cl" as boxes %}
const idx count = {{ c(count) }}, capacity = {{ c(capacity) }};
{{ load_threshold }}
AS_WRITTEN for (idx row = worker; row < {{ c(rows) }}; row += workers) {
    global float *const survivors = (global float *){{ memory }} + worker * 4 * capacity;
    const idx image = QUO(row, {{ c(each) }}), list = REM(row, {{ c(each) }});
    idx kept = 0;
    AS_WRITTEN for (idx at = 0; at < {{ c(length) }} && kept < count; at++) {
        {{ load_number }}
        if (number < 0) break;
        {{ load_sides | join("\n") }}
        const float4 box = (float4)(side0, side1, side2, side3);
        idx first = 0;
        AS_WRITTEN for (; first < kept; first += 16) {
            global const float *const some = survivors + 4 * first;
            {{ boxes.overlap(["vload16(0, some)", "vload16(1, some)", "vload16(2, some)", "vload16(3, some)"], 16) }}
            const int16 hits = {{ boxes.is_too_much(16) }};
            const int8 eight = hits.lo | hits.hi;
            const int4 four = eight.lo | eight.hi;
            if (four.x | four.y | four.z | four.w) break;
        }
        if (first < kept) continue;
        global float *const own = survivors + kept / 16 * 64 + kept % 16;
        {% for n in range(4) %}
        if (kept % 16 == 0) vstore16((float16)0, {{ n }}, own);  // boxes without an area, which meet none
        own[{{ 16 * n }}] = side{{ n }};
        {% endfor %}
        {{ result }}[row * count + kept++] = number;
    }
    for (; kept < count; kept++) {{ result }}[row * count + kept] = -1;
}
