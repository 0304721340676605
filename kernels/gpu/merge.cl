{# Each work-item takes a key, and counts those that go before it in the runs that merge, which gives its new place.
   Its binary searches advance together, so that their loads overlap. #}
const idx length = {{ c(length) }}, run = {{ c(op.run) }}, item = (idx)worker * {{ size }} + get_local_id(0);
if (item >= {{ c(rows * length) }}) return;
const idx row = QUO(item, length), at = item - row * length, merged = QUO(at, {{ op.ways }} * run), start = merged * {{ op.ways }} * run;
{{ load_key }}
idx rank = 0;
{% if first_step == 1 %}
for (idx probe = start; probe < MIN(start + {{ op.ways }}, length); probe++) {
    {{ load_other }}
    rank += (other < key) | ((other == key) & (probe < at));
}
{% else %}
idx{% for way in range(op.ways) %} before{{ way }} = 0{{ "," if not loop.last }}{% endfor %};
for (idx step = {{ first_step }}; step > 0; step /= 2) {
    {% for way in range(op.ways) %}
    {
        const idx wanted = start + {{ way }} * run + before{{ way }} + step - 1, probe = MIN(wanted, length - 1);
        {{ load_other }}
        const bool exists = (before{{ way }} + step <= run) & (wanted < length);
        before{{ way }} += exists & ((other < key) | ((other == key) & (probe < at))) ? step : 0;
    }
    {% endfor %}
}
rank = 0{% for way in range(op.ways) %} + before{{ way }}{% endfor %};
{% endif %}
if (rank < {{ c(op.kept) }}) {
    {{ load_position }}
    const idx place = row * ({{ c(op.length) }}) + merged * ({{ c(op.kept) }}) + rank;
    {{ result }}[place] = key;
    {{ result }}[{{ c(rows * op.length) }} + place] = position;
}
