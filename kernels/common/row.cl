{# One row of a loop kernel: each reduction in turn, then the stores. A team of work-items may share the columns. #}

{% macro place(walk, line, lines) %}
{% for name, position in walk.place(line, lines) %}
    const idx {{ name }} = {{ c(position) }};
{% endfor %}
{% endmacro %}

{% macro each_column(lanes, team) %}
{% set count = columns.count(lanes) %}
{% if team > 1 %}
    {% set steps = columns.lines * count %}
    {# A count that all members share lets the compiler unroll, and start several loads at once. #}
    #pragma unroll {{ [steps // team + 1, 8] | min if steps is integer else 1 }}
    for (idx first = 0; first < {{ c(steps) }}; first += {{ team }}) {
        const idx step = first + member;
        {{ "if (step >= %s) break;" % c(steps) if steps is not integer or steps % team }}
        const idx across = QUO(step, {{ c(count) }}), c = step - across * ({{ c(count) }});
        {{ place(columns, "across", columns.lines) }}
        {{ caller() }}
    }
{% else %}
    {% for name, size in columns.loops + [("c", count)] %}
    {{ "#pragma unroll" if columns.is_short else "AS_WRITTEN" }}
    for (idx {{ name }} = 0; {{ name }} < {{ c(size) }}; {{ name }}++)
    {% endfor %}
    {{ caller() }}
{% endif %}
{% endmacro %}

{% macro row(lanes, team=1) %}
{% if rows.is_tiled %}
AS_WRITTEN for (idx neighbour = 0; neighbour < {{ rows.strip }}; neighbour++)
{% endif %}
{{ hooks.strip(lanes) if rows.strip > 1 and not rows.is_tiled else reduce_and_store(lanes, team) }}
{% endmacro %}

{% macro reduce_and_store(lanes, team) %}
{% for i in range(hooks.reductions | length) %}
    {# A CPU's driver may give every team the last one's value of a function of the total, if that outlives a barrier. #}
    {{ "volatile " if team > 1 and target.is_processor }}{{ hooks.type(i, lanes) }} total{{ i }} = {{ hooks.start(i) }};
    {% if columns.lanes > 1 %}
    {{ hooks.type(i, columns.lanes) }} lanes{{ i }} = {{ hooks.start(i) }};
    {% endif %}
    {% for width in columns.widths %}
    {% call each_column(width, team) %}
    {{ hooks.accumulate(i, ("lanes" if width > 1 else "total") ~ i, lanes, width) }}
    {% endcall %}
    {% endfor %}
    {% for width in [8, 4, 2, 1] if width < columns.lanes %}
    {% set whole = "lanes" ~ i ~ ("" if loop.first else "_" ~ 2 * width) %}
    const {{ hooks.type(i, width) }} lanes{{ i }}_{{ width }} = {{ hooks.combine(i, whole ~ ".lo", whole ~ ".hi", width) }};
    {% if loop.last %}
    total{{ i }} = {{ hooks.combine(i, "total" ~ i, "lanes" ~ i ~ "_1", 1) }};
    {% endif %}
    {% endfor %}
    {% if team > 1 and sub_group_size %}
    if (span > 1) total{{ i }} = {{ hooks.in_sub_group(i, "total" ~ i) }};
    shared{{ i }}[id] = total{{ i }};
    barrier(CLK_LOCAL_MEM_FENCE);
    total{{ i }} = shared{{ i }}[id - member];
    for (int other = span; other < {{ team }}; other += span) {
        const {{ hooks.type(i, lanes) }} theirs = shared{{ i }}[id - member + other];
        total{{ i }} = {{ hooks.combine(i, "total" ~ i, "theirs", lanes) }};
    }
    {% elif team > 1 %}
    shared{{ i }}[id] = total{{ i }};
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int reach = {{ team // 2 }}; reach > 0; reach /= 2) {
        if (member < reach) {
            const {{ hooks.type(i, lanes) }} mine = shared{{ i }}[id], theirs = shared{{ i }}[id + reach * {{ stride }}];
            shared{{ i }}[id] = {{ hooks.combine(i, "mine", "theirs", lanes) }};
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    total{{ i }} = shared{{ i }}[id - member * {{ stride }}];
    {% endif %}
{% endfor %}
{% if hooks.kept %}
    {{ "if (inside && member == 0)" if team > 1 }}
    {{ hooks.store_kept(lanes) }}
{% endif %}
{% for width in columns.widths if hooks.full %}
    {{ "if (inside)" if team > 1 }}
    {% call each_column(width, team) %}
    {{ hooks.store_full(lanes, width) }}
    {% endcall %}
{% endfor %}
{% endmacro %}

{# The rows at the end of a line that fill no vector. #}
{% macro tail() %}
{% if rows.widths | length > 1 %}
    if (chunk == {{ c(chunks - 1) }})
        AS_WRITTEN for (idx r = 0; r < {{ c(rows.tail) }}; r++) {
            {{ row(1) }}
        }
{% endif %}
{% endmacro %}
