"""Where a training's images lie: on its device if they fit, or else where they were decoded."""

from collections.abc import Iterator

import torch
from torch import Tensor

from dnc_ext.data.pixel_file import Index, PixelFile

GPU_SHARE = 0.25  # of the free memory; the rest is for the step
UPLOAD_BYTES = 2**26


class RemotePixels:
    """Stands in for a tensor on `device`: indexing it brings those images there."""

    def __init__(self, pixels: Tensor | PixelFile, device: torch.device) -> None:
        self._pixels, self._device = pixels, device
        self.shape, self.is_cuda = pixels.shape, device.type == "cuda"

    def __len__(self) -> int:
        return len(self._pixels)

    def __getitem__(self, index: Index) -> Tensor:
        # The copy blocks, so that a host that runs ahead of a GPU does not pile up batches.
        return self._pixels[index.cpu() if isinstance(index, Tensor) else index].to(self._device)

    def split(self, count: int) -> Iterator[Tensor]:
        return (part.to(self._device) for part in self._pixels.split(count))


def place(pixels: Tensor | PixelFile, device: torch.device) -> Tensor | RemotePixels:
    if isinstance(pixels, Tensor) and (pixels.device == device or device.type != "cuda"):
        return pixels.to(device)
    if pixels.shape.numel() > _room(device):
        return RemotePixels(pixels, device)
    placed = torch.empty(pixels.shape, dtype=torch.uint8, device=device)
    count = max(1, UPLOAD_BYTES // pixels.shape[1:].numel())
    for target, part in zip(placed.split(count), pixels.split(count), strict=True):
        target.copy_(part)
    return placed


def _room(device: torch.device) -> float:
    return GPU_SHARE * torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0
