"""Each layer's atoms before and after training, as sheets of small tiles."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from matplotlib import colormaps
from torch import Tensor

from dnc_ext.report.inline import pixels_uri

MAX_SHOWN = 64  # atoms of a layer
MAX_IN_A_ROW = 12
TILE_PIXELS = 48  # at least, so that a browser's scaling does not blur the taps
COLOURS = colormaps["RdBu_r"]


@dataclass(frozen=True)
class LayerAtoms:
    name: str
    shape: tuple[int, ...]  # (m, kh, kw)
    change: float  # ‖after − before‖ / ‖before‖
    sheets: dict[str, str]  # "before", "after" and "change", as URIs

    @property
    def shown(self) -> int:
        return min(self.shape[0], MAX_SHOWN)

    @property
    def in_a_row(self) -> bool:
        return self.shown <= MAX_IN_A_ROW


def compare_atoms(before: Mapping[str, Tensor], after: Mapping[str, Tensor]) -> list[LayerAtoms]:
    """Before and after share their layer's scale. All changes share one, to compare the layers."""
    changes = {name: after[name] - before[name] for name in after}
    largest_change = _largest(*changes.values())
    layers = []
    for name, change in changes.items():
        largest = _largest(before[name], after[name])
        scaled = {
            "before": before[name] / largest,
            "after": after[name] / largest,
            "change": change / largest_change,
        }
        sheets = {key: pixels_uri(sheet(atoms[:MAX_SHOWN]), "png") for key, atoms in scaled.items()}
        relative = float(change.norm() / before[name].norm())
        layers.append(LayerAtoms(name, tuple(change.shape), relative, sheets))
    return layers


def sheet(atoms: Tensor) -> np.ndarray:
    """(m, kh, kw) in [−1, 1] → (H, W, 3) uint8: outlined tiles in one row, or else in a square."""
    count, side = len(atoms), max(atoms.shape[1:])
    columns = count if count <= MAX_IN_A_ROW else math.ceil(math.sqrt(count))
    zoom = math.ceil(TILE_PIXELS / side)
    tiles = COLOURS((atoms.numpy() + 1) / 2, bytes=True)[..., :3].repeat(zoom, 1).repeat(zoom, 2)
    for spare, width, shade in (0, 1, 150), (-count % columns, TILE_PIXELS // 12, 255):
        margins = (0, spare), (width, width), (width, width), (0, 0)
        tiles = np.pad(tiles, margins, constant_values=shade)
    rows = tiles.reshape(-1, columns, *tiles.shape[1:]).swapaxes(1, 2)
    return rows.reshape(-1, columns * tiles.shape[2], 3)


def _largest(*tensors: Tensor) -> float:
    return max((float(each.nan_to_num(0, 0, 0).abs().max()) for each in tensors), default=0) or 1
