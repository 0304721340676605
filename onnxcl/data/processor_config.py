"""The preprocessor_config.json that Hugging Face's image processors save beside a model."""

import json
import os
import re
from pathlib import Path
from typing import Any

from PIL import Image

from onnxcl.data.preprocessing import MODES, Framing, Preprocessing, Scaling, Size
from onnxcl.errors import InputError
from onnxcl.storage.weight_files import link_chain

_NAME = "preprocessor_config.json"
_CONVNEXT_UNCROPPED = 384  # from this size on, ConvNext's images are only resized

# A file leaves out what its version of transformers had no option for, so each class's defaults count.
_BILINEAR, _BICUBIC = {"resample": Image.Resampling.BILINEAR}, {"resample": Image.Resampling.BICUBIC}
_DEFAULTS = {"do_resize": True, "do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True, **_BICUBIC}
_HALVES = {"image_mean": 0.5, "image_std": 0.5}
_IMAGENET = {"image_mean": MODES["torch"][0].mean, "image_std": MODES["torch"][0].deviation}
_SHORTEST = {"default_to_square": False}  # a size that is one number is that of the shorter side
_CROPS = {"do_center_crop": True, **_SHORTEST}
_CLASSES: dict[str, dict[str, Any]] = {
    "ViT": _HALVES | _BILINEAR,
    "DeiT": _HALVES | {"do_center_crop": True},
    "ConvNext": _HALVES | _SHORTEST | {"crop_pct": 0.875},
    "PoolFormer": _IMAGENET | _CROPS | {"crop_pct": 0.9},
    "Levit": _IMAGENET | _CROPS,
    "EfficientNet": _HALVES | {"include_top": True},
    "MobileViT": _CROPS | {"do_normalize": False, "do_flip_channel_order": True},
    "Segformer": _IMAGENET | _BILINEAR,
    "Pvt": _IMAGENET,
    "RTDetr": _IMAGENET | _BILINEAR | {"do_normalize": False},
    **dict.fromkeys(("Beit", "DPT", "Siglip"), _HALVES),
    "Blip": {},
    "OwlViT": {},
    **dict.fromkeys(("Bit", "CLIP"), _CROPS),
    **dict.fromkeys(("MobileNetV1", "MobileNetV2"), _HALVES | _BILINEAR | _CROPS),
    **dict.fromkeys(("Detr", "ConditionalDetr", "DeformableDetr"), _IMAGENET | _BILINEAR | _SHORTEST),
}
# Options about labels, batches and the library itself.
_IRRELEVANT = re.compile(
    r"_.*|.*(processor|extractor)_(type|class)|(do_)?reduce_labels|do_convert_(rgb|annotations)|format|ignore_index|"
    r"(input_)?data_format|device|return_tensors|disable_grouping|model_input_names|transformers_version"
)


def find_config(model: Path) -> Path | None:
    """The file beside the model, or above its onnx/ folder. Each link is tried: the last leads to a bare blob."""
    for link in link_chain(model):
        folder = Path(os.path.abspath(link)).parent  # noqa: PTH100 (it follows no link)
        if os.path.lexists(folder / _NAME):
            return folder / _NAME
        if folder.name.lower() == "onnx" and os.path.lexists(folder.parent / _NAME):
            return folder.parent / _NAME
    return None


def read_config(path: Path) -> Preprocessing:
    try:
        if not path.is_file():
            raise ValueError("it is no file, or a broken link")
        return _preprocessing(dict(json.loads(path.read_bytes())))
    except KeyError as error:
        cause = f"it does not give {error}"
    except (OSError, ValueError, TypeError, ArithmeticError, RecursionError) as error:
        cause = str(error)
    raise InputError(
        f"Cannot follow '{path}': {cause}. Prepare the images yourself and give arrays, "
        f"or set it aside with --preprocess {'|'.join(MODES)}."
    )


def _preprocessing(stored: dict[str, Any]) -> Preprocessing:
    """Each step takes its options out, so that whatever is left is a step that onnxcl lacks."""
    stored = {key: value for key, value in stored.items() if value is not None}
    named = stored.get("image_processor_type") or stored.get("feature_extractor_type") or ""
    kind = re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", named)
    if named and kind not in _CLASSES:
        raise ValueError(f"onnxcl does not know the steps of {named!r}")
    if not named and "crop_pct" in stored and "crop_size" not in stored:
        kind = "ConvNext"
    untyped = _BILINEAR | (_CROPS if stored.get("do_center_crop", "crop_size" in stored) else {})
    options = _DEFAULTS | _CLASSES.get(kind, untyped) | stored
    result = Preprocessing(_scaling(options), _framing(kind, options))
    if kind.endswith("Detr") and "pad_size" not in options:
        options.pop("do_pad", None)  # to the largest image of a batch
    if options.get("ensure_multiple_of") == 1:
        del options["ensure_multiple_of"]
    if left := [key for key, value in options.items() if value and not _IRRELEVANT.fullmatch(key)]:
        raise ValueError(f"onnxcl has no step for {left[0]!r}")
    return result


def _scaling(options: dict[str, Any]) -> Scaling:
    def numbers(key: str) -> list[float]:
        value = given[key]
        return list(map(float, value)) if isinstance(value, list | tuple) else [float(value)]

    keys = ("do_rescale", "rescale_factor", "rescale_offset", "do_normalize", "image_mean", "image_std", "include_top")
    given = {key: options.pop(key) for key in keys if key in options}
    divisor = round(1 / given["rescale_factor"], 9) if given["do_rescale"] else 1
    mean, deviation = (numbers("image_mean"), numbers("image_std")) if given["do_normalize"] else ([0.0], [1.0])
    if given["do_rescale"] and given.get("rescale_offset"):
        mean = [x + 1 for x in mean]
    if given.get("include_top"):  # EfficientNet divides once more
        deviation = [x**2 for x in deviation] if given["do_normalize"] else numbers("image_std")
    bgr = bool(options.pop("do_flip_channel_order", False))
    if bgr:  # which transformers does last
        mean, deviation = mean[::-1], deviation[::-1]
    mean, deviation = (x[:1] if len(set(x)) == 1 else x for x in (mean, deviation))
    return Scaling(divisor, tuple(mean), tuple(deviation), bgr)


def _framing(kind: str, options: dict[str, Any]) -> Framing:
    keys = ("do_resize", "size", "default_to_square", "max_size", "resample", "do_center_crop", "crop_size", "crop_pct")
    given = {key: options.pop(key) for key in keys if key in options}
    filter = Image.Resampling(given["resample"]).name.lower()
    crop = _pair(given["crop_size"]) if given.get("do_center_crop") else None
    if not given["do_resize"] or ("size" not in given and crop is None and "crop_pct" not in given):
        return Framing(crop=crop, filter=filter)
    size, longest = given["size"], given.get("max_size")
    is_shortest = isinstance(size, int) and not given.get("default_to_square", True)
    if isinstance(size, dict):
        size = {key: value for key, value in size.items() if value is not None}
        if "shortest_edge" in size:
            size, longest, is_shortest = size["shortest_edge"], size.get("longest_edge"), True
    height, width = _pair(size)
    if kind == "ConvNext" and height >= _CONVNEXT_UNCROPPED:
        return Framing((height, width), crop=crop, filter=filter)
    if "crop_pct" in given:
        crop, is_shortest = crop or (height, width), height == width
        height, width = int(height / given["crop_pct"]), int(width / given["crop_pct"])
    elif kind == "Levit" and is_shortest:
        height = width = int(256 / 224 * height)
    return Framing((height, width), is_shortest, longest, crop, filter=filter)


def _pair(size: Any) -> Size:
    if isinstance(size, dict):
        return size["height"], size["width"]
    height, width = size if isinstance(size, list) else (size, size)
    return height, width
