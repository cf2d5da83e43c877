"""The blank edge of a scene whose file does not say what is no-data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

LEAST_CONTACT = 0.05  # with the border, of the shorter side: a shadow may touch it too
LEAST_CONTACT_CELLS = 4
# Lossy compression leaves a fringe that is nearly black, within a block of the true edge.
FRINGE_PIXELS, FRINGE_LEVELS = 16, 24


@dataclass(frozen=True, eq=False)
class Edge:
    """The pixels that have the `fill` in every band, and are joined to the border through others.

    Its outline is found in a reduced copy, and each pixel near that is then judged on its own.
    """

    fill: float
    tolerance: int
    near: np.ndarray  # (h, w) bool, for each cell of the reduced copy
    shape: tuple[int, int]  # of the scene

    @classmethod
    def found(
        cls, reduced: np.ndarray, border: Sequence[np.ndarray], shape: tuple[int, int], lossy: bool
    ) -> "Edge | None":
        """`reduced` is (h, w, bands). `border` has the scene's own top, bottom, left and right
        lines, as (w, bands) and (h, bands): an edge may be thinner than a cell.
        """
        outermost = np.concatenate(border)
        counts = {fill: _has(outermost, fill).sum() for fill in _fills(reduced.dtype)}
        fill = max(counts, key=counts.__getitem__)
        if counts[fill] < (
            least := max(LEAST_CONTACT_CELLS, LEAST_CONTACT * min(reduced.shape[:2]))
        ):
            return None
        blank = np.pad(_has(reduced, fill), 1)
        lines = blank[0, 1:-1], blank[-1, 1:-1], blank[1:-1, 0], blank[1:-1, -1]
        for line, samples in zip(lines, border, strict=True):
            line[:] = _has(samples, fill)
        regions, count = ndimage.label(blank)
        touching = np.r_[regions[0], regions[-1], regions[:, 0], regions[:, -1]]
        is_edge = np.bincount(touching, minlength=count + 1) >= least
        is_edge[0] = False  # the label of all that has data
        if not is_edge.any():
            return None
        near, cell = is_edge[regions], shape[0] / reduced.shape[0]
        lossy = lossy and reduced.dtype == np.uint8
        reach = 2 * (reduced.shape[:2] != shape) + lossy * math.ceil(FRINGE_PIXELS / cell)
        near = ndimage.maximum_filter(near, 2 * reach + 1)[1:-1, 1:-1]
        return cls(fill, lossy * FRINGE_LEVELS, near, shape)

    def covers(self, samples: np.ndarray, rows: slice, columns: slice) -> np.ndarray:
        """(H, W), for the `samples` that span these pixels of the scene, reduced or not."""
        spans = zip((rows, columns), samples.shape, self.near.shape, self.shape, strict=False)
        down, across = (
            (centres(span, count) * cells // side).astype(int) for span, count, cells, side in spans
        )
        if not (near := self.near[down][:, across]).any():
            return near
        if self.tolerance:
            return near & (samples <= self.tolerance).all(-1)
        return near & _has(samples, self.fill)


def centres(pixels: slice, count: int) -> np.ndarray:
    """Of `count` equal parts of a span."""
    return pixels.start + (np.arange(count) + 0.5) * (pixels.stop - pixels.start) / count


def _fills(dtype: np.dtype) -> list[float]:
    """What programs write where they have no data. White is not among them: snow and glass are."""
    if dtype.kind == "u":
        return [0]
    return [0, -9999, (np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)).min]


def _has(samples: np.ndarray, fill: float) -> np.ndarray:
    return np.asarray((samples == fill).all(-1))
