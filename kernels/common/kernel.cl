{# The frame of every kernel. Tensors share arenas, so each arrives as a buffer and an offset. A CPU's kernel can also be
   a function that another calls, which is then given the same memory under several names. #}
{{ functions }}
{{ "static WIDE __attribute__((noinline))" if is_function else "kernel WIDE __attribute__((reqd_work_group_size(%d, 1, 1)))" % group_size }}
void $name(
{% for argument in arguments %}
    global {{ "const " * argument.const }}{{ argument.type }} *{{ "restrict " * (not functions) }}{{ argument.name }}, uint {{ argument.name }}_at{{ "," * (is_function or not loop.last) }}
{% endfor %}
    {{ "size_t share, size_t shares, uint given_turn" if is_function }}
) {
    typedef {{ index }} idx;
    typedef u{{ index }} uidx;
{% for argument in arguments %}
    {{ argument.name }} += {{ argument.name }}_at;
{% endfor %}
{% for name, number in sizes %}
    const idx {{ name }} = ((global const widest *)sizes)[{{ number }}];
{% endfor %}
{% if target.skeleton == "cpu" and not is_function %}
    const size_t share = get_global_id(0), shares = get_global_size(0);
{% endif %}
{% if in_loop %}
    const idx turn = {{ "given_turn" if is_function else "get_global_id(1)" }};  // a launch's offset, so that a turn binds no argument
{% endif %}
    {{ body }}
}
