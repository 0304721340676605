"""Arm's Mali, Qualcomm's Adreno and Apple's GPUs. Mesa has compiled for the last two, but none has been timed.

The best libraries for them keep at most 32 results in a work-item, and use no local memory. A Mali has none of its own.
"""

import re
from dataclasses import replace

from onnxcl.targets.family import Description, Family, Traits

_ADRENO = r"Adreno|^FD\d"
# For each pattern of names: the work-items in a sub-group, and the multipliers in a core.
_CHIPS = {
    r"Mali-(T|G(31|51|52|71|72|76)\b)": (8, 24),
    r"Mali|Immortalis": (16, 64),
    _ADRENO: (64, 256),
    r"^Apple [AM]\d": (32, 128),
}


class Mobile(Family):
    def includes(self, device: Description) -> bool:
        return device.kind == "gpu" and any(re.search(pattern, device.name) for pattern in _CHIPS)

    def amend(self, traits: Traits, device: Description) -> Traits:
        size, multipliers = next(facts for pattern, facts in _CHIPS.items() if re.search(pattern, device.name))
        costs = traits.target.gpu_costs._replace(most_sums=32, local_penalty=3)
        sub_groups = traits.claims.sub_groups
        if sub_groups is not None:
            sub_groups = sub_groups._replace(size=size)
        claims = traits.claims._replace(sub_groups=sub_groups)
        has_fma = traits.target.has_fma and not re.search(_ADRENO, device.name)
        target = replace(traits.target, gpu_costs=costs, has_fma=has_fma)
        return replace(traits, target=target, claims=claims, multipliers=multipliers)
