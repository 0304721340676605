{# One work-group clears the places, and then offers each position to its place. The greatest wins in any order. #}
for (idx place = get_local_id(0); place < {{ c(places) }}; place += {{ size }}) {{ result }}[place] = -1;
barrier(CLK_GLOBAL_MEM_FENCE);
for (idx position = get_local_id(0); position < {{ c(positions) }}; position += {{ size }}) {
    {{ load }}
    atomic_max({{ result }} + place, (int)position);
}
