"""Prints constraints for pip that pin each dependency in pyproject.toml to its lower bound.

Bounds that cannot be installed together are then an error, where a resolver would quietly take a later release.
"""

import re
import tomllib
from pathlib import Path

settings = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
build, project = settings["build-system"], settings["project"]
for requirements in (build["requires"], project["dependencies"], *project["optional-dependencies"].values()):
    for requirement in requirements:
        if bound := re.match(r"([\w.-]+)[^;]*>= *([\w.]+)[^;]*(;.*)?", requirement):
            print(f"{bound[1]}=={bound[2]}{bound[3] or ''}")
