{# The frame of every kernel. Tensors share arenas, so each arrives as a buffer and an offset. A kernel can also be a
   function that another calls. On a CPU that one is then given the same memory under several names, and in a relay its
   work-groups read what others have written: there, only what comes before `$wait` in the body may run before those
   have finished. Nothing in a relay is `restrict`, or a compiler may read it before the wait. #}
{% import target.counters ~ "/counters.cl" as counters %}
{% set is_cpu = target.backend == "cpu" %}
{% set is_restrict = (is_bundled or not functions) and (is_cpu or not is_function) %}
{{ functions }}
{% if is_function %}
{{ "static WIDE __attribute__((noinline))" if is_cpu else "HELPER" }}
{% else %}
kernel WIDE __attribute__((reqd_work_group_size({{ group_size }}, 1, 1)))
{# A driver would otherwise try to vectorise across work-items, which takes a third of its time to build. #}
{{ "__attribute__((vec_type_hint(float4)))" if is_cpu }}
{% set sub_groups = target.features.sub_groups %}
{% if sub_groups and sub_groups.attribute and (sub_group_size or sub_groups.is_always_demanded) %}
__attribute__(({{ sub_groups.attribute.format(sub_group_size or sub_groups.size) }}))
{% endif %}
{% endif %}
void $name(
{% for argument in arguments %}
    global {{ "const " if argument.const }}{{ argument.type }} *{{ "restrict " if is_restrict }}{{ argument.name }}, uint {{ argument.name }}_at{{ "," if is_function or not loop.last }}
{% endfor %}
{% if is_function and is_cpu %}
    size_t worker, size_t workers, uint given_iteration
{% elif is_function %}
    size_t worker, local uint4 *given_memory{{ ", volatile global int *finished, uint needed" if not is_bundled }}
{% endif %}
) {
    typedef {{ index }} idx;
    typedef u{{ index }} uidx;
{% for x in locals %}
    local {{ x.type }} {{ "*%s = (local %s *)(given_memory + %d)" % (x.name, x.type, x.start) if is_function else "%s[%d]" % (x.name, x.count) }};
{% endfor %}
{% for argument in arguments %}
    {{ argument.name }} += {{ argument.name }}_at;
{% endfor %}
{% for name, number in sizes %}
    const idx {{ name }} = ((global const widest *)sizes)[{{ number }}];
{% endfor %}
{% if not is_function and is_cpu %}
    const size_t worker = get_global_id(0), workers = get_global_size(0);
{% elif not is_function %}
    const size_t worker = get_group_id(0){{ " + get_global_offset(0) / %d" % group_size if target.splits_launches }};
{% endif %}
{% if in_loop %}
    const idx iteration = {{ "given_iteration" if is_function else "get_global_id(1)" }};  // a launch's offset, so that an iteration binds no argument
{% endif %}
    {% set early, _, late = body.rpartition("$wait") %}
    {{ early }}
    {{ counters.wait_for("finished", "needed") if is_function and not is_cpu and not is_bundled }}
    {{ late }}
}
