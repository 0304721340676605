"""Writing an export so that nobody ever sees half of it."""

import contextlib
import uuid
from pathlib import Path

from onnxcl.errors import ConversionError


def check_destination(path: Path) -> None:
    """Refuse a hopeless destination now, not after a minute of converting."""
    if path.is_dir():
        raise ConversionError(f"Cannot write '{path}': it is a folder. Name a file, such as '{path / 'model.onnx'}'.")
    if not path.parent.is_dir():
        raise ConversionError(f"Cannot write '{path}': the folder '{path.parent}' does not exist. Create it first.")


def write_atomically(path: Path, content: bytes) -> None:
    # Not tempfile: its files are private, whereas an export should get the user's usual permissions.
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    except OSError as error:
        raise ConversionError(f"Cannot write '{path}': {error.strerror}. Choose another place.") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
