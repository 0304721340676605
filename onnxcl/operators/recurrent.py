"""RNN, GRU and LSTM. One product projects every input, and one loop advances both directions together."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from onnxcl.errors import ModelError
from onnxcl.graph.algorithms import scan
from onnxcl.graph.dims import Dim
from onnxcl.graph.dtypes import INT32
from onnxcl.graph.tensor import Tensor, constant, full, iota, where
from onnxcl.operators import activations as standard
from onnxcl.operators.axes import along
from onnxcl.operators.checks import in_range, shaped
from onnxcl.operators.registry import operator

Activation = Callable[[Tensor], Tensor]

_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
# Each function, and the defaults of the parameters that it consumes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], dict[str, float]]] = {
    "relu": (standard.relu, {}),
    "tanh": (lambda x: x.map("tanh"), {}),
    "sigmoid": (standard.sigmoid, {}),
    "affine": (lambda x, alpha, beta: alpha * x + beta, {"alpha": 1.0, "beta": 0.0}),
    "leakyrelu": (standard.leaky_relu, {"alpha": 0.01}),
    "thresholdedrelu": (lambda x, alpha: where(x < alpha, 0, x), {"alpha": 1.0}),
    "scaledtanh": (lambda x, alpha, beta: alpha * (beta * x).map("tanh"), {"alpha": 1.0, "beta": 1.0}),
    "hardsigmoid": (standard.hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "elu": (standard.elu, {"alpha": 1.0}),
    "softsign": (standard.softsign, {}),
    "softplus": (standard.softplus, {}),
}


@dataclass(frozen=True)
class Attributes:
    """Those that RNN, GRU and LSTM all have."""

    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()
    activations: Sequence[str] = ()
    clip: float | None = None
    direction: str = "forward"
    hidden_size: int | None = None
    layout: int = 0


@operator("RNN")
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial: Tensor | None = None,
    *,
    attributes: Attributes,
) -> list[Tensor]:
    layer = _Layer.checked(1, x, w, r, bias, attributes)
    # The specification's default lists two functions, whatever the direction.
    if len(attributes.activations) == 2:
        attributes = replace(attributes, activations=attributes.activations[: layer.directions])
    (f,) = layer.activations(attributes, ["Tanh"])

    def cell(projected: Tensor, h: Tensor) -> list[Tensor]:
        return [f(projected + h @ layer.r)]

    return layer.run(cell, layer.w_bias + layer.r_bias, lengths, initial)


@operator("GRU")
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial: Tensor | None = None,
    *,
    attributes: Attributes,
    linear_before_reset: int = 0,
) -> list[Tensor]:
    layer = _Layer.checked(3, x, w, r, bias, attributes)
    f, g = layer.activations(attributes, ["Sigmoid", "Tanh"])
    gate = layer.gate

    def cell(projected: Tensor, h: Tensor) -> list[Tensor]:
        recurrent = h @ layer.r + layer.r_bias if linear_before_reset else h @ gate(layer.r, 0, 2)
        update, reset = (f(gate(projected, n) + gate(recurrent, n)) for n in range(2))
        memory = reset * gate(recurrent, 2) if linear_before_reset else (reset * h) @ gate(layer.r, 2)
        return [(1 - update) * g(gate(projected, 2) + memory) + update * h]

    return layer.run(cell, layer.w_bias if linear_before_reset else layer.w_bias + layer.r_bias, lengths, initial)


@operator("LSTM")
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    attributes: Attributes,
    input_forget: int = 0,
) -> list[Tensor]:
    return lstm_layer(x, w, r, bias, lengths, (initial_h, initial_c), peepholes, attributes, input_forget)


def lstm_layer(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    peepholes: Tensor | None,
    attributes: Attributes,
    input_forget: int,
    fed_back: Activation = lambda h: h,
) -> list[Tensor]:
    """`fed_back` is applied to the hidden state on its way into the next step's product."""
    layer = _Layer.checked(4, x, w, r, bias, attributes)
    defaults = ["Sigmoid", "Tanh", "Tanh"]
    # The threshold bounds the gates' inputs. As in onnxruntime, the cell's own state passes unclipped.
    f, g, _ = layer.activations(attributes, defaults)
    _, _, squash = layer.activations(replace(attributes, clip=None), defaults)
    if peepholes:
        shaped(peepholes, (layer.directions, 3 * layer.hidden), "P")
        peepholes = peepholes.widen().reshape((layer.directions, 1, 3 * layer.hidden))

    def cell(projected: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        gates = projected + fed_back(h) @ layer.r

        def activated(number: int, state: Tensor) -> Tensor:
            total = layer.gate(gates, number)
            return f(total + layer.gate(peepholes, number) * state if peepholes else total)

        # ONNX orders the gates as input, output, forget and cell.
        input_gate = activated(0, c)
        forget_gate = 1 - input_gate if input_forget else activated(2, c)
        c = forget_gate * c + input_gate * g(layer.gate(gates, 3))
        return [activated(1, c) * squash(c), c]

    return layer.run(cell, layer.w_bias + layer.r_bias, lengths, *initial)


@dataclass(frozen=True)
class _Layer:
    """What RNN, GRU and LSTM have in common. Inside the loop, tensors are [directions, batch, features]."""

    x: Tensor  # [time, batch, inputs]
    w: Tensor  # [directions, gates * hidden, inputs]
    r: Tensor  # [directions, hidden, gates * hidden]
    w_bias: Tensor  # [directions, 1, gates * hidden]
    r_bias: Tensor
    backwards: list[bool]
    batch_first: bool

    @classmethod
    def checked(cls, gates: int, x: Tensor, w: Tensor, r: Tensor, bias: Tensor | None, attributes: Attributes) -> Self:
        direction, layout = attributes.direction, attributes.layout
        if direction not in _BACKWARDS or layout not in (0, 1):
            raise ModelError(f"there is no direction {direction!r} with layout {layout}")
        if x.rank != 3 or r.rank != 3:
            raise ModelError(f"X and R must have three axes, not shapes {x.shape} and {r.shape}")
        directions = len(_BACKWARDS[direction])
        hidden = r.shape[2] if attributes.hidden_size is None else attributes.hidden_size
        width = gates * hidden
        w, r = shaped(w, (directions, width, x.shape[2]), "W"), shaped(r, (directions, width, hidden), "R")
        bias = shaped(bias, (directions, 2 * width), "B") if bias else full((directions, 2 * width), 0, x.dtype)
        w_bias, r_bias = (bias.widen().slice(1, n * width, width).reshape((directions, 1, width)) for n in range(2))
        x = x.move_axis(1, 0) if layout else x
        return cls(x, w.widen(), r.widen().move_axis(1, 2), w_bias, r_bias, _BACKWARDS[direction], bool(layout))

    @property
    def directions(self) -> int:
        return len(self.backwards)

    @property
    def hidden(self) -> Dim:
        return self.r.shape[1]

    def gate(self, x: Tensor, first: int, count: int = 1) -> Tensor:
        return x.slice(-1, first * self.hidden, count * self.hidden)

    def activations(self, attributes: Attributes, defaults: list[str]) -> list[Activation]:
        """One function for each of `defaults`, which serves all directions."""
        names, clip = attributes.activations or defaults * self.directions, attributes.clip
        if len(names) != len(defaults) * self.directions or any(name.lower() not in _ACTIVATIONS for name in names):
            raise ModelError(f"{list(names)} are not {len(defaults)} activation(s) for each direction")
        supply = {"alpha": iter(attributes.activation_alpha), "beta": iter(attributes.activation_beta)}
        functions = [
            partial(function, **{key: next(supply[key], default) for key, default in parameters.items()})
            for function, parameters in (_ACTIVATIONS[name.lower()] for name in names)
        ]

        def apply(number: int, x: Tensor) -> Tensor:
            x = x if clip is None else x.clip(-clip, clip)
            results = [function(x) for function in functions[number :: len(defaults)]]
            forward, backward = results[0], results[-1]
            return forward if forward is backward else where(along(constant(self.backwards), 0, 3), backward, forward)

        return [partial(apply, number) for number in range(len(defaults))]

    def run(
        self, cell: Callable[..., list[Tensor]], bias: Tensor, lengths: Tensor | None, *initial: Tensor | None
    ) -> list[Tensor]:
        """Every hidden state, then the last of each state. `cell` takes one projected input and the states."""
        steps, batch, inputs = self.x.shape
        directions, width = self.directions, self.w.shape[1]
        weights = self.w.reshape((directions * width, inputs)).move_axis(0, 1)
        projected = self.x.widen().reshape((steps * batch, inputs)) @ weights + bias.reshape([bias.size])
        projected = projected.reshape((steps, batch, directions, width)).move_axis(2, 1)
        ends = None
        if lengths:
            ends = along(in_range(shaped(lengths, (batch,), "sequence_lens"), steps + 1).cast(INT32), 1, 3)

        def step(iteration: Tensor, states: list[Tensor]) -> list[Tensor]:
            time = self._time(iteration)
            after = cell(projected.gather(0, time, iota(directions, INT32)), *states)
            if ends is None:
                return after
            return [where(along(time, 0, 3) < ends, new, old) for new, old in zip(after, states, strict=True)]

        first = [self._state(state) for state in initial]
        history, *others = scan(step, first, steps, keep=[0])
        last = [history.slice(0, steps - 1, 1).reshape(first[0].shape) if steps > 0 else first[0], *others]
        if any(self.backwards):
            history = history.gather(0, self._time(along(iota(steps, INT32), 0, 2)), iota(directions, INT32))
        if ends:
            history = where(along(iota(steps, INT32), 0, 4) < ends, history, 0)
            last = [where(ends > 0, state, 0) for state in last]  # as in onnxruntime; the specification is silent
        return [(y.move_axis(-2, 0) if self.batch_first else y).cast(self.x.dtype) for y in (history, *last)]

    def _time(self, iteration: Tensor) -> Tensor:
        """The position in the sequence that each direction has reached, along a last axis."""
        return where(constant(self.backwards), constant(self.x.shape[0] - 1, INT32) - iteration, iteration)

    def _state(self, given: Tensor | None) -> Tensor:
        directions, batch = self.directions, self.x.shape[1]
        if given is None:
            return full((directions, batch, self.hidden), 0, self.r.dtype)
        leading = (batch, directions) if self.batch_first else (directions, batch)
        state = shaped(given, (*leading, self.hidden), "an initial state").widen()
        return state.move_axis(1, 0) if self.batch_first else state
