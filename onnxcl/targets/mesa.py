"""Mesa's driver, rusticl, for many makers' GPUs."""

from dataclasses import replace

from onnxcl.targets.family import Description, Family, Traits


class Mesa(Family):
    def includes(self, device: Description) -> bool:
        return "rusticl" in device.platform

    def amend(self, traits: Traits, device: Description) -> Traits:
        target = replace(traits.target, has_lean_library=False, obeys_unroll=False, spills_in_functions=True)
        return replace(traits, target=target)
