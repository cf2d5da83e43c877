"""Canvas: one image whose parts are read at their full resolution, and the tiles that cover it."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.ndimage import distance_transform_edt

from dnc_ext.data.decode.raster import Raster, Request
from dnc_ext.data.listing.source import Source
from dnc_ext.models import InputSpec

OVERVIEW_SIDE = 1024

Part = tuple[np.ndarray, np.ndarray]  # samples (H, W, bands), and where any band has data


@dataclass(frozen=True)
class Axis:
    """Tile i starts at `starts[i]`, and speaks for the pixels from `edges[i]` to `edges[i + 1]`."""

    side: int
    starts: np.ndarray
    edges: np.ndarray

    @classmethod
    def of(cls, length: int, side: int, stride: int) -> "Axis":
        """A pixel belongs to the tile whose centre is nearest. The last tile is moved inwards."""
        starts = np.arange(0, length - side + stride, stride)
        inner = np.minimum(starts[1:] + (side - stride) // 2, length - 1)
        return cls(side, np.minimum(starts, length - side), np.r_[0, inner, length])

    @classmethod
    def spread(cls, length: int, side: int, overlap: int) -> "Axis":
        """The fewest tiles that overlap by at least so much, evenly spaced. One alone may reach
        past the end."""
        count = max(1, math.ceil((length - overlap) / (side - overlap)))
        starts = np.linspace(0, max(0, length - side), count).round().astype(int)
        return cls(side, starts, np.r_[0, (starts[:-1] + starts[1:] + side) // 2, length])

    def __len__(self) -> int:
        return len(self.starts)

    def span(self, tile: int) -> slice:
        return self.pixels(slice(tile, tile + 1))

    def pixels(self, tiles: slice) -> slice:
        starts = self.starts[tiles]
        return slice(int(starts[0]), int(starts[-1]) + self.side)

    def owners(self, pixels: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.edges, pixels, "right") - 1


class Canvas(Source, ABC):
    """As a source it has one image, a reduced copy: enough to fit a range to, and to show."""

    height: int
    width: int
    bands: int  # without any alpha
    rgb: tuple[int, ...] | None = None  # the bands that the file calls red, green and blue

    def __init__(self, path: Path) -> None:
        self._path, self.names = path, [path.name]

    @property
    @abstractmethod
    def overview(self) -> Part:
        """The reduced copy (h, w, bands), and where it has data."""

    @abstractmethod
    def at(self, rows: slice, columns: slice) -> Part:
        """At its full resolution."""

    @abstractmethod
    def as_raster(self, samples: np.ndarray, request: Request) -> Raster:
        """Some of its samples, with what the file says of their meaning."""

    def pixel_metres(self, row: float | None = None) -> np.ndarray | None:
        """A pixel's width and height on the ground, in the middle of this row or of the image."""
        return None

    def path(self, index: int) -> Path:
        return self._path

    def raster(self, index: int, request: Request) -> Raster:
        samples, known = self.overview
        raster = self.as_raster(samples, request)
        raster.alpha = known * np.uint8(255)
        return raster

    def window(
        self, rows: slice, columns: slice, spec: InputSpec
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Its pixels as `spec` asks for them, and (H, W) where it has data. None if it has none.

        It may reach past the bottom and the right, and is filled there as at any no-data.
        """
        samples, known = self.at(
            slice(rows.start, min(rows.stop, self.height)),
            slice(columns.start, min(columns.stop, self.width)),
        )
        if not known.any():
            return None
        beyond = (0, max(0, rows.stop - self.height)), (0, max(0, columns.stop - self.width))
        samples = np.pad(filled(samples, known), (*beyond, (0, 0)), "reflect")
        whole = Tiles(self, [(samples, np.ones(samples.shape[:2], bool))])
        return whole.read(0, spec), np.pad(known, beyond)


class Tiles(Source):
    """Parts of a canvas, as images."""

    def __init__(self, canvas: Canvas, parts: list[Part]) -> None:
        self._canvas, self._parts = canvas, parts
        self.names = [f"a tile of {canvas.names[0]}"] * len(parts)

    def path(self, index: int) -> Path:
        return self._canvas.path(0)

    def raster(self, index: int, request: Request) -> Raster:
        return self._canvas.as_raster(filled(*self._parts[index]), request)


def filled(samples: np.ndarray, known: np.ndarray) -> np.ndarray:
    """With the data mirrored into its gaps. To a model, a black corner looks like water."""
    if known.all():
        return samples
    nearest = distance_transform_edt(~known, return_distances=False, return_indices=True)
    last = np.reshape(known.shape, (2, 1, 1)) - 1
    mirrored = (2 * nearest - np.indices(known.shape)).clip(0, last)
    return samples[tuple(np.where(known[tuple(mirrored)], mirrored, nearest))]
