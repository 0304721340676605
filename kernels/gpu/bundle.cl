{# Kernels that use nothing of each other's, in one launch: each work-group is one group of one step. Steps that are the
   same kernel share their code, and differ in their arguments. #}
{{ local("uint4", "memory", local_bytes // 16) if local_bytes }}
const uint task = worker;
const int step = 0{% for first in firsts[1:] %} + (task >= {{ c(first) }}){% endfor %};
{% for kind in kinds %}
{{ "else " if not loop.first }}if ({% for number in kind.steps %}step == {{ number }}{{ " || " if not loop.last }}{% endfor %})
    $name_{{ loop.index0 }}(
    {% for pointer in kind.pointers %}
        {{ pointer }}, 0,
    {% endfor %}
        task - ({{ kind.first }}), {{ "memory" if local_bytes else 0 }});
{% endfor %}
