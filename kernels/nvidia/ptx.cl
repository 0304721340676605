{# NVIDIA's instructions. Its compiler takes inline PTX, and a local pointer cast to uint is a shared address. #}

{% macro registers(first, count) %}{ {% for i in range(first, first + count) %}%{{ i }}{{ ", " if not loop.last }}{% endfor %} }{% endmacro %}
{% macro sums(i, blocks) %}{% for j in blocks %}{% for k in range(4) %}"+f"(sums[{{ i }}][{{ j }}][{{ k }}]){{ ", " if not loop.last }}{% endfor %}{{ ", " if not loop.last }}{% endfor %}{% endmacro %}

{# Start copying 16 bytes into local memory, or zeros if `valid` is false, and then `source` may point anywhere.
   What will soon be read `again` passes through the core's own cache. #}
{% macro copy(to, source, valid, again=false) %}
asm volatile("cp.async.{{ "ca" if again else "cg" }}.shared.global [%0], [%1], 16, %2;" :: "r"({{ to }}), "l"({{ source }}), "r"({{ valid }} ? 16 : 0));
{% endmacro %}
{% macro end_copies() %}asm volatile("cp.async.commit_group;");{% endmacro %}
{% macro await_copies(left) %}asm volatile("cp.async.wait_group {{ left }};" ::: "memory");{% endmacro %}

{# Four floats for another work-group. Between the two, a barrier and a count on each side put them in order. #}
{% macro publish(address, x) %}
asm volatile("st.global.cg.v4.f32 [%4], {{ registers(0, 4) }};" :: {% for k in range(4) %}"f"({{ x }}[{{ k }}]), {% endfor %}"l"({{ address }}) : "memory");
{% endmacro %}
{% macro collect(x, address) %}
asm volatile("ld.global.cg.v4.f32 {{ registers(0, 4) }}, [%4];" : {% for k in range(4) %}"=f"({{ x }}[{{ k }}]){{ ", " if not loop.last }}{% endfor %} : "l"({{ address }}) : "memory");
{% endmacro %}

{# Four blocks of 8 rows by 16 bytes, spread over a warp. Each work-item gives the address of one row. #}
{% macro load_blocks(to, address, transposed=false) %}
asm volatile("ldmatrix.sync.aligned.m8n8.x4{{ ".trans" if transposed }}.shared.b16 {{ registers(0, 4) }}, [%4];"
    : {% for k in range(4) %}"=r"({{ to }}[{{ k }}]){{ ", " if not loop.last }}{% endfor %} : "r"({{ address }}) : "memory");
{% endmacro %}

{# A warp adds 16 rows by 8 columns, over 32 bytes of depth, to four sums in each work-item. #}
{% macro mma(operands, to, a, b0, b1) %}
asm volatile("mma.sync.aligned.{{ "m16n8k16.row.col.f32.f16.f16" if operands == "fp16" else "m16n8k8.row.col.f32.tf32.tf32" }}.f32 "
    "{{ registers(0, 4) }}, {{ registers(4, 4) }}, {{ registers(8, 2) }}, {{ registers(0, 4) }};"
    : {% for k in range(4) %}"+f"({{ to }}[{{ k }}]){{ ", " if not loop.last }}{% endfor +%}
    : {% for k in range(4) %}"r"({{ a }}[{{ k }}]), {% endfor %}"r"({{ b0 }}), "r"({{ b1 }}));
{% endmacro %}

{# One instruction, since a result that would be denormal may be zero. #}
{% macro power_of_two(to, x) %}asm("ex2.approx.ftz.f32 %0, %1;" : "=f"({{ to }}) : "f"({{ x }}));{% endmacro %}

{# Get `x` from the work-item whose number differs by the bits of `reach`. #}
{% macro swap(to, x, reach) %}asm volatile("shfl.sync.bfly.b32 %0, %1, {{ reach }}, 31, -1;" : "=f"({{ to }}) : "f"({{ x }}));{% endmacro %}

{# Tells the compiler that a warp's work-items all have the same `x`, so that it keeps what follows in shared registers. #}
{% macro agree(to, x) %}asm volatile("shfl.sync.idx.b32 %0, %1, 0, 31, -1;" : "=r"({{ to }}) : "r"({{ x }}));{% endmacro %}

{# Hides how a pointer was computed. Otherwise its offset is added again, in 64 bits, at every use. #}
{% macro opaque(pointer) %}asm("" : "+l"({{ pointer }}));{% endmacro %}

{# The driver's front end cannot target sm_90a, so these are written as comments, which the runtime then uncovers. #}
{% macro hopper(instruction) %}asm volatile("// sm_90a: {{ instruction }};" ::: "memory");{% endmacro %}

{# Rows of 128 bytes with the 128-byte swizzle, 1,024 bytes from one group of 8 rows to the next. #}
{% macro descriptor(chunk, further) %}(0x4000004000000000ul | {{ chunk }} + {{ 65536 + further }}u){% endmacro %}

{# Four warps add 64 rows by all the columns, over 32 bytes of depth, to sums[i]. #}
{% macro wgmma(operands, i, columns, a, b) %}
{% set count = columns // 2 %}
asm volatile("// sm_90a: wgmma.mma_async.sync.aligned.m64n{{ columns }}{{ "k16.f32.f16.f16" if operands == "fp16" else "k8.f32.tf32.tf32" }} "
    "{{ registers(0, count) }}, %{{ count }}, %{{ count + 1 }}, 1, 1, 1{{ ", 0, 0" if operands == "fp16" }};"
    : {{ sums(i, range(columns // 8)) }} : "l"({{ a }}), "l"({{ b }}));
{% endmacro %}

{# Keeps the compiler from reading sums[i] before the instructions that write it have been awaited. #}
{% macro hold(i, columns) %}asm volatile("" : {{ sums(i, range(columns // 8)) }} :: "memory");{% endmacro %}
