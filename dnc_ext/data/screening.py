"""Images that would teach a training nothing: blank frames, and copies of another image."""

import hashlib
from dataclasses import dataclass

import torch
from torch import Tensor

from dnc_ext.data.pixel_store import PixelStore

BLOCK_VALUES = 2**24


@dataclass(frozen=True)
class Screened:
    """Positions in a set. The first of several equal images is kept."""

    kept: list[int]
    blank: list[int]
    duplicates: dict[int, int]  # each with the one that it repeats

    def counts(self) -> dict[str, float]:
        """Those that are not 0."""
        found = {"blank": self.blank, "duplicates": self.duplicates}
        return {kind: len(positions) for kind, positions in found.items() if positions}

    def notes(self) -> list[str]:
        nouns = {"blank": "blank frame", "duplicates": "duplicate"}
        parts = [f"{n:,} {nouns[kind]}{'s' * (n > 1)}" for kind, n in self.counts().items()]
        return [f"Kept {' and '.join(parts)} out of training."] if parts else []


def is_blank(pixels: Tensor) -> Tensor:
    """(N, H, W, C) → (N,): whether each is of one colour. Open water can vary by just a level."""
    rows = pixels.flatten(2)  # whole rows first: torch does not vectorise over three channels
    uniform = (pixels[:, 0] == pixels[:, 0, :1]).flatten(1).all(1)
    return uniform & (rows.amin(1) == rows.amax(1)).all(1)


def screen(pixels: PixelStore) -> Screened:
    found, firsts = Screened([], [], {}), dict[bytes, int]()
    position = 0
    for block in pixels.split(_block(pixels)):
        for image, blank in zip(block.cpu().numpy(), is_blank(block).tolist(), strict=True):
            first = firsts.setdefault(hashlib.sha256(image.tobytes()).digest(), position)
            if blank:
                found.blank.append(position)
            elif first != position:
                found.duplicates[position] = first
            else:
                found.kept.append(position)
            position += 1
    return found


def only(pixels: PixelStore, positions: list[int]) -> PixelStore:
    """A store of these images alone, in memory or in a file as `pixels` is."""
    if positions == list(range(len(pixels))):
        return pixels
    like = torch.empty(len(positions), *pixels.shape[1:], dtype=pixels.dtype, device="meta")
    blocks = (pixels[part].numpy() for part in torch.tensor(positions).split(_block(pixels)))
    return PixelStore.filled(like, blocks, on_disk=pixels.resident is None)


def _block(pixels: PixelStore) -> int:
    return 1 + BLOCK_VALUES // pixels.shape[1:].numel()
