"""Files as people save them, read into a model's inputs."""

import pickle
import re
import struct
from itertools import product
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from PIL import Image, ImageOps

from onnxcl import InputError
from onnxcl.data.inputs import read_inputs
from onnxcl.data.labels import read_labels
from onnxcl.data.tensor_files import write_tensors
from onnxcl.importer.model import Model

GREY = np.array([[0, 50, 100, 150, 200], [250, 10, 20, 30, 40]], np.uint8)
COLOUR = np.stack([GREY, GREY // 2, 255 - GREY], axis=-1)
A, B = np.float32([1, 2]), np.float32([3, 4])


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(*sources, inputs, shapes=None, preprocess=None, recorded="raw", code=onnx.TensorProto.FLOAT):
    values = [onnx.helper.make_tensor_value_info(name, code, shape) for name, shape in inputs.items()]
    proto = onnx.helper.make_model(onnx.helper.make_graph([], "g", values, values))
    onnx.helper.set_model_props(proto, {"onnxcl.preprocess": recorded} if recorded else {})
    return read_inputs(Model(proto), sources, shapes or {}, preprocess)


def pixels(path, shape=(1, 2, 5, 3), **options):
    return next(read(path, inputs={"x": shape}, **options).batches()).feed["x"]


def save_rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown turned clockwise
    Image.fromarray(np.rot90(COLOUR)).save(path, exif=exif)


@pytest.mark.parametrize(
    ("name", "save", "expected"),
    [
        ("café au lait.PNG", lambda p: Image.fromarray(COLOUR).save(p), COLOUR),
        ("x=1.bmp", lambda p: Image.fromarray(COLOUR).save(p), COLOUR),
        ("misnamed.jpg", lambda p: Image.fromarray(COLOUR).save(p, "PNG"), COLOUR),
        ("palette.gif", lambda p: Image.fromarray(COLOUR).quantize().save(p), COLOUR),
        ("alpha.png", lambda p: Image.fromarray(COLOUR).convert("RGBA").save(p), COLOUR),
        ("clear.png", lambda p: Image.new("RGBA", (5, 2), (9, 9, 9, 0)).save(p), 255),
        ("clear.gif", lambda p: Image.new("P", (5, 2)).save(p, transparency=0), 255),
        ("print.tif", lambda p: Image.fromarray(COLOUR).convert("CMYK").save(p), COLOUR),
        ("grey.png", lambda p: Image.fromarray(GREY).save(p), GREY[..., None]),
        ("deep.png", lambda p: Image.fromarray(GREY * np.uint16(257)).save(p), GREY[..., None]),
        ("deep.pgm", lambda p: Image.fromarray(GREY * np.uint16(257)).save(p), GREY[..., None]),
        ("deep.tif", lambda p: Image.fromarray(GREY * np.uint16(257)).save(p), GREY[..., None]),
        ("big-endian.tif", lambda p: Image.fromarray((GREY * np.uint16(257)).astype(">u2")).save(p), GREY[..., None]),
        ("phone.png", save_rotated, COLOUR),
        ("phone.tif", save_rotated, COLOUR),
    ],
)
def test_an_image_reads_as_a_viewer_shows_it(name, save, expected):
    save(name)
    np.testing.assert_array_equal(pixels(name), np.broadcast_to(expected, (1, 2, 5, 3)))


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (("n", 3, 2, 5), COLOUR.transpose(2, 0, 1)[None]),
        (("n", "num_channels", "h", "w"), COLOUR.transpose(2, 0, 1)[None]),
        (("n", "h", "w", 3), COLOUR[None]),
        ((2, 5, 3), COLOUR),
        ((3, 2, 5), COLOUR.transpose(2, 0, 1)),
        (("n", 2, 5), np.rint(COLOUR @ [0.299, 0.587, 0.114])[None]),
    ],
)
def test_an_image_takes_the_models_layout(shape, expected):
    Image.fromarray(COLOUR).save("a.png")
    np.testing.assert_array_equal(pixels("a.png", shape), expected.astype(np.float32), strict=True)


def test_an_image_is_resized_to_the_model_or_to_the_shape_given():
    Image.new("RGB", (40, 30), (1, 2, 3)).save("a.png")
    np.testing.assert_array_equal(pixels("a.png", (1, 6, 8, 3)), np.broadcast_to([1, 2, 3], (1, 6, 8, 3)))
    assert pixels("a.png", [None] * 4, shapes={"x": (1, 3, 7, 9)}).shape == (1, 3, 7, 9)


@pytest.mark.parametrize("mode", ["tf", "caffe", "torch"])
def test_preprocessing_is_that_of_keras(mode):
    from keras.applications.imagenet_utils import preprocess_input

    Image.fromarray(COLOUR).save("a.png")
    expected = preprocess_input(COLOUR[None].astype(np.float32), mode=mode)
    np.testing.assert_allclose(pixels("a.png", preprocess=mode), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "largest", "said"),
    [
        ({"recorded": "unit"}, 1, "unit .* metadata"),
        ({"recorded": "unit", "preprocess": "raw"}, 255, "raw .* as asked"),
    ],
)
def test_the_flag_overrides_the_metadata_and_the_choice_is_told(options, largest, said):
    Image.fromarray(COLOUR).save("a.png")
    inputs = read("a.png", inputs={"x": (1, 2, 5, 3)}, **options)
    assert next(inputs.batches()).feed["x"].max() == largest
    assert re.search(said, inputs.notices[0])


def test_bytes_cannot_be_scaled():
    Image.fromarray(COLOUR).save("a.png")
    with pytest.raises(InputError, match="--preprocess raw"):
        pixels("a.png", preprocess="unit", code=onnx.TensorProto.UINT8)


@pytest.mark.parametrize(
    "sources",
    [
        ["a.NPY", "b.pb"],
        ["b=1=b.pb", "a.NPY"],
        ["named.pb", "a=a.NPY"],
        ["both.npz"],
        ["ordered.npz"],
        ["a=both.npz", "b=1=lr=0.1 é.npy"],
        ["a.NPY", "lr=0.1 é.npy"],
    ],
)
def test_files_find_their_inputs_by_name_or_in_order(sources):
    with open("a.NPY", "wb") as file:  # noqa: PTH123
        np.save(file, A)
    np.save("lr=0.1 é.npy", B)
    onnx.save_tensor(onnx.numpy_helper.from_array(B), "b.pb")
    onnx.save_tensor(onnx.numpy_helper.from_array(B, "b=1"), "named.pb")
    np.savez("both.npz", **{"b=1": B, "a": A})
    np.savez("ordered.npz", A, B)
    np.testing.assert_equal(read(*sources, inputs={"a": [2], "b=1": [2]}).arrays, {"a": A, "b=1": B})


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.pb", "a.jpg"])
@pytest.mark.parametrize("content", [b"", b"hello", b"PK\x03\x04", b"\x93NUMPY\x01\x00", pickle.dumps(A)])
def test_a_damaged_file_is_named(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=name):
        pixels(name)


def test_objects_are_never_unpickled():
    np.save("a.npy", np.array([{}], object))
    with pytest.raises(InputError, match="Python objects"):
        pixels("a.npy")


def test_outputs_of_any_name_and_type_can_be_loaded_by_numpy_alone(tmp_path):
    outputs = {"file": A, "a/b:0": np.array(["é"], object), "half": A.astype(ml_dtypes.bfloat16), "s": [A, B]}
    write_tensors(tmp_path / "out.NPZ", outputs)
    with np.load("out.NPZ") as stored:
        np.testing.assert_equal(dict(stored), {"file": A, "a/b:0": np.array(["é"]), "half": A, "s.0": A, "s.1": B})
    assert [path.name for path in tmp_path.iterdir()] == ["out.NPZ"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("text", ["cat\ncafé", "cat\r\ncafé\r\n\r\n", "cat \rcafé\r", "\ncat\n\ncafé\n \n"])
def test_labels_read_alike_however_they_were_saved(text, encoding, tmp_path):
    (tmp_path / "labels").write_bytes(text.encode(encoding))
    assert read_labels(tmp_path / "labels", 2) == ["cat", "café"]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("café\r\ncat", "cp1252"), *product(["cat\r\ndog", "кот\r\nпес"], ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])],
)
def test_labels_in_another_encoding_are_refused_and_never_misread(text, encoding, tmp_path):
    (tmp_path / "labels").write_bytes(text.encode(encoding))
    with pytest.raises(InputError, match=r"UTF-16.*Save it as UTF-8"):
        read_labels(tmp_path / "labels", 2)


def test_spaces_in_a_label_are_plain_ones(tmp_path):
    (tmp_path / "labels").write_bytes("sea\xa0lion\nn01\ttench\n".encode())
    assert read_labels(tmp_path / "labels", 2) == ["sea lion", "n01 tench"]


def test_labels_that_would_shift_the_answers_are_refused(tmp_path):
    (tmp_path / "labels").write_text("background\ncat\ndog\n")
    with pytest.raises(InputError, match="3 labels, but the model has 2"):
        read_labels(tmp_path / "labels", 2)


def tiff(data, bits, *, white_is_zero=False, signed=False, orientation=1):
    """Of GREY's size, and without compression."""
    tags = {256: 5, 257: 2, 258: bits, 259: 1, 262: int(not white_is_zero), 273: 8, 274: orientation}
    tags |= {277: 1, 278: 2, 279: len(data), 339: 1 + signed}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    Path("a.tif").write_bytes(b"II*\0" + struct.pack("<I", 8 + len(data)) + data + directory)
    return "a.tif"


@pytest.mark.parametrize("stored", [GREY, GREY.astype("<u2") * 257], ids=["8 bits", "16 bits"])
def test_a_tiff_has_its_own_orientation(stored):
    path = tiff(stored.tobytes(), 8 * stored.itemsize, orientation=6)
    np.testing.assert_array_equal(pixels(path, (1, 5, 2, 1))[0, ..., 0], np.rot90(GREY, -1))


def test_every_16_bit_grey_is_rounded_to_the_nearest_byte():
    shades = np.arange(2**16, dtype=np.uint16).reshape(256, 256)
    Image.fromarray(shades).save("a.png")
    np.testing.assert_array_equal(pixels("a.png", (1, 256, 256, 1))[0, ..., 0], np.rint(shades / 257))


@pytest.mark.parametrize(
    ("bits", "options"), [(12, {}), (16, {"white_is_zero": True}), (16, {"signed": True}), (32, {"signed": True})]
)
def test_a_tiff_with_another_range_is_refused(bits, options):
    with pytest.raises(InputError, match=r"range is unknown.*PNG"):
        pixels(tiff(bytes(40), bits, **options))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_that_of_pillow(orientation):
    (exif := Image.Exif())[274] = orientation
    Image.fromarray(COLOUR).save("a.png", exif=exif)
    with Image.open("a.png") as stored:
        np.testing.assert_array_equal(pixels("a.png", (1, None, None, 3))[0], ImageOps.exif_transpose(stored))


def test_a_transparent_grey_of_16_bits_is_refused():
    Image.fromarray(GREY.astype(np.uint16) * 257).save("a.png", transparency=50 * 257)
    with pytest.raises(InputError, match=r"transparent shade.*8 bits"):
        pixels("a.png")


def test_a_phone_photo_is_turned_upright():
    (exif := Image.Exif()).update({271: "Maker", 274: 6, 282: 72.0, 296: 2})
    Image.fromarray(GREY).save("a.jpg", exif=exif, quality=100)
    np.testing.assert_allclose(pixels("a.jpg", (1, None, None, 1))[0, ..., 0], np.rot90(GREY, -1), atol=3)


@pytest.mark.parametrize("tag", [(282, 2, 3, b"72"), (296, 4, 1, b"\1\1\1"), (296, 7, 4, b"abcd"), (305, 11, 1, b"1")])
def test_a_photo_that_a_damaged_tag_keeps_from_being_turned_is_refused(tag):
    exif = b"Exif\0\0II*\0\x08\0\0\0\2\0" + struct.pack("<HHIIHHI4sI", 274, 3, 1, 6, *tag, 0)
    Image.fromarray(GREY).save("a.jpg", exif=exif, quality=100)
    with pytest.raises(InputError, match=r"damaged EXIF.*Save it upright"):
        pixels("a.jpg")
