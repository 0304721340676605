{# A work-item, or a team of them `stride` apart, takes one vector of rows. A team combines its sums in local memory,
   after each of its sub-groups has combined its own. #}
{% import "common/row.cl" as common with context %}
{% set items = c(rows.lines * chunks) %}
{% if team > 1 %}
{% for i in range(hooks.reductions | length) %}
{{ local(hooks.type(i, rows.lanes), "shared" ~ i, size) }}
{% endfor %}
{% if sub_group_size %}
// A compiler may choose the size of sub-groups for each kernel. They serve only where they divide a team.
const int size = get_max_sub_group_size(), span = {{ team }} % size == 0 ? size : 1;
{% endif %}
const int id = {{ "get_sub_group_id() * size + get_sub_group_local_id()" if sub_group_size else "get_local_id(0)" }}, member = id / {{ stride }} % {{ team }};
const idx wanted = (idx)worker * {{ size // team }} + {{ "id / " ~ team if stride == 1 else "id % " ~ stride }};
// A team past the end repeats the last row, since every work-item must reach the barriers.
const bool inside = wanted < {{ items }};
const idx item = inside ? wanted : {{ items }} - 1;
{% else %}
const idx item = (idx)worker * {{ size }} + get_local_id(0);
if (item >= {{ items }}) return;
{% endif %}
const idx line = QUO(item, {{ c(chunks) }}), chunk = item - line * ({{ c(chunks) }});
{{ common.place(rows, "line", rows.lines) }}
{{ "if (chunk < " ~ c(rows.vectors) ~ ")" if rows.widths | length > 1 }}
{
    const idx r = chunk;
    {{ common.row(rows.lanes, team) }}
}
{{ common.tail() }}
