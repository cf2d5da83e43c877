"""The input size and normalisation that a model expects."""

import warnings
from dataclasses import astuple, dataclass, replace
from functools import cache

from PIL import Image
from torch import nn

from dnc_ext.errors import DncWarning, InputError, first_line


@dataclass(frozen=True)
class Preprocessing:
    """Images are resized to size×size and scaled to [0, 1]; a channel is then (x − mean) / std."""

    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __post_init__(self) -> None:
        if not isinstance(self.size, int) or self.size < 1:
            raise InputError(f"size must be a positive number of pixels, not {self.size!r}")


IMAGENET = Preprocessing(224, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def preprocessing_of(model: nn.Module, size: int | None = None) -> Preprocessing:
    """What is recorded on the model, else what its library says, else ImageNet's at 224."""
    if recorded := getattr(model, "_dnc_preprocessing", None):
        found = Preprocessing(*recorded)
    elif config := getattr(model, "pretrained_cfg", None):
        found = Preprocessing(
            config.get("input_size", [IMAGENET.size])[-1],
            tuple(config.get("mean", IMAGENET.mean)),
            tuple(config.get("std", IMAGENET.std)),
        )
    elif name := getattr(model, "name_or_path", None):
        found = _of_image_processor(name)
    else:
        found = IMAGENET
    return found if size is None else replace(found, size=size)


def record_preprocessing(model: nn.Module, preprocessing: Preprocessing) -> None:
    """Notes what the model was adapted with, so that later calls need not be told."""
    vars(model)["_dnc_preprocessing"] = astuple(preprocessing)  # so a pickle needs no class of ours


@cache
def _of_image_processor(name: str) -> Preprocessing:
    """Measured on plain colours, since each of transformers' processors has options of its own."""
    from transformers import AutoImageProcessor

    try:
        processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        message = f"assuming ImageNet's normalisation for '{name}': {first_line(error)}"
        warnings.warn(message, DncWarning, stacklevel=3)
        return IMAGENET
    images = [Image.new("RGB", (256, 256), colour) for colour in ("black", "white", "red")]
    pixels = processor(images, return_tensors="pt")["pixel_values"]
    black, white, red = pixels.double().flatten(2).median(2).values
    if red[0] - black[0] < red[-1] - black[-1]:
        raise InputError(f"'{name}' takes BGR images, but dnc_ext feeds a model RGB")
    scale = 1 / (white - black)
    mean, std = (tuple(values.round(decimals=5).tolist()) for values in (-black * scale, scale))
    return Preprocessing(pixels.shape[-1], mean, std)
