"""Write docs/conversions.md from the table: `python -m tests.converters.sweep.page`."""

import importlib
import textwrap
from pathlib import Path

from tests.converters.sweep import table

PAGE = Path(__file__).parents[3] / "docs" / "conversions.md"
TEXT = """\
# What converts

`python -m tests.converters.sweep.page` writes this page from the table of
[the sweep](tensorflow.md#what-is-trusted), which compares these {tensorflow} operations of TensorFlow and {lite} of
TensorFlow Lite with TensorFlow itself. Any other is refused by name.

Each converts with every attribute and real type that TensorFlow runs on a CPU, at fixed or open sizes, and runs on the
device, unless a remark says otherwise. The names are those of `tf.raw_ops`, and of TFLite's schema after `TFL_`.
"""


def render():
    names = {name for row in table.ROWS for name in row.operations}
    lite = sum(name.startswith("TFL_") for name in names)
    sections = [_section(family, rows) for family, rows in table.FAMILIES.items()]
    return "\n".join([TEXT.format(tensorflow=len(names) - lite, lite=lite), *(text for _, text in sorted(sections))])


def _section(family, rows):
    title = importlib.import_module(f"{table.__name__}.{family}").__doc__.splitlines()[0].removesuffix(".")
    remarks = {}
    for row in rows:
        for remark in _remarks(row):
            remarks.setdefault(remark, {}).update(dict.fromkeys(_subjects(row)))
    lines = [f"## {title}", "", _wrapped(", ".join(sorted({name for row in rows for name in row.operations})) + ".")]
    bullets = [_wrapped(f"- {', '.join(names)}: {remark}", "  ") for remark, names in remarks.items()]
    return (family.startswith("lite"), title), "\n".join([*lines, *([""] if bullets else []), *bullets, ""])


def _subjects(row):
    if row.call and row.label:
        return [f"{' and '.join(row.operations[:2])} ({row.label})"]
    return row.operations


def _remarks(row):
    if row.refused:
        yield f"refused with {'; '.join(row.refused)}."
    if row.fallback:
        yield f"the CPU fallback runs a part{' of some forms' if callable(row.fallback) else ''}."
    if row.note:
        yield row.note


def _wrapped(text, indent=""):
    return textwrap.fill(text, 120, subsequent_indent=indent, break_on_hyphens=False)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8", newline="\n")
