{# Several short kernels in one launch, or every iteration of a loop of them. A table lists the steps, so relays with the
   same functions share this kernel. A task is one part of one step, and work-items claim the tasks in order. Each waits
   for earlier steps' tasks, which were claimed by threads that are running, so none waits for ever. But such a thread
   may have lost its core: then the others leave the rest to it. The last to leave sets the counters to zero again. #}
global uchar *const memory[] = { {% for pointer in pointers %}(global uchar *){{ pointer }}, {% endfor %} };
global const uint *const table = (global const uint *)memory[0], *step = table + 1;
volatile global uint *claimed = (volatile global uint *)memory[1], *finished = claimed + 32, *left = claimed + 1, *taken = claimed + 64;
const uint per_iteration = table[0], tasks = (uint)({{ c(iterations) }}) * per_iteration;
enum { FIRST, WORKERS, WAITS_FOR, FUNCTION, LENGTH, ARGUMENTS };
bool is_mine = false;
for (uint task = *claimed; task < tasks; task = (is_mine = !is_mine) ? atomic_inc(claimed) : *claimed) {
    const uint lap = task / per_iteration, place = task % per_iteration;
    if (place < step[FIRST]) step = table + 1;
    while (place >= step[FIRST] + step[WORKERS]) step += step[LENGTH];
    uint spins = 0;
    while (*finished < task - (place - step[WAITS_FOR]) && (is_mine || ++spins < {{ patience }})) {}
    if (spins == {{ patience }}) break;
    if (!is_mine) continue;
    atomic_add(finished, 0);  // which orders what follows after the wait
    // Each thread takes the same part of every step if it can, and so finds its own results in its core's cache.
    uint part = worker * step[WORKERS] / workers;
    while (atomic_xchg(taken + step[FIRST] + part, lap + 1) == lap + 1) part = (part + 1) % step[WORKERS];
    switch (step[FUNCTION]) {
    {% for types in signatures %}
    case {{ loop.index0 }}:
        $name_{{ loop.index0 }}({% for type in types %}(global {{ type }} *)memory[step[ARGUMENTS + {{ loop.index0 }}]], 0, {% endfor %}part, step[WORKERS], {{ "iteration" if in_loop else "lap" }});
        break;
    {% endfor %}
    }
    mem_fence(CLK_GLOBAL_MEM_FENCE);
    atomic_inc(finished);
}
if (atomic_inc(left) == workers - 1) {
    *claimed = *finished = *left = 0;
    for (uint place = 0; place < per_iteration; place++) taken[place] = 0;
}
