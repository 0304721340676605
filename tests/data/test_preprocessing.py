"""Where the preprocessing of an image comes from, and what it does."""

import json
import os
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from PIL import Image

from onnxcl import InputError
from onnxcl.data.inputs import read_inputs
from onnxcl.importer.model import Model

PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8))
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
CONFIG = {
    "image_processor_type": "CLIPImageProcessor",
    "size": {"shortest_edge": 16},
    "crop_size": {"height": 14, "width": 14},
    "image_mean": [0.1, 0.2, 0.3],
    "image_std": [0.5, 0.5, 0.25],
}
CROPPED = np.asarray(PHOTO.resize((24, 16), Image.Resampling.BICUBIC))[1:15, 5:19]
RESIZED = np.asarray(PHOTO.resize((14, 14), Image.Resampling.BILINEAR))


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    PHOTO.save("a.png")


def save(path="m.onnx", body="y = Relu(x)", kind="float[n,14,14,3]", metadata=None, **constants):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g({kind} x) => (float[] y) {{{body}}}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    onnx.helper.set_model_props(model, metadata or {})
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    return Path(path)


def configure(folder=".", **changes):
    Path(folder, "preprocessor_config.json").write_text(json.dumps(CONFIG | changes))


def fed(path, preprocess=None, crop=None, shapes=None):
    return next(read_inputs(Model(path), ["a.png"], shapes or {}, preprocess, crop, path).batches()).feed["x"][0]


@pytest.mark.parametrize(
    ("body", "a"),
    [
        ("y = Relu(x)", 0),
        ("y = Add(x, a)", 1),
        ("y = Mul(x, a)", 0.3),
        ("r = Relu(x) y = Div(r, a)", 255),
        ("s = Gather<axis=3>(x, reverse) y = Div(s, a)", 255),  # to BGR, or from it?
    ],
)
def test_a_model_that_shows_no_scale_asks_for_one(body, a):
    with pytest.raises(InputError, match=r"(?s)--preprocess.*unit.*torch"):
        fed(save(body=body, a=np.float32(a), reverse=[2, 1, 0]))


@pytest.mark.parametrize(
    ("body", "a", "b", "expected"),
    [
        ("y = Div(x, a)", 255, 0, RESIZED),
        ("s = Mul(x, a) y = Sub(s, b)", 1 / 127.5, 1, RESIZED),
        ("t = Transpose<perm=[0,3,1,2]>(x) s = Sub(t, a) y = Div(s, b)", 128, 128, RESIZED),
        ("s = Sub(x, a) y = Div(s, b)", MEAN * 255, DEVIATION * 255, RESIZED),
        ("y = Sub(x, a)", MEAN[::-1] * 255, 0, RESIZED[..., ::-1]),
        ("s = Sub(x, a) y = Div(s, b)", MEAN, DEVIATION, RESIZED / 255),
        ("y = Mul(x, a)", 255, 0, RESIZED / 255),
        ("s = Mul(x, a) y = Add(s, b)", 0.5, 0.5, RESIZED / 127.5 - 1),
    ],
)
def test_a_model_gets_the_pixels_that_its_own_arithmetic_expects(body, a, b, expected):
    np.testing.assert_allclose(fed(save(body=body, a=np.float32(a), b=np.float32(b))), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        ({"Image.NominalPixelRange": "Normalized_1_1"}, RESIZED / 127.5 - 1),
        ({"Image.BitmapPixelFormat": "Bgr8"}, RESIZED[..., ::-1]),
        ({"image.bitmappixelformat": "BGR8", "Image.NominalPixelRange": "Normalized_0_1"}, RESIZED[..., ::-1] / 255),
    ],
)
def test_onnxs_own_metadata_for_images_is_followed(metadata, expected):
    np.testing.assert_allclose(fed(save(metadata=metadata)), expected, atol=1e-6)


def test_a_range_that_no_mode_has_is_refused():
    with pytest.raises(InputError, match=r"16_235.*--preprocess"):
        fed(save(metadata={"Image.NominalPixelRange": "NominalRange_16_235"}))


def test_an_integer_input_gets_bytes():
    path = save(body="y = Cast<to=1>(x)", kind="uint8[n,14,14,3]")
    np.testing.assert_array_equal(fed(path), RESIZED, strict=True)
    configure()
    np.testing.assert_array_equal(fed(path), CROPPED, strict=True)


@pytest.mark.parametrize("name", ["m.onnx", "onnx/m.onnx"])
@pytest.mark.parametrize("kind", ["float[n,14,14,3]", "float[n,h,w,3]"])
def test_a_configuration_beside_the_model_gives_the_size_the_crop_and_the_scale(name, kind):
    configure()
    expected = (CROPPED / 255 - CONFIG["image_mean"]) / CONFIG["image_std"]
    np.testing.assert_allclose(fed(save(name, kind=kind)), expected, atol=1e-6)


@pytest.mark.skipif(os.name != "posix", reason="it makes links")
def test_a_configuration_is_found_along_links_as_in_the_hubs_cache():
    blob = save("blobs/1")
    Path("snapshot").mkdir()
    Path("snapshot/m.onnx").symlink_to(blob.absolute())
    Path("mine.onnx").symlink_to("snapshot/m.onnx")
    configure("snapshot", do_rescale=False, do_normalize=False)
    np.testing.assert_array_equal(fed(Path("mine.onnx")), CROPPED)


def test_a_model_that_scales_pixels_takes_only_the_crop_from_a_configuration():
    configure()
    np.testing.assert_array_equal(fed(save(body="y = Div(x, a)", a=np.float32(255))), CROPPED)


def test_metadata_overrides_a_configuration_and_a_mode_overrides_only_its_scale():
    configure()
    np.testing.assert_array_equal(fed(save(metadata={"onnxcl.preprocess": "raw"})), RESIZED)
    np.testing.assert_array_equal(fed(save(), "raw"), CROPPED)
    np.testing.assert_array_equal(fed(save(), "raw", crop=0), PHOTO.resize((14, 14), Image.Resampling.BICUBIC))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"image_processor_type": "DonutImageProcessor"}, "Donut"),
        ({"do_pad": True}, "do_pad"),
        ({"image_std": [0, 0, 0]}, "out of range"),
        ({"crop_size": "large"}, "size"),
        ({"image_mean": None}, "image_mean"),
    ],
)
def test_a_configuration_that_cannot_be_followed_is_refused_unless_a_mode_is_given(changes, message):
    configure(**changes)
    with pytest.raises(InputError, match=f"{message}.*--preprocess"):
        fed(save())
    np.testing.assert_array_equal(fed(save(), "raw"), RESIZED)


@pytest.mark.parametrize(("crop", "size", "corner"), [(True, (24, 16), (1, 5)), (1, (21, 14), (0, 4))])
def test_a_crop_keeps_the_proportions_and_the_centre(crop, size, corner):
    expected = np.asarray(PHOTO.resize(size, Image.Resampling.BILINEAR))[corner[0] :, corner[1] :][:14, :14]
    np.testing.assert_array_equal(fed(save(), "raw", crop), expected)


def test_a_crop_needs_a_size_and_a_share():
    path = save(kind="float[n,h,w,3]")
    with pytest.raises(InputError, match="--shape"):
        fed(path, "raw", True)
    with pytest.raises(InputError, match=r"0\.875, not 224"):
        fed(path, "raw", 224, {"x": (1, 14, 14, 3)})
