{# Several short kernels in one launch. Each work-group claims the next task, which is one group of one step, and waits
   until the tasks that its step depends on have finished. Those were all claimed by groups that are running, so none
   waits for ever. Steps that are the same kernel share their code, and differ in their arguments.
   Where a step waits is up to its template, and by default it does so first. #}
{% import target.counters ~ "/counters.cl" as counters %}
{{ local("uint4", "memory", local_bytes // 16 + 2) }}
volatile global int *claimed = {{ first_counter }}, *finished = claimed + 32;
const uint id = get_local_id(0), tasks = {{ c(tasks) }};
if (id == 0) {
    uint task;
    {{ counters.count("task", "claimed", "tasks", ordered=false) }}
    memory[{{ local_bytes // 16 }}].x = task;
}
barrier(CLK_LOCAL_MEM_FENCE);
const uint task = memory[{{ local_bytes // 16 }}].x;
const int step = 0{% for first in firsts[1:] %} + (task >= {{ c(first) }}){% endfor %};
{% for kind in kinds %}
{{ "else " if not loop.first }}if ({% for number in kind.steps %}step == {{ number }}{{ " || " if not loop.last }}{% endfor %}) {
    const uint group = task - ({{ kind.first }});
    {% for pointer, bytes in kind.weights %}
    {# Only the first groups have time to spare. Those of a matrix-vector product get the very rows that they will read. #}
    if (group < {{ 3 * target.cores }})
    for (ulong share = ({{ bytes }}ul - 1) / ({{ c(kind.groups) }}) + 1, at = group * share + id * 128; at < MIN((group + 1) * share, {{ bytes }}ul); at += {{ size * 128 }})
        {{ counters.prefetch("(global const char *)(%s) + at" % pointer) }}
    {% endfor %}
    $name_{{ loop.index0 }}(
    {% for pointer in kind.pointers %}
        {{ pointer }}, 0,
    {% endfor %}
        group, memory, finished, {{ kind.needs }});
}
{% endfor %}
barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
if (id == 0) {
    uint earlier;
    {{ counters.count("earlier", "finished", "tasks") }}
}
