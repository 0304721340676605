"""The table of the sweep, in a file for each family. `rows.py` explains its notation."""

import importlib
import pkgutil

FAMILIES = {
    family.name: importlib.import_module(f"{__name__}.{family.name}").ROWS for family in pkgutil.iter_modules(__path__)
}
ROWS = [single for rows in FAMILIES.values() for row in rows for single in row.each()]
