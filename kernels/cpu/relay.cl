{# Several short kernels in one launch, or every iteration of a loop of them. A task is one part of one step, and
   work-items claim the tasks in order. Each waits for all of the earlier steps' tasks, which were claimed by threads
   that are running, so none waits for ever. The last to leave sets the counters to zero again. #}
volatile global uint *claimed = (volatile global uint *){{ counters }}, *finished = claimed + 32, *left = claimed + 1;
const uint tasks = (uint)({{ c(iterations) }}) * {{ per_iteration }};
for (uint task = atomic_inc(claimed); task < tasks; task = atomic_inc(claimed)) {
    const uint iteration = task / {{ per_iteration }}, place = task % {{ per_iteration }};
    {% for step in steps %}
    {{ "else " if not loop.first }}if (place < {{ step.first + step.workers }}) {
        while (*finished < task - (place - {{ step.waits_for }})) {}
        atomic_add(finished, 0);  // which orders what follows after the wait
        $name_{{ step.function }}({{ step.arguments }}place - {{ step.first }}, {{ step.workers }}, iteration);
    }
    {% endfor %}
    mem_fence(CLK_GLOBAL_MEM_FENCE);
    atomic_inc(finished);
}
if (atomic_inc(left) == workers - 1) *claimed = *finished = *left = 0;
