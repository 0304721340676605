"""Recurrent cells that are a single operation. `control/cells.py` finds those that are written out in a loop."""

from onnxcl.converters.handlers.values import Value, translates


@translates("LSTMBlockCell")
def lstm_cell(
    x: Value,
    memory: Value,
    hidden: Value,
    weights: Value,
    admit_peephole: Value,
    forget_peephole: Value,
    output_peephole: Value,
    bias: Value,
    *,
    forget_bias: float = 1,
    cell_clip: float = 3,
    use_peephole: int = 0,
) -> list[Value]:
    def gate(total: Value, peephole: Value, state: Value) -> Value:
        return (total + peephole * state if use_peephole else total).apply("Sigmoid")

    totals = x.apply("Concat", hidden, axis=1).apply("MatMul", weights) + bias
    admit, candidate, forget, output = totals.split(4, axis=1)
    admit, forget = gate(admit, admit_peephole, memory), gate(forget + forget_bias, forget_peephole, memory)
    candidate = candidate.apply("Tanh")
    memory = admit * candidate + forget * memory
    if cell_clip > 0:
        memory = memory.apply("Clip", -cell_clip, cell_clip)
    output, squashed = gate(output, output_peephole, memory), memory.apply("Tanh")
    return [admit, memory, forget, output, candidate, squashed, output * squashed]
