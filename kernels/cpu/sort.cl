{# A work-item takes whole rows. It collects the keys that can still be among the least, and whenever they fill its
   room, it sorts them and keeps as many as are wanted. The last of those then bounds the rest of the row, most of which
   is passed over a vector at a time. Few keys are sorted by insertion, and more by their digits, the lowest first. #}
{% set lanes = line.lanes if line.lanes > 1 else 16 %}
const idx length = {{ c(line.length) }}, count = {{ c(op.count) }}, capacity = {{ c(capacity) }};
AS_WRITTEN for (idx row = worker; row < {{ c(rows) }}; row += workers) {
    global {{ key }} *keys = (global {{ key }} *)({{ memory }} + worker * ({{ c(words) }})), *spare_keys = keys + capacity;
    global int *places = (global int *)(spare_keys + capacity), *spare_places = places + capacity;
    {{ key }} bound = ~({{ key }}){{ op.drops | int }};
    idx filled = 0, v = 0;
    while (v * {{ lanes }} < length) {
        const idx sorted = filled;
        AS_WRITTEN for (; v * {{ lanes }} < length && filled < {{ c(room) }}; v++) {
            {% if line.lanes > 1 %}
            if (v < {{ c(line.vectors) }}) {
                {{ line.load("some", lanes) }}
                {% for half in (8, 4, 2) if half < lanes %}
                const {{ key }}{{ half }} least{{ half }} = min({{ "some" if loop.first else "least%d" % (2 * half) }}.lo, {{ "some" if loop.first else "least%d" % (2 * half) }}.hi);
                {% endfor %}
                if (min(least2.x, least2.y) > bound) continue;
                {% for lane in range(lanes) %}
                keys[filled] = some.s{{ "%x" % lane }}, places[filled] = v * {{ lanes }} + {{ lane }}, filled += some.s{{ "%x" % lane }} <= bound;
                {% endfor %}
                continue;
            }
            {% endif %}
            AS_WRITTEN for (idx at = v * {{ lanes }}; at < MIN((v + 1) * {{ lanes }}, length); at++) {
                {{ line.load("one", 1) }}
                if (one <= bound) keys[filled] = one, places[filled++] = at;
            }
        }
        if (MIN(filled, count) <= 40) {
            AS_WRITTEN for (idx next = sorted; next < filled; next++) {
                const {{ key }} one = keys[next];
                const int place = places[next];
                idx to = MIN(next, count);
                for (; to > 0 && keys[to - 1] > one; to--) keys[to] = keys[to - 1], places[to] = places[to - 1];
                keys[to] = one, places[to] = place;
            }
        } else {
            {{ key }} low = keys[0], high = low;
            for (idx i = 1; i < filled; i++) low = min(low, keys[i]), high = max(high, keys[i]);
            const int bits = 8 * sizeof(low) - clz(high - low), longest = filled < 256 ? 6 : filled < 4096 ? 8 : 11;
            const int passes = (bits + longest - 1) / longest, width = (bits + passes - 1) / MAX(passes, 1), mask = (1 << width) - 1;
            for (int shift = 0; shift < bits; shift += width) {
                int starts[2048];
                for (int digit = 0; digit <= mask; digit++) starts[digit] = 0;
                AS_WRITTEN for (idx i = 0; i < filled; i++) starts[(keys[i] - low) >> shift & mask]++;
                AS_WRITTEN for (int digit = 0, total = 0; digit <= mask; digit++) {
                    const int own = starts[digit];
                    starts[digit] = total, total += own;
                }
                AS_WRITTEN for (idx i = 0; i < filled; i++) {
                    const {{ key }} one = keys[i];
                    const int to = starts[(one - low) >> shift & mask]++;
                    spare_keys[to] = one, spare_places[to] = places[i];
                }
                global {{ key }} *const old_keys = keys;
                global int *const old_places = places;
                keys = spare_keys, places = spare_places, spare_keys = old_keys, spare_places = old_places;
            }
        }
        if (filled >= count) {
            filled = count;
            if (keys[count - 1] == 0) break;
            bound = keys[count - 1] - 1;
        }
    }
    for (idx i = 0; i < filled; i++) {{ result }}[row * count + i] = places[i];
    for (idx i = filled; i < count; i++) {{ result }}[row * count + i] = -1;
}
