"""`onnxcl cache`."""

from typing import Annotated

import typer

from onnxcl.cli import options
from onnxcl.cli.terminal import show, show_json


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Delete everything but the results of `onnxcl tune`.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show what the cache holds, or clear it."""
    from onnxcl.storage.cache import KINDS, cache_directory, entries, size_limit, trim
    from onnxcl.storage.origins import sweep

    folder, limit = cache_directory(), size_limit()
    sweep()
    if clear:
        trim(0)
    sizes = {kind: [entry.size for entry in entries(kind)] for kind in KINDS}
    total, tuned = sum(map(sum, sizes.values())), len(list(folder.glob("tuning/*.json")))
    if as_json:
        kinds = {kind: {"files": len(found), "bytes": sum(found)} for kind, found in sizes.items()}
        show_json({"folder": str(folder), "bytes": total, "limit_bytes": limit, "kinds": kinds, "tuned_devices": tuned})
        return
    rows = [f"  {kind:9}{len(found):7,} files {sum(found) / 1e6:10,.1f} MB" for kind, found in sizes.items() if found]
    if tuned:
        rows.append(f"Tuning results for {tuned} device(s) are kept. To drop them, delete {folder / 'tuning'}.")
    show("\n".join([f"{folder}: {total / 1e6:,.1f} MB, with a limit of {limit / 1e6:,.0f} MB", *rows]))
