{# A work-group takes a list, and each work-item one of its next boxes. It compares that with the survivors so far, and
   notes which of the group's earlier boxes it overlaps. From those notes one work-item tells which boxes survive. #}
{% import "common/boxes.cl" as boxes %}
{% set words = (size + 31) // 32 %}
{% set sides = ["other.s0", "other.s1", "other.s2", "other.s3"] %}
{{ local("float4", "candidates", size) }}
{{ local("uint", "overlaps", size * words) }}
{{ local("int", "is_alive", size) }}
{{ local("int", "places", size) }}
{{ local("int", "progress", 2) }}
const int id = get_local_id(0);
const idx row = worker, image = QUO(row, {{ c(each) }}), list = REM(row, {{ c(each) }});
const idx count = {{ c(count) }}, length = {{ c(length) }};
global float *const survivors = (global float *){{ memory }} + row * count * 4;
{{ load_threshold }}
idx kept = 0, start = 0;
bool goes_on;
do {
    const idx at = MIN(start + id, length - 1);
    {{ load_number }}
    const bool exists = number >= 0 && start + id < length;
    number = MAX(number, 0);
    {{ load_sides | join("\n") }}
    const float4 box = (float4)(side0, side1, side2, side3);
    bool alive = exists;
    for (idx i = 0; i < kept && alive; i++) {
        const float4 other = vload4(i, survivors);
        {{ boxes.overlap(sides) }}
        if (meets) alive = !{{ boxes.is_too_much() }};
    }
    candidates[id] = box, is_alive[id] = alive;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int word = 0; word < {{ words }}; word++) {
        uint hits = 0;
        for (int i = 32 * word; i < MIN(32 * word + 32, id) && alive; i++) {
            const float4 other = candidates[i];
            {{ boxes.overlap(sides) }}
            if (meets && is_alive[i]) hits |= (uint){{ boxes.is_too_much() }} << i % 32;
        }
        overlaps[word * {{ size }} + id] = hits;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    if (id == {{ size - 1 }}) {
        uint{% for word in range(words) %} chosen{{ word }} = 0{{ "," if not loop.last }}{% endfor %};
        int total = kept;
        {% for word in range(words) %}
        for (int i = {{ 32 * word }}; i < {{ [32 * word + 32, size] | min }}; i++) {
            const uint hits = 0{% for earlier in range(word + 1) %} | (overlaps[{{ earlier * size }} + i] & chosen{{ earlier }}){% endfor %};
            const bool survives = is_alive[i] && !hits && total < count;
            places[i] = survives ? total : -1;
            total += survives, chosen{{ word }} |= (uint)survives << i % 32;
        }
        {% endfor %}
        progress[0] = total, progress[1] = exists && total < count;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    if (places[id] >= 0) {
        vstore4(box, places[id], survivors);
        {{ result }}[row * count + places[id]] = number;
    }
    kept = progress[0], start += {{ size }}, goes_on = progress[1];
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
} while (goes_on);
for (idx i = kept + id; i < count; i += {{ size }}) {{ result }}[row * count + i] = -1;
