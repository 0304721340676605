"""A simulator, and a driver that silently cuts long loops short. They are used only when asked for."""

from dataclasses import replace

from onnxcl.targets.family import Description, Family, Traits


class Emulators(Family):
    def includes(self, device: Description) -> bool:
        return any(name in device.name.lower() for name in ("oclgrind", "llvmpipe"))

    def amend(self, traits: Traits, device: Description) -> Traits:
        target = replace(traits.target, backend="gpu", is_processor=False, splits_launches=False)
        return replace(traits, kind="emulator", target=target)
