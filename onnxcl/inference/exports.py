"""Exports kept in the cache, so that running the same saved model again needs no TensorFlow."""

import atexit
import contextlib
import hashlib
import json
import shutil
import sys
import tempfile
import warnings
from dataclasses import asdict
from pathlib import Path

from onnxcl import converters
from onnxcl.converters.api import STATE_IS_LOST, convert_with, loses_state
from onnxcl.converters.dependencies import Dependencies, watching
from onnxcl.converters.formats import SavedSource, identify
from onnxcl.converters.settings import Settings, current_settings
from onnxcl.errors import ConversionError
from onnxcl.storage import cache, origins
from onnxcl.storage.writing import write_file


def cached_export(path: str | Path) -> Path:
    """The path of the model's ONNX export, which is made unless the cache holds an intact and current one.

    If the cache cannot be written, the export is a temporary file that lasts until the process ends.
    """
    source, settings = identify(Path(path)), current_settings()
    settings.check(source.format)
    files = _model_files(source)
    owner = _digest(files)
    origins.claim_for_files(owner, files[0], files[1:])
    key = _key(settings)
    if record := cache.load("exports", key, owner):
        digest, dependencies, is_state_lost = json.loads(record)
        with contextlib.suppress(OSError):
            # A damaged weight would still parse, so only a checksum can tell.
            entry = _entry(digest, owner)
            if cache.file_digest(entry) == digest and Dependencies(**dependencies).hold():
                if is_state_lost:
                    warnings.warn(STATE_IS_LOST, stacklevel=2)
                return entry

    with watching() as found:
        model = convert_with(settings, source.path)
    content = model.SerializeToString()
    for file in files:  # the owner stands for them, wherever they lie
        found.files.pop(str(file.absolute()), None)
    digest = hashlib.sha256(content).hexdigest()
    entry = _entry(digest, owner)
    try:
        with cache.new_entry(entry) as written:
            written.write(content)
    except OSError:
        return _temporary(content)
    if _digest(files) == owner:  # the model has not changed meanwhile
        cache.store("exports", key, json.dumps([digest, asdict(found), loses_state(model)]).encode(), owner)
    return entry if entry.exists() else _temporary(content)  # it may be larger than the cache's limit


def _entry(digest: str, owner: str) -> Path:
    return cache.entry_path("exports", digest, owner).with_suffix(".onnx")


def _temporary(content: bytes) -> Path:
    try:
        folder = tempfile.mkdtemp(prefix="onnxcl-")
    except OSError as error:
        raise ConversionError(
            f"Neither '{cache.cache_directory()}' nor a temporary folder takes the export. "
            "Make room, or set ONNXCL_CACHE_DIR."
        ) from error
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    path = Path(folder) / "export.onnx"
    write_file(path, content, ConversionError)
    return path


def _key(settings: Settings) -> str:
    # The converter's own text is its version: nobody has to remember to raise a number.
    converter = [file.read_bytes() for file in sorted(Path(converters.__file__).parent.rglob("*.py"))]
    # The user's code finds its modules and files from these.
    runs_code = settings.custom_objects is not None or not settings.safe_mode
    places = (Path.cwd(), sys.path) if runs_code else ()
    return f"{settings} {places} {_digest(settings.files())} {hashlib.sha256(b''.join(converter)).hexdigest()}"


def _model_files(source: SavedSource) -> list[Path]:
    if source.format != "saved_model":
        return [source.path]
    # Not the whole folder, which may also hold logs, data or this very cache.
    patterns = ("saved_model.pb*", "variables/**/*", "assets/**/*")
    return [file for pattern in patterns for file in sorted(source.path.glob(pattern)) if file.is_file()]


def _digest(files: list[Path]) -> str:
    try:
        return cache.short(" ".join(map(cache.file_digest, files)))
    except OSError as error:
        raise ConversionError(f"Cannot read '{error.filename}': {error.strerror}. Check its permissions.") from error
