"""`onnxcl serve`."""

import ipaddress
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Annotated

import typer

from onnxcl.cli import options
from onnxcl.cli.options import option
from onnxcl.cli.terminal import notify, show
from onnxcl.errors import InputError, UnsupportedError
from onnxcl.keyword_groups import ungrouped


@ungrouped
def serve(
    models: Annotated[
        list[Path], typer.Argument(metavar="MODEL...", help="The models. Each is named by its file's stem.")
    ],
    host: Annotated[str, option("--host", "ADDRESS", "Where to listen. 0.0.0.0 is every network.")] = "127.0.0.1",
    port: Annotated[int, option("--port", "N", "0 takes a free one.", min=0, max=65535)] = 8000,
    token: Annotated[str | None, option("--token", "TEXT", "A bearer token to ask for; else ONNXCL_TOKEN.")] = None,
    max_batch: Annotated[
        list[str] | None,
        option(
            "--max-batch",
            "[NAME=]N",
            "Join requests into batches of up to N rows. Only for models whose rows are independent. Repeatable.",
        ),
    ] = None,
    max_wait: Annotated[
        int, option("--max-wait", "MS", "How long to wait for a batch to fill.", min=0, max=60_000)
    ] = 0,
    max_queue: Annotated[int, option("--max-queue", "N", "Requests that wait for each model.", min=1)] = 128,
    max_body: Annotated[int, option("--max-body", "MB", "The size of a request.", min=1, max=2**20)] = 64,
    *,
    session: options.Session,
) -> None:
    """Serve models over HTTP, by the Open Inference Protocol."""
    from onnxcl.inference.session import InferenceSession

    try:
        from onnxcl.bridges.serve.app import Limits, Service
        from onnxcl.bridges.serve.listener import bind, serve_on
    except ModuleNotFoundError as error:
        raise UnsupportedError(f"Serving needs {error.name}. Install it with: pip install 'onnxcl[serve]'") from None

    paths = _by_name(models)
    limits = Limits(max_body * 2**20, max_queue, _batch_rows(max_batch or [], paths), max_wait / 1000)
    token = os.environ.get("ONNXCL_TOKEN") if token is None else token
    # An empty one is most likely a variable that a script failed to set, and must not open the server.
    if token is not None and not re.fullmatch(r"[!-~]+", token):
        raise InputError("The token must be ASCII without spaces, and not empty. Check --token and ONNXCL_TOKEN.")
    with bind(host, port) as listener:
        if token is None and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            notify(f"warning: Anyone who can reach {host} can use these models. Set ONNXCL_TOKEN to ask for a token.")
        keywords = session.keywords()
        sessions = {name: InferenceSession(options.onnx_path(path), **keywords) for name, path in paths.items()}
        service = Service(sessions, limits, token)
        notify(f"Serving {', '.join(sessions)} on {next(iter(sessions.values())).device.name}.")
        serve_on(listener, service.app, max_queue * len(sessions), show)
    if not service.close():
        os._exit(0)  # nobody waits for that work, and Python's usual exit would unload the driver under it


def _by_name(models: list[Path]) -> dict[str, Path]:
    paths: dict[str, Path] = {}
    for path in models:
        name = path.stem or path.resolve().stem
        if name in paths:
            raise InputError(f"'{paths[name]}' and '{path}' would both be served as {name!r}. Rename one of them.")
        paths[name] = path
    return paths


def _batch_rows(texts: list[str], names: Collection[str]) -> dict[str, int]:
    given = {}
    for text in texts:
        name, _, rows = text.rpartition("=")
        if not rows.isdecimal() or int(rows) < 1:
            raise InputError(f"--max-batch takes a number of rows, such as 8 or resnet=8, not {text!r}.")
        if name and name not in names:
            raise InputError(f"--max-batch names {name!r}, but the models are: {', '.join(names)}.")
        given[name] = int(rows)
    return {name: given.get(name, given.get("", 1)) for name in names}
