"""An image of any size, read window by window through rasterio."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from dnc_ext.data.decode.raster import Raster, Request, from_extra
from dnc_ext.data.decode.rendering import is_known
from dnc_ext.data.decode.tiff import is_mask
from dnc_ext.data.scenes.canvas import OVERVIEW_SIDE, Axis, Canvas, Tiles
from dnc_ext.data.scenes.edge import Edge, centres
from dnc_ext.data.scenes.ground import pixel_metres
from dnc_ext.errors import InputError, first_line
from dnc_ext.files import StrPath

WINDOW_BYTES, WINDOW_SIDE, WINDOW_TILES = 2**26, 2048, 2**14
# GDAL would take a twentieth of the machine's memory. It needs the rows that windows still share.
CACHED_ROWS, CACHE_BYTES = 512, (2**25, 2**30)
RGB = "red", "green", "blue"
LOSSY = "JPEG", "WEBP", "JP2", "JXL"  # in the name of a driver or a compression


class Scene(Canvas):
    def __init__(self, path: Path, dataset: Any) -> None:
        super().__init__(path)
        self.dataset = dataset
        self.height, self.width = dataset.shape
        self._flags = {flag.name for flag in dataset.mask_flag_enums[0]}
        self._inverted = "MINISWHITE" in dataset.tags(ns="IMAGE_STRUCTURE")
        self._palette, self._alpha = None, False
        self._nodata = dataset.nodata
        self._scaling = {"scales": dataset.scales, "offsets": dataset.offsets}
        if dataset.colorinterp[0].name == "palette":
            self._palette = np.array([*dataset.colormap(1).values()], np.uint8)[:, :3]
            self._inverted, self._scaling = False, {}
        shrink = max(1, max(dataset.shape) / OVERVIEW_SIDE, (dataset.count / 16) ** 0.5)
        self._reduced = {"out_shape": tuple(math.ceil(side / shrink) for side in dataset.shape)}
        if dataset.count > 1 and dataset.colorinterp[-1].name == "alpha":
            self._alpha = is_mask(dataset.read(dataset.count, **self._reduced), georeferenced=True)
        self.bands = 3 if self._palette is not None else dataset.count - self._alpha
        colours = [each.name for each in dataset.colorinterp]
        if {*RGB} <= {*colours}:
            self.rgb = tuple(colours.index(name) + 1 for name in RGB)
        self.edge: Edge | None = None
        self._plain_overview = self._read(**self._reduced)

    @property
    def overview(self) -> tuple[np.ndarray, np.ndarray]:
        return self._less_edge(*self._plain_overview, slice(0, self.height), slice(0, self.width))

    @cached_property
    def blank_edge(self) -> Edge | None:
        """Unless the file says what is no-data. Once it is the scene's `edge`, it has no data."""
        if self._flags != {"all_valid"} or self._alpha:
            return None
        reduced, rows, columns = (
            self._plain_overview[0],
            slice(0, self.height),
            slice(0, self.width),
        )
        down = centres(rows, reduced.shape[0]).astype(int)
        across = centres(columns, reduced.shape[1]).astype(int)
        border = [
            *(self.at(slice(y, y + 1), columns)[0][0, across] for y in (0, self.height - 1)),
            *(self.at(rows, slice(x, x + 1))[0][down, 0] for x in (0, self.width - 1)),
        ]
        coding = (
            f"{self.dataset.driver} {self.dataset.tags(ns='IMAGE_STRUCTURE').get('COMPRESSION')}"
        )
        return Edge.found(reduced, border, self.dataset.shape, any(n in coding for n in LOSSY))

    def pixel_metres(self, row: float | None = None) -> np.ndarray | None:
        return pixel_metres(self.dataset, row)

    def as_raster(self, samples: np.ndarray, request: Request) -> Raster:
        colours = samples[..., :-1] if self._alpha and not request.as_bands else samples
        return Raster(colours, inverted=self._inverted, nodata=self._nodata, **self._scaling)

    def known(self, rows: slice, columns: slice) -> np.ndarray:
        """(H, W): false for no-data."""
        is_float = np.dtype(self.dataset.dtypes[0]).kind == "f"
        if self._flags == {"all_valid"} and not (is_float or self._alpha or self.edge):
            return np.ones((rows.stop - rows.start, columns.stop - columns.start), bool)
        return self.at(rows, columns)[1]

    def windows(self, down: int, across: int, most: float) -> Iterator[tuple[slice, slice]]:
        """Parts of a grid of down × across cells on the scene, each of about `most` cells at most.

        A file in strips is read in whole rows, since any part of a strip costs all of it.
        """
        width = min(self.width, max(WINDOW_SIDE, self.dataset.block_shapes[0][1]))
        depth = self.dataset.count * np.dtype(self.dataset.dtypes[0]).itemsize + 1
        columns = math.ceil(across * width / self.width)
        rows = max(1, int(min(down * WINDOW_BYTES / (depth * width * self.height), most / columns)))
        for top, left in product(range(0, down, rows), range(0, across, columns)):
            yield slice(top, min(top + rows, down)), slice(left, min(left + columns, across))

    def tiles(self, down: Axis, across: Axis) -> Iterator[tuple[list[tuple[int, int]], Tiles, int]]:
        """For each window: the row and column of each tile that has any data, those tiles, and
        how many have none."""
        for rows, columns in self.windows(len(down), len(across), WINDOW_TILES):
            samples, known = self.at(down.pixels(rows), across.pixels(columns))
            spans = product(_spans(down, rows).items(), _spans(across, columns).items())
            boxes = {(row, column): (y, x) for (row, y), (column, x) in spans}
            cells = [cell for cell, box in boxes.items() if known[box].any()]
            parts = [(samples[boxes[cell]], known[boxes[cell]]) for cell in cells]
            yield cells, Tiles(self, parts), len(boxes) - len(cells)

    def at(self, rows: slice, columns: slice) -> tuple[np.ndarray, np.ndarray]:
        window = (rows.start, rows.stop), (columns.start, columns.stop)
        return self._less_edge(*self._read(window=window), rows, columns)

    def _less_edge(
        self, samples: np.ndarray, known: np.ndarray, rows: slice, columns: slice
    ) -> tuple[np.ndarray, np.ndarray]:
        return samples, known & ~self.edge.covers(samples, rows, columns) if self.edge else known

    def _read(self, **part: Any) -> tuple[np.ndarray, np.ndarray]:
        """The samples (H, W, bands), and where any band has data."""
        planes = self.dataset.read(**part)
        known = np.zeros(planes.shape[1:], bool)
        for plane in planes[:-1] if self._alpha else planes:
            known |= is_known(plane, self._nodata)
        if self._alpha:
            known &= planes[-1] > 0
        elif self._flags == {"per_dataset"}:
            known &= self.dataset.read_masks(1, **part) > 0
        if self._palette is not None:
            return self._palette.take(planes[0], axis=0, mode="clip"), known
        return planes.transpose(1, 2, 0), known


@contextmanager
def open_scene(scene: StrPath | Scene) -> Iterator[Scene]:
    """Unless it is open. A failure to read, in the block too, becomes one line that names it."""
    if isinstance(scene, Scene):
        yield scene
        return
    rasterio, path = from_extra("rasterio", "geo", "a map"), Path(scene).expanduser()
    if not path.is_file():
        raise InputError(f"there is no image file at {path}")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        try:
            with rasterio.open(path.absolute()) as dataset:
                if not dataset.count or any("complex" in dtype for dtype in dataset.dtypes):
                    raise InputError(f"the scene {path} has no bands of real numbers")
                depth = dataset.count * np.dtype(dataset.dtypes[0]).itemsize
                room = int(np.clip(CACHED_ROWS * dataset.width * depth, *CACHE_BYTES))
                with rasterio.Env(GDAL_CACHEMAX=room):
                    yield Scene(path, dataset)
        except rasterio.errors.RasterioIOError as error:
            cause = first_line(error.__cause__ or error)
            raise InputError(f"cannot read the scene {path}: {cause}") from error


def _spans(axis: Axis, tiles: slice) -> dict[int, slice]:
    """Each tile's pixels, within the window of them all."""
    starts = (axis.starts[tiles] - axis.starts[tiles.start]).tolist()
    return {tile: slice(at, at + axis.side) for tile, at in enumerate(starts, tiles.start)}
