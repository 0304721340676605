{# The frame of every kernel. Tensors share arenas, so each arrives as a buffer and an offset. #}
kernel WIDE __attribute__((reqd_work_group_size({{ group_size }}, 1, 1)))
void $name(
{% for argument in arguments %}
    global {{ "const " * argument.const }}{{ argument.type }} *restrict {{ argument.name }}, uint {{ argument.name }}_at{{ "," * (not loop.last) }}
{% endfor %}
) {
    typedef {{ index }} idx;
    typedef u{{ index }} uidx;
{% for argument in arguments %}
    {{ argument.name }} += {{ argument.name }}_at;
{% endfor %}
{% for name, number in sizes %}
    const idx {{ name }} = ((global const widest *)sizes)[{{ number }}];
{% endfor %}
{% if in_loop %}
    const idx turn = get_global_id(1);  // the launch's offset, so that a turn binds no argument
{% endif %}
    {{ body }}
}
