"""The choices that a row leaves to each export: its own, and those in TensorFlow's definition of the operation."""

import tensorflow as tf
from tensorflow.python.framework import kernels, op_def_registry

from tests.converters.sweep.rows import Data, Param

TYPES = "float32 int32 int64 float16 bfloat16 float64 int8 int16 uint8 uint16 uint32 uint64 bool".split()  # noqa: SIM905


def definition(row):
    return None if row.call else op_def_registry.get(row.operations[0])


def factors(row):
    """Alternatives by name. The first of each is the commonest."""
    found = _defined(row) if definition(row) else {"T": ["float32"]}
    found |= {name: names.split() for name, names in row.types.items()}
    found |= {name: list(alternatives) for name, alternatives in row.vary.items()}
    has_input = False
    for name, given in row.arguments.items():
        alternatives = given.alternatives if isinstance(given, Param) else given
        if isinstance(alternatives, tuple):
            found[name] = list(alternatives)
        first = given[0] if isinstance(given, tuple) else given
        if isinstance(first, Param):
            found[f"{name} given"] = ["constant"] if first.constant else ["constant", "at run time"]
        elif any(isinstance(part, Data) for part in tf.nest.flatten(first)):
            found[f"{name} given"] = ["at run time", "constant"] if has_input else ["at run time"]
            has_input = True
    if not has_input:
        found[next(name for name, ways in found.items() if ways == ["constant", "at run time"])] = ["at run time"]
    return found | {"sizes": ["open", "fixed", "all open"]}


def implied_attributes(operation):
    """Those that follow from the inputs."""
    return {name for x in operation.input_arg for name in (x.type_attr, x.number_attr, x.type_list_attr)}


def _defined(row):
    operation, found = definition(row), {}
    for attribute in operation.attr:
        name, allowed = attribute.name, attribute.allowed_values.list
        if name in row.arguments or name in row.types:
            continue
        if attribute.type == "type":
            found[name] = [x for x in TYPES if _has_kernel(operation, attribute, tf.as_dtype(x).as_datatype_enum)]
        elif attribute.type == "bool":
            found[name] = [attribute.default_value.b, not attribute.default_value.b]
        elif allowed.s:
            found[name] = [choice.decode() for choice in allowed.s]
        else:
            assert name in implied_attributes(operation), f"the row of {operation.name} must give {name}"
    return found


def _has_kernel(operation, attribute, code):
    allowed = attribute.allowed_values.list.type
    on_cpu = [x for x in kernels.get_registered_kernels_for_op(operation.name).kernel if x.device_type == "CPU"]
    return (not allowed or code in allowed) and any(
        all(code in rule.allowed_values.list.type for rule in kernel.constraint if rule.name == attribute.name)
        for kernel in on_cpu
    )
