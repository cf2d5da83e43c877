"""A set of images on the training device, and the views of them that a model sees."""

from collections.abc import Iterator

import torch
from torch import Tensor

from dnc_ext.data import PixelStore
from dnc_ext.models import InputSpec
from dnc_ext.ops.augment import augment

PASS_PIXELS = 128 * 64 * 64  # in a batch on a CPU; a GPU takes 16 times as many


class Views:
    def __init__(
        self, pixels: PixelStore | Tensor, spec: InputSpec, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.store = (PixelStore(pixels) if isinstance(pixels, Tensor) else pixels).to(device)
        self.affine, self.dtype = spec.affine().to(device), dtype
        # The images in a batch that needs no gradient.
        self.pass_size = max(1, PASS_PIXELS * (16 if device.type == "cuda" else 1) // spec.size**2)

    def __len__(self) -> int:
        return len(self.store)

    def passes(self) -> Iterator[Tensor]:
        """Every image's pixels, `pass_size` at a time."""
        return self.store.split(self.pass_size)

    def augmented(self, index: Tensor, draws: Tensor, fetched: Tensor | None = None) -> Tensor:
        """`fetched` is `store[index]`, which a CUDA graph cannot fetch from off the device."""
        if (pixels := self.store.resident) is None:
            pixels = self.store[index] if fetched is None else fetched
            index = torch.arange(len(index), device=pixels.device)
        return augment(pixels, index, draws, self.affine, self.dtype)
