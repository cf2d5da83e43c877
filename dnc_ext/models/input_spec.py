"""What a model takes as input, so that training, prediction and export agree about a pixel."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from dnc_ext.errors import InputError


@dataclass(frozen=True)
class InputSpec:
    """Images are resized to size×size and scaled to [0, 1]; a channel is then (x − mean) / std."""

    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __post_init__(self) -> None:
        if not isinstance(self.size, int) or self.size < 1:
            raise InputError(f"size must be a positive number of pixels, not {self.size!r}")

    @property
    def channels(self) -> int:
        return len(self.mean)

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

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "InputSpec":
        mean, std = (tuple(map(float, stored[key])) for key in ("mean", "std"))
        return cls(int(stored["size"]), mean, std)


IMAGENET = InputSpec(224, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
