"""A scene's classes, and their file. docs/formats.md specifies it."""

import io
import json
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tifffile

from dnc_ext.data.scenes.canvas import Axis, Canvas
from dnc_ext.data.scenes.ground import placement
from dnc_ext.data.scenes.scene import Scene
from dnc_ext.inference.maps.legend import Legend

FORMAT = 2  # the first in which a class's value need not be its position
BLOCK = 256  # the side of the file's own tiles
WRITTEN_BLOCKS = 64  # at a time
OVERVIEW_SIDE = 1024  # of the smallest
COUNTED_ROWS = 256  # at a time
PAGE: dict[str, Any] = {"compression": "zlib", "metadata": None}


@dataclass(frozen=True, eq=False)
class Cover:
    """A grid with a cell for each tile of a scene, or for each pixel."""

    legend: Legend
    labels: np.ndarray  # (rows, columns) positions in `classes`; -1 for no data, or no class
    percents: np.ndarray  # (rows, columns): the `confidences`, which for pixels take a byte each
    down: Axis
    across: Axis

    @property
    def classes(self) -> list[str]:
        return self.legend.classes

    @property
    def confidences(self) -> np.ndarray:
        """(rows, columns): the estimated chance that the class is right."""
        return self.percents / np.float32(100)

    def shares(self) -> dict[str, float]:
        """Each class's share of the cells that have a class."""
        shares = self.counts.sum(0) / max(self.counts.sum(), 1)
        return dict(zip(self.classes, shares.tolist(), strict=True))

    @cached_property
    def counts(self) -> np.ndarray:
        """(strips, classes): the cells of each class, in each strip of `COUNTED_ROWS`."""
        strips = np.split(self.labels, range(COUNTED_ROWS, len(self.labels), COUNTED_ROWS))
        return np.array([np.bincount(s[s >= 0], minlength=len(self.classes)) for s in strips])

    def areas(self, canvas: Canvas) -> np.ndarray | None:
        """(classes,) square metres, of a map of pixels, if the file tells their size. Each strip is
        measured on its own, since a pixel in degrees shrinks toward the poles."""
        tops = np.arange(0, canvas.height, COUNTED_ROWS)
        middles = (tops + np.minimum(tops + COUNTED_ROWS, canvas.height)) / 2
        sizes = [each for each in map(canvas.pixel_metres, middles) if each is not None]
        return np.prod(sizes, 1) @ self.counts if len(sizes) == len(tops) else None

    def as_file(self, canvas: Canvas) -> bytes:
        return self._geotiff(canvas) if isinstance(canvas, Scene) else self._tiff()

    @property
    def _tags(self) -> dict[str, object]:
        if self.legend.values == [*range(len(self.classes))]:
            return {"dnc_ext.format": 1, "classes": self.classes}
        return {"dnc_ext.format": FORMAT, "classes": self.classes, "values": self.legend.values}

    @cached_property
    def _values(self) -> np.ndarray:
        """Of each class, and last of no-data, in the file's type."""
        dtype = np.uint8 if max(self.legend.values) < 255 else np.uint16
        return np.array([*self.legend.values, np.iinfo(dtype).max], dtype)

    def _bands(self, cells: tuple[np.ndarray, ...] | slice) -> np.ndarray:
        """(2, H, W): the values and the percents."""
        labels, values = self.labels[cells], self._values
        percents = self.percents[cells].round().astype(values.dtype)
        return np.stack([values[labels], np.where(labels < 0, values[-1], percents)])

    def _tiff(self) -> bytes:
        """For an image with no place. Its first page alone is what a label image is everywhere."""
        values, percents = self._bands(slice(None))
        if max(self.legend.values) == 255 and self.labels.min() >= 0:
            values = values.astype(np.uint8)  # as the mask of 0 and 255 that it was fitted to
        palette = np.zeros((3, 2 ** (8 * values.itemsize)), np.uint16)
        palette[:, self.legend.values] = self.legend.rgb.T * np.uint16(257)
        with tifffile.TiffWriter(file := io.BytesIO()) as tiff:
            description = json.dumps(self._tags)
            tiff.write(values, colormap=palette, description=description, **PAGE)
            tiff.write(percents, description="confidence", **PAGE)
        return file.getvalue()

    def _geotiff(self, scene: Scene) -> bytes:
        """On the scene's own pixels, so that it keeps any georeferencing and each gap."""
        import rasterio

        nodata, source, values = self._values[-1], scene.dataset, self.legend.values
        layout = {"tiled": True, "blockxsize": BLOCK, "blockysize": BLOCK, "interleave": "band"}
        layout |= {"compress": "deflate", "photometric": "palette", "bigtiff": "if_safer"}
        shape = {"width": scene.width, "height": scene.height, "count": 2, "dtype": nodata.dtype}
        profile = {"nodata": int(nodata), **shape, **placement(source), **layout}
        with rasterio.MemoryFile() as memory:
            with memory.open("GTiff", **profile) as file:
                colours = map(tuple, self.legend.rgb.tolist())
                file.write_colormap(1, dict(zip(values, colours, strict=True)))
                file.descriptions, file.scales = ("class", "confidence"), (1, 0.01)
                file.update_tags(**{key: json.dumps(tag) for key, tag in self._tags.items()})
                names = zip(values, self.classes, strict=True)
                file.update_tags(1, **{f"CLASS_{value}": name for value, name in names})
                down, across = (math.ceil(side / BLOCK) for side in source.shape)
                for part in scene.windows(down, across, WRITTEN_BLOCKS):
                    rows, columns = (
                        slice(BLOCK * span.start, min(BLOCK * span.stop, side))
                        for span, side in zip(part, source.shape, strict=True)
                    )
                    cells = self.down.owners(np.r_[rows]), self.across.owners(np.r_[columns])
                    pixels = self._bands(np.ix_(*cells))
                    np.copyto(pixels, nodata, where=~scene.known(rows, columns))
                    file.write(pixels, window=rasterio.windows.Window.from_slices(rows, columns))
                levels = int(math.log2(max(1, max(source.shape) / OVERVIEW_SIDE)))
                if levels:
                    file.build_overviews([2**level for level in range(1, levels + 1)])
            return bytes(memory.getbuffer())
