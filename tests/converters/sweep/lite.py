"""Rows for TensorFlow Lite's operators. A case is a file, and the interpreter gives the results.

    LiteRow("ADD", x=Data("a b"), y=Data("b"), fused_activation_function=("NONE", "RELU"))

Keywords that are fields of the operator's options go there, and the others are its operands, in order. None is an
omitted one. The types are those of `TYPES` that the interpreter takes.
"""

import contextlib
import functools
import re
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import tensorflow as tf
from flatbuffers import flexbuffers
from tensorflow.lite.python import schema_py_generated as schema
from tensorflow.lite.tools import flatbuffer_utils

from onnxcl.child import Crashed
from onnxcl.converters.lite import mediapipe, process
from tests.converters.sweep.cases import Drawing, Feed
from tests.converters.sweep.forms import factors
from tests.converters.sweep.rows import Form, Param, Row

TYPES = "float32 qint8 quint8 qint16 int32 int64 float16"
ALL_TYPES = f"{TYPES} int8 uint8 int16 uint32 bool"  # most kernels take a short integer to be quantised
QUANTISED = {"qint8": np.int8, "quint8": np.uint8, "qint16": np.int16}
DATA_SPAN = (-4.125, 3.875)
_WEIGHT_SCALE = 1 / 128
_ENUMS = {"fused_activation_function": schema.ActivationFunctionType, "mode": schema.MirrorPadMode}
_ENUMS |= {"padding": schema.Padding, "kernel_type": schema.LSTMKernelType}
_FOLDER = tempfile.TemporaryDirectory()


@dataclass(frozen=True)
class Tensor:
    value: np.ndarray
    scale: float = 0
    zero_point: int = 0
    is_state: bool = False
    channel_axis: int | None = None  # along which the scale is repeated

    @classmethod
    def of(cls, real, type_name, span=DATA_SPAN):
        """With the real values in `span`, if the type is quantised."""
        if type_name not in QUANTISED:
            return cls(np.asarray(real, "float32" if type_name == "hybrid" else type_name))
        (low, high), limits = span, np.iinfo(QUANTISED[type_name])
        scale = max(-low, high) / 2**15 if type_name == "qint16" else (high - low) / 256
        zero_point = 0 if type_name == "qint16" else limits.min - round(low / scale)
        steps = np.round(np.nan_to_num(np.asarray(real, float)).clip(low, high) / scale) + zero_point
        return cls(np.asarray(steps.clip(limits.min, limits.max), limits.dtype), scale, zero_point)

    def quantization(self):
        count = 1 if self.channel_axis is None else self.value.shape[self.channel_axis]
        fields = {"scale": [self.scale] * count, "zero_point": [self.zero_point] * count}
        return (
            _table("QuantizationParameters", **fields, quantized_dimension=self.channel_axis or 0)
            if self.scale
            else None
        )


def random(s, shape):
    return s.rng.uniform(-0.9, 0.9, [int(x) if x.isdigit() else getattr(s, x) for x in s.resolve(shape).split()])


def weights(shape):
    """A constant. In the type "hybrid" it alone is quantised."""
    types = {"hybrid": "qint8", "qint16": "qint8"}
    return lambda s: Tensor.of(random(s, shape), types.get(s.T, s.T), (-1, 1))


def bias(shape):
    def draw(s):
        if s.T not in QUANTISED:
            return Tensor.of(random(s, shape), s.T)
        scale = Tensor.of(0, s.T).scale * _WEIGHT_SCALE
        return Tensor((random(s, shape) / scale).astype(np.int64 if s.T == "qint16" else np.int32), scale)

    return draw


def state(shape, quantised, span=(-1, 1)):
    return lambda s: replace(
        Tensor.of(random(s, shape), quantised if s.T in QUANTISED else "float32", span), is_state=True
    )


class LiteDrawing(Drawing):
    """The first feed settles the file."""

    def __init__(self, row, form, rng):
        super().__init__(row, form, rng)
        self._content, self._quantised = None, {}

    def feed(self, kind):
        if kind == "special" and self._form.choices["T"] == "hybrid":
            raise ValueError("there is no scale to round NaN or infinity by")
        inputs = self.inputs(kind)
        if self._content is None:
            self._content = self._file(inputs)
        answers = [self._run(self._content, inputs)]
        # XNNPACK, the interpreter's default, differs from its own kernels on NaN. Only they clamp an infinity.
        if kind == "special" and answers[0][0].dtype == np.float32:
            with contextlib.suppress(ValueError):
                other = self._run(self._content, inputs, xnnpack=True)
                answers += [other] if other[0].shape == answers[0][0].shape else []
        if answers[0][0].dtype.kind == "f":
            first, *others = answers[0]
            answers.append(
                [
                    np.where(np.abs(first) == np.finfo(first.dtype).max, np.copysign(np.inf, first), first).astype(
                        first.dtype
                    ),
                    *others,
                ]
            )
        return Feed(kind, inputs, answers, self._slack(inputs[0], answers[0][0]))

    def source(self):
        path = Path(_FOLDER.name, "case.tflite")
        path.write_bytes(self._content)
        model = flatbuffer_utils.convert_bytearray_to_object(self._content)
        names = {
            (code.customCode or b"").decode() or flatbuffer_utils.opcode_to_name(model, number)
            for number, code in enumerate(model.operatorCodes)
        }
        return path, names | {f"TFL_{name}" for name in names}

    def _slack(self, data, result):
        if self._form.choices["T"] == "hybrid":  # the interpreter rounds the data to 8 bits, and the export does not
            return 0.03 * max(np.abs(x).max(initial=0) for x in (data, result) if x.dtype.kind == "f")
        return self._first.resolve(self._row.steps) if self._result_types()[0] in QUANTISED else 0

    def _type(self, name):
        return self._form.choices.get(name, name)

    def _result_types(self):
        return [self._type(name) for name in self._first.resolve(self._row.gives).split()]

    def _dtype(self, name, default):
        chosen = self._type(default)
        return np.dtype("float32" if chosen in (*QUANTISED, "hybrid") else chosen)

    def _data(self, scope, name, data):
        drawn, type_name = super()._data(scope, name, data), self._type(data.dtype or "T")
        if type_name not in QUANTISED:
            return drawn
        self._quantised[name] = Tensor.of(0, type_name)
        return drawn._replace(value=Tensor.of(drawn.value, type_name).value)

    def _run(self, content, inputs, xnnpack=False):
        model = flatbuffer_utils.convert_bytearray_to_object(content)
        graph, kind = model.subgraphs[0], self._row.kind
        feed = dict(zip(sorted(map(int, graph.inputs), key=lambda x: graph.tensors[x].name), inputs, strict=True))
        if kind in mediapipe.KERNELS:
            operands = [feed.get(index, x.value) for index, (x, _) in enumerate(self._operands())]
            with np.errstate(all="ignore"):
                return mediapipe.KERNELS[kind](self._custom_options(), *operands)
        request = {"inputs": feed, "wanted": list(map(int, graph.outputs)), "xnnpack": xnnpack}
        request["cleared"] = request["wanted"] if self._row.custom else []
        try:
            reply = process.ask(20, source=content, subgraph=0, run=True, **request)
        except Crashed:
            raise ValueError("the interpreter crashes") from None
        if isinstance(reply, str):
            raise ValueError(reply)
        return reply

    def _operands(self):
        """Each with the spec of its input, or with None if it is a constant."""
        specs, found = iter(self.specs), []
        for name, given in self._arguments.items():
            for x in (given if isinstance(given, list) else [given]) if name not in self._row.fields else ():
                spec = next(specs) if hasattr(x, "letters") else None
                if x is not None and not isinstance(x, Tensor):
                    how = self._quantised.get(name, Tensor(None))
                    x = replace(how, value=np.asarray(x.value if spec else x))
                found.append((x, spec))
        return found

    def _file(self, inputs):
        """A first version, without the results' shapes, serves to find them."""
        if self._row.call:
            function = tf.function(self.function, input_signature=self.specs, autograph=False)
            converter = tf.lite.TFLiteConverter.from_concrete_functions([function.get_concrete_function()], function)
            return converter.convert()
        blank = [Tensor.of(0, name, self._first.resolve(self._row.span)) for name in self._result_types()]
        values = self._run(self._built(blank), inputs)
        return self._built([replace(x, value=value) for x, value in zip(blank, values, strict=True)])

    def _built(self, results):
        buffers, tensors = [schema.BufferT()], []

        def added(x, signature=None, name=None):
            if x is None:
                return -1
            is_constant = signature is None and not x.is_state and x.value.size
            buffers.append(_table("Buffer", data=np.frombuffer(x.value.tobytes(), np.uint8) if is_constant else None))
            how = x.quantization()
            fields = {"shape": x.value.shape, "shape_signature": signature, "has_rank": True, "quantization": how}
            fields |= {"type": getattr(schema.TensorType, x.value.dtype.name.upper()), "is_variable": x.is_state}
            tensors.append(_table("Tensor", name=name or f"t{len(tensors)}", buffer=len(buffers) - 1, **fields))
            return len(tensors) - 1

        operands = self._operands()
        read = [added(x, *([[-1 if n is None else n for n in y.shape], y.name] if y else [])) for x, y in operands]
        params = [name for name, given in self._row.arguments.items() if isinstance(given, Param)]
        is_open = self._form.is_open or self._form.at_run_time(*params) or self._row.sized_by_data
        written = [added(x, [-1 if is_open else size for size in x.value.shape]) for x in results]
        inner = [added(x) for x in self._first.resolve(self._row.intermediates)]
        operator = _table("Operator", inputs=read, outputs=written, intermediates=inner, **self._options())
        fed = [index for index, (_, spec) in zip(read, operands, strict=True) if spec]
        graph = _table("SubGraph", name="main", tensors=tensors, inputs=fed, outputs=written, operators=[operator])
        number = getattr(schema.BuiltinOperator, self._row.kind, schema.BuiltinOperator.CUSTOM)
        code = _table("OperatorCode", builtin_code=number, deprecated_builtin_code=min(number, 127))
        code.customCode = self._row.kind if number == schema.BuiltinOperator.CUSTOM else None
        code.version = self._row.version
        model = _table("Model", version=3, operator_codes=[code], subgraphs=[graph], buffers=buffers)
        return bytes(flatbuffer_utils.convert_object_to_bytearray(model))

    def _chosen_options(self):
        return {name: x for name, x in self._arguments.items() if name in self._row.fields}

    def _options(self):
        if self._row.custom:
            return {"custom_options": list(self._custom_options())}
        if self._row.table is None:
            return {}
        options = self._chosen_options()
        for name, x in options.items():
            if isinstance(x, str):
                options[name] = getattr(_ENUMS.get(name, schema.TensorType), x.upper())
        table = self._row.table
        return {
            "builtin_options_type": getattr(schema.BuiltinOptions, table),
            "builtin_options": _table(table, **options),
        }

    def _custom_options(self):
        options = self._chosen_options()
        if self._row.custom == "struct":
            return np.array([*options.values(), *[0] * 4], "<i4").tobytes()
        return bytes(flexbuffers.Dumps(options))


class LiteRow(Row):
    """
    call: a TensorFlow function, for TFLiteConverter to write the file
    table: the name of the options, where it is not the operator's
    custom: for a custom operator, whether its `options` are stored as a "map" or as a "struct"
    gives: the types of the results, which may be names of choices such as T
    span: the real values of a quantised result
    steps: by how much a quantised result may differ
    sized_by_data: whether the results' sizes depend on values
    """

    drawing = LiteDrawing

    def __init__(
        self, operators, /, *, types=TYPES, table=None, custom=None, options=(), gives="T", span=DATA_SPAN, steps=1,
        sized_by_data=False, intermediates=(), version=1, **others,
    ):  # fmt: skip
        options = dict(options)
        super().__init__(" ".join(f"TFL_{name}" for name in operators.split()), **others, **options)
        self.custom_fields = list(options)
        self._candidates, self._table, self.custom, self.gives, self.span = types, table, custom, gives, span
        self.steps, self.sized_by_data, self.intermediates, self.version = steps, sized_by_data, intermediates, version

    @property
    def kind(self):
        return self.operations[0].removeprefix("TFL_")

    @property
    def table(self):
        wanted = f"{self._table or self.kind.replace('_', '')}Options".upper()
        return next((name for name in vars(schema.BuiltinOptions) if name.upper() == wanted), None)

    @property
    def fields(self):
        """The keywords that are options."""
        if self.custom:
            return self.custom_fields
        known = vars(getattr(schema, f"{self.table}T")()) if self.table else ()
        return [name for name in self.arguments if _camel(name) in known]

    @property
    def types(self):
        return {"T": _accepted(self)}

    @types.setter
    def types(self, _):
        """They are found by trying."""


@functools.cache
def _accepted(row):
    def is_accepted(name):
        trial = Row.__new__(Row)
        vars(trial).update(vars(row), types={"T": name})
        choices, rng = factors(trial), np.random.default_rng(0)
        for attempt in range(4):
            form = Form({key: x[rng.integers(len(x)) if attempt else 0] for key, x in choices.items()})
            try:
                return bool(LiteDrawing(row, form, rng).feed("ordinary"))
            except ValueError:
                continue
        return False

    first, *others = row._candidates.split()
    return " ".join([first, *filter(is_accepted, others)])


def _camel(name):
    return re.sub("_(.)", lambda match: match[1].upper(), name)


def _table(kind, /, **fields):
    table = getattr(schema, f"{kind}T")()
    vars(table).update({_camel(name): value for name, value in fields.items()})
    return table
