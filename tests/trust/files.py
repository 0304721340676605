"""Mutants of the files that onnxcl reads. Half of those that have checksums are forged, so that the checksums hold."""

import gzip
import hashlib
import io
import json
import struct
import tempfile
from functools import cache
from pathlib import Path
from random import Random

import numpy as np
import onnx
import safetensors
import safetensors.numpy
from PIL import Image

import onnxcl
from onnxcl.data.inputs import read_inputs
from onnxcl.data.labels import read_labels
from onnxcl.importer.model import Model
from onnxcl.storage.container import Container, write_container
from onnxcl.training.checkpoint import _checksum
from tests.inference.services import answer, dense, rows, weights
from tests.support import assert_close, open_session
from tests.training.small_models import Interrupt, assert_same_weights, classifier, fail, new_trainer, points
from tests.trust.mutants import damaged, edited

_HEADER = struct.Struct("<8sQQQ32s")
_TYPES = ("f", "i", "u1", "?", "U3", "S3", "c8", "M8[s]")
W, X = weights(48), rows(4, 48)


@cache
def folder():
    """Of this worker. It lies in the cache's, which is removed after the sweep."""
    (parent := onnxcl.storage.cache.cache_directory()).mkdir(exist_ok=True)
    return Path(tempfile.mkdtemp(dir=parent))


def written(name, content):
    (path := folder() / name).unlink(missing_ok=True)
    path.write_bytes(content)
    return path


@cache
def _saved():
    session = open_session(dense(W))
    session.run(None, {"x": X})
    session.save(path := folder() / "whole.onnxcl")
    return path.read_bytes()


def open_saved(number):
    """A forgery gets the name of a model. Under its own name it would be native code, which nothing can vouch for."""
    random, whole = Random(number), _saved()
    if number % 2:
        magic, version, offset, _, _ = _HEADER.unpack_from(whole)
        index = json.dumps(edited(json.loads(whole[offset:]), random)).encode()
        header = _HEADER.pack(magic, version, offset, len(index), hashlib.sha256(index).digest())
        path = written("forged.onnx", header + whole[_HEADER.size : offset] + index)
        if number % 4 == 1:
            saved = Container(whole)
            blocks = {name: saved.read(name).tobytes() for name in saved._blocks}
            blocks = {name: x if name.startswith("#") else damaged(x, random) for name, x in blocks.items()}
            with path.open("wb") as file:
                write_container(file, blocks.items(), saved.contents)
            onnxcl.InferenceSession(path, fallback="allow").run(None, {"x": X})
            return "a result of the changed model", ""
    else:
        path = written("damaged.onnxcl", damaged(whole, random))
    assert_close(open_session(path).run(None, {"x": X}), answer(X, W))
    return "the right result", ""


def _fit(trainer, path, *callbacks):
    x, y = points(24)
    callbacks = [onnxcl.EarlyStopping("loss", patience=9, restore_best_weights=True), *callbacks]
    trainer.fit(x, y, batch_size=12, epochs=2, verbose=0, checkpoint=path, callbacks=callbacks)
    return trainer.weights()


@cache
def _checkpoint():
    """One from the middle of an epoch, a trainer, and the weights that the run ends with."""
    trainer, path = new_trainer(), folder() / "whole.safetensors"
    try:
        _fit(trainer, path, Interrupt("on_train_batch_end", 3, fail))
    except RuntimeError:
        return path.read_bytes(), trainer, _fit(trainer, path)
    raise AssertionError("the run was not interrupted")


def resume(number):
    random, (whole, trainer, expected) = Random(number), _checkpoint()
    path = written("run.safetensors", whole if number % 2 else damaged(whole, random))
    if number % 2:
        with safetensors.safe_open(path, "np") as file:
            header, arrays = file.metadata(), safetensors.numpy.load(whole)
        header["state"] = json.dumps(edited(json.loads(header["state"]), random))
        written(path.name, safetensors.numpy.save(arrays, header | {"crc32": _checksum(header["state"], arrays)}))
    trainer.learning_rate = 0.01
    final = _fit(trainer, path)
    if number % 2:
        return "a run from the changed state", ""
    assert_same_weights(final, expected)
    return "the right result", ""


@cache
def _data():
    pixels = np.random.default_rng(0).integers(256, size=(6, 4, 4, 3), dtype=np.uint8)
    x, y, exif = pixels[:1].astype(np.float32), np.arange(6, dtype=np.uint8) % 3, Image.Exif()
    exif[0x0112] = 6

    def made(write):
        write(file := io.BytesIO())
        return file.getvalue()

    def picture(kind, mode):
        return made(lambda file: Image.fromarray(pixels[0]).convert(mode).save(file, kind, exif=exif.tobytes()))

    idx = b"\0\0\x08\x03" + struct.pack(">3I", 6, 4, 4) + pixels[..., 0].tobytes()
    written("labels-idx1", b"\0\0\x08\x01" + struct.pack(">I", 6) + y.tobytes())
    kinds = {"png": "RGBA", "jpeg": "RGB", "gif": "P", "tiff": "RGB", "bmp": "P", "webp": "RGB", "ppm": "L"}
    return {
        **{f"x.{kind}": picture(kind, mode) for kind, mode in kinds.items()},
        "x.npy": made(lambda file: np.save(file, x)),
        "x.npz": made(lambda file: np.savez_compressed(file, x=x)),
        "x.pb": onnx.numpy_helper.from_array(x).SerializeToString(),
        "names.txt": "cat\ncafé\ndog\n".encode("utf-16"),
        "set.npz": made(lambda file: np.savez(file, x=pixels, y=y, classes=["a", "b", "c"])),
        "set of other arrays.npz": {"x": pixels, "y": y, "classes": np.array(["a", "b", "c"])},
        "images-idx3": idx,
        "images-idx3.gz": gzip.compress(idx, mtime=0),
    }


@cache
def _readers():
    return Model(classifier((4, 4, 3))), new_trainer(shape=(4, 4, 3))


def read_data(number):
    random, (model, trainer) = Random(number), _readers()
    name, content = random.choice(list(_data().items()))
    if isinstance(content, dict):
        key = random.choice(list(content))
        shape = [random.choice((0, 1, 3, 4, 6, 6)) for _ in range(random.randrange(6))]
        x = np.resize(content[key], shape if random.random() < 0.5 else content[key].shape)
        if key != "classes":
            x = (x * random.choice((1, 1, -1.0, 0.5, np.nan))).astype(random.choice(_TYPES))
        np.savez(path := folder() / name, **content | {key: x})
    else:
        path = written(name, damaged(content, random))
    if name.startswith("x."):
        list(read_inputs(model, [str(path)], {}, "raw").batches())
    elif name == "names.txt":
        read_labels(path, 3)
    else:
        data = onnxcl.load_dataset(path, trainer, preprocess="raw")
        trainer.evaluate(data.x, data.y)
    return "read", ""
