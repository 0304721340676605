{# Every turn of a loop in one launch. A task is one share of one step, and work-items claim the tasks in order. Each
   waits for all of the earlier steps' tasks, which were claimed by threads that are running, so none waits for ever. #}
volatile global uint *claimed = {{ counters }}, *finished = claimed + 32;
const uint tasks = (uint)({{ c(turns) }}) * {{ per_turn }};
for (uint task = atomic_inc(claimed); task < tasks; task = atomic_inc(claimed)) {
    const uint turn = task / {{ per_turn }}, place = task % {{ per_turn }};
    {% for step in steps %}
    {{ "else " * (not loop.first) }}if (place < {{ step.first + step.shares }}) {
        while (*finished < task - (place - {{ step.first }})) {}
        atomic_add(finished, 0);  // which orders what follows after the wait
        $name_{{ loop.index0 }}({{ step.arguments }}place - {{ step.first }}, {{ step.shares }}, turn);
    }
    {% endfor %}
    mem_fence(CLK_GLOBAL_MEM_FENCE);
    atomic_inc(finished);
}
