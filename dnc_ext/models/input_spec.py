"""What a model takes as input, so that training, prediction and export agree about a pixel."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from dnc_ext.errors import InputError, listed, require_one_of

DEEP_WHITE = 2**15 - 1  # of decoded images that have a range: torch lacks most of uint16

Range = tuple[float, float]  # the values of black and white
Scale = Literal["fitted", "given", "image"]
Frames = Literal["first", "middle", "max", "mean"]
Units = Literal["physical", "stored"]


@dataclass(frozen=True)
class InputSpec:
    """Images are scaled to [0, 1] and resized to size×size; a channel is then (x − mean) / std.

    Args:
        size: The side in pixels.
        mean, std: One value for each channel.
        bands: The file's bands that fill the channels, from 1. None is the image as it is.
        visible: The channels of red, green and blue, from 0, if an RGB model was given more.
        range: Each channel's black and white. None means 8 bits, until deep images are met.
        scale: A "fitted" range holds for deep images, and a "given" one for all. With "image",
            each deep image is stretched on its own.
        frames: What is read of a stack or an animation. None is the first frame, with a warning.
        units: Those of the range. With "physical", a file's scale and offset apply, and CT values
            ignore their file's window. Adapters of formats 1 and 2 were made with "stored".

    Example:
        >>> record_input_spec(model, InputSpec(96, mean=(0.5,) * 3, std=(0.5,) * 3))
    """

    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    bands: tuple[int, ...] | None = None
    visible: tuple[int, ...] | None = None
    range: tuple[Range, ...] | None = None
    scale: Scale = field(default="fitted", compare=False)
    frames: Frames | None = None
    units: Units = field(default="physical", compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.size, int) or self.size < 1:
            raise InputError(f"size must be a positive number of pixels, not {self.size!r}")
        if not len(self.std) == len(self.range or self.std) == self.channels:
            raise InputError("mean, std and any range must each have one entry for each channel")
        if not all(-math.inf < low < high < math.inf for low, high in self.range or ()):
            raise InputError(f"each range must be from a low to a high number, not {self.range}")
        if self.frames is not None:
            require_one_of("frames", self.frames, get_args(Frames))
        require_one_of("units", self.units, get_args(Units))

    @property
    def channels(self) -> int:
        return len(self.mean)

    @property
    def dtype(self) -> torch.dtype:
        """Of decoded images, whose white is its greatest value."""
        return torch.int16 if self.range else torch.uint8

    @property
    def format(self) -> int:
        """The version of an export's input: 1 is 8-bit RGB, and 2 has bands or a range."""
        return 2 if self.bands or self.range or self.channels != 3 else 1

    @property
    def manifest_format(self) -> int:
        """The version of a file that holds `as_json`. Readers of 2 know no frames and no units."""
        return 3 if self.frames or (self.range and self.units == "physical") else self.format

    @property
    def file_bands(self) -> tuple[int, ...]:
        return self.bands or tuple(range(1, self.channels + 1))

    @property
    def file_range(self) -> tuple[Range, ...]:
        """Each channel's black and white as a file has them."""
        return self.range or ((0.0, 255.0),) * self.channels

    def rgb(self) -> "InputSpec":
        """The visible channels alone, as the model took them before it was given more."""
        if not (visible := self.visible):
            return self
        parts = {"mean": self.mean, "std": self.std, "bands": self.bands, "range": self.range}
        kept: Any = {key: part and tuple(part[i] for i in visible) for key, part in parts.items()}
        return replace(self, visible=None, **kept)

    def normalize(self, pixels: Tensor) -> Tensor:
        """(N, H, W, C) as a `PixelStore` has them → (N, C, H, W) float32, channels last."""
        width, white = pixels.shape[2], torch.iinfo(pixels.dtype).max
        # Whole rows at a time: torch does not vectorise over a last dimension of three.
        mean, std = (torch.tensor(v * width, device=pixels.device) for v in (self.mean, self.std))
        rows = pixels.flatten(2).float().sub_(white * mean).div_(white * std)
        return rows.unflatten(2, (width, self.channels)).permute(0, 3, 1, 2)

    def affine(self) -> Tensor:
        """(2, C): the same as a scale and a shift of values from 0 to 1, for a kernel."""
        pairs = list(zip(self.mean, self.std, strict=True))
        return torch.tensor([[1 / std for _, std in pairs], [-mean / std for mean, std in pairs]])

    def described(self) -> str:
        """Its bands, range and frames, in words."""
        numbers, spans = self.rgb().bands, [f"{low:g}:{high:g}" for low, high in self.range or ()]
        shown = numbers and f"band{'s' * (len(numbers) > 1)} {','.join(map(str, numbers))}"
        parts = [
            f"{self.channels} bands, with {shown} as red, green and blue"
            if self.visible
            else shown,
            spans and f"the {self.scale} range {listed(list(dict.fromkeys(spans)), 3)}",
            self.frames and f"the {self.frames} of each file's frames",
        ]
        return ", and ".join(part for part in parts if part)

    def as_json(self) -> dict[str, Any]:
        """Without the fields that say nothing of 8-bit RGB."""
        fields = {key: value for key, value in vars(self).items() if value is not None}
        if self.units == _implied_units(fields):
            del fields["units"]
        return fields if self.range else {k: v for k, v in fields.items() if k != "scale"}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "InputSpec":
        def items(key: str, kind: Any) -> Any:
            return None if stored.get(key) is None else tuple(map(kind, stored[key]))

        return cls(
            int(stored["size"]),
            mean=items("mean", float),
            std=items("std", float),
            bands=items("bands", int),
            visible=items("visible", int),
            range=items("range", lambda span: (float(span[0]), float(span[1]))),
            scale=stored.get("scale", "fitted"),
            frames=stored.get("frames"),
            units=stored.get("units", _implied_units(stored)),
        )


def _implied_units(fields: Mapping[str, Any]) -> Units:
    """A range that names no units is of format 2."""
    return "stored" if fields.get("range") else "physical"


IMAGENET = InputSpec(224, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
