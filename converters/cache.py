"""Exports kept on disk, so that running the same saved model again needs no TensorFlow."""

import atexit
import contextlib
import hashlib
import shutil
import tempfile
from pathlib import Path

from onnxcl.converters.api import convert
from onnxcl.converters.files import write_atomically
from onnxcl.converters.formats import SavedSource, identify
from onnxcl.errors import ConversionError


def cached_export(path: str | Path, cache_dir: Path) -> Path:
    """The path of the model's ONNX export, which is made unless `cache_dir` holds an intact one.

    If the cache cannot be written, the export is a temporary file that lasts until the process ends.
    """
    source = identify(Path(path))
    entry = cache_dir / f"{_key(source)}.onnx"
    checksum = entry.with_suffix(".sha256")
    with contextlib.suppress(OSError):
        # A damaged weight would still parse, so only a checksum can tell.
        if checksum.read_bytes() == _digest(entry):
            return entry

    content = convert(source.path).SerializeToString()
    try:
        cache_dir.mkdir(parents=True, exist_ok=True)
        write_atomically(entry, content)
        write_atomically(checksum, hashlib.sha256(content).hexdigest().encode())
    except (OSError, ConversionError):
        folder = tempfile.mkdtemp(prefix="onnxcl-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        entry = Path(folder) / entry.name
        write_atomically(entry, content)
    return entry


def _key(source: SavedSource) -> str:
    # The converter's own text is its version: nobody has to remember to raise a number.
    converter = sorted(Path(__file__).parent.rglob("*.py"))
    key = hashlib.sha256()
    try:
        for file in (*converter, *_model_files(source)):
            key.update(_digest(file))
    except OSError as error:
        raise ConversionError(f"Cannot read '{error.filename}': {error.strerror}. Check its permissions.") from error
    return key.hexdigest()[:32]


def _model_files(source: SavedSource) -> list[Path]:
    if source.format != "saved_model":
        return [source.path]
    # Not the whole folder, which may also hold logs, data or this very cache.
    patterns = ("saved_model.pb*", "variables/**/*", "assets/**/*")
    return [file for pattern in patterns for file in sorted(source.path.glob(pattern)) if file.is_file()]


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode()
