"""All that is known of makers, their chips and their drivers. The rest of the code asks for a capability.

A new chip or driver is a file here with a subclass of `Family`, which is found without being listed.
"""

import importlib
import pkgutil
from functools import cache

from onnxcl.plan.features import MatrixInstruction
from onnxcl.plan.target import MatrixUnit
from onnxcl.targets.family import Description, Family, Traits
from onnxcl.targets.standard import standard_traits


@cache
def families() -> list[Family]:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return [family() for family in Family.__subclasses__()]


def traits_of(device: Description) -> Traits:
    """What OpenCL promises, as amended by each family that the device or its driver belongs to."""
    traits = standard_traits(device)
    for family in families():
        if family.includes(device):
            traits = family.amend(traits, device)
    return traits


def units_named(names: frozenset[str]) -> tuple[MatrixUnit, ...]:
    return tuple(unit for family in families() for unit in family.units if unit.name in names)


def emulated_instruction(names: frozenset[str]) -> MatrixInstruction | None:
    """The plain twin of an instruction, if one of `names` is "emulated" and then the instruction's."""
    known = (row for family in families() for row in family.instructions)
    return next((row._replace(is_emulated=True) for row in known if f"emulated {row.name}" in names), None)
