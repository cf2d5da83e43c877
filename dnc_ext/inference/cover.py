"""A scene's classes, and their GeoTIFF. docs/formats.md specifies it."""

import json
import math
from dataclasses import dataclass

import numpy as np

from dnc_ext.data.scenes.ground import placement
from dnc_ext.data.scenes.scene import Axis, Scene

FORMAT = 1
BLOCK = 256  # the side of the file's own tiles
WRITTEN_BLOCKS = 256  # at a time
OVERVIEW_SIDE = 1024  # of the smallest


@dataclass(frozen=True, eq=False)
class Cover:
    """A grid with a cell for each tile of a scene."""

    classes: list[str]
    labels: np.ndarray  # (rows, columns) positions in `classes`; -1 for no data, or no class
    confidences: np.ndarray  # (rows, columns): the estimated chance that the class is right
    down: Axis
    across: Axis

    def shares(self) -> dict[str, float]:
        """Each class's share of the tiles that have a class."""
        counts = np.bincount(self.labels[self.labels >= 0], minlength=len(self.classes))
        return dict(zip(self.classes, (counts / max(counts.sum(), 1)).tolist(), strict=True))

    def colours(self) -> np.ndarray:
        """(classes, 3) uint8"""
        from matplotlib import colormaps

        if (count := len(self.classes)) > 20:
            return colormaps["turbo"](np.linspace(0, 1, count), bytes=True)[:, :3]
        return colormaps["tab20"](np.r_[0:20:2, 1:20:2][:count], bytes=True)[:, :3]

    def geotiff(self, scene: Scene) -> bytes:
        """On the scene's own pixels, so that it keeps any georeferencing and each gap."""
        import rasterio

        dtype = np.uint8 if len(self.classes) <= 255 else np.uint16
        nodata, source = np.iinfo(dtype).max, scene.dataset
        grids = np.stack([self.labels, (100 * self.confidences).round()])
        grids = np.where(self.labels < 0, nodata, grids).astype(dtype)
        layout = {"tiled": True, "blockxsize": BLOCK, "blockysize": BLOCK, "interleave": "band"}
        layout |= {"compress": "deflate", "photometric": "palette", "bigtiff": "if_safer"}
        shape = {"width": scene.width, "height": scene.height, "count": 2, "dtype": dtype}
        profile = {"nodata": nodata, **shape, **placement(source), **layout}
        with rasterio.MemoryFile() as memory:
            with memory.open("GTiff", **profile) as file:
                file.write_colormap(1, dict(enumerate(map(tuple, self.colours().tolist()))))
                file.descriptions, file.scales = ("class", "confidence"), (1, 0.01)
                file.update_tags(**{"dnc_ext.format": FORMAT, "classes": json.dumps(self.classes)})
                file.update_tags(1, **{f"CLASS_{i}": name for i, name in enumerate(self.classes)})
                down, across = (math.ceil(side / BLOCK) for side in source.shape)
                for part in scene.windows(down, across, WRITTEN_BLOCKS):
                    rows, columns = (
                        slice(BLOCK * span.start, min(BLOCK * span.stop, side))
                        for span, side in zip(part, source.shape, strict=True)
                    )
                    pixels = grids.take(self.down.owners(np.r_[rows]), 1)
                    pixels = pixels.take(self.across.owners(np.r_[columns]), 2)
                    np.copyto(pixels, nodata, where=~scene.known(rows, columns))
                    file.write(pixels, window=rasterio.windows.Window.from_slices(rows, columns))
                levels = int(math.log2(max(1, max(source.shape) / OVERVIEW_SIDE)))
                if levels:
                    file.build_overviews([2**level for level in range(1, levels + 1)])
            return bytes(memory.getbuffer())
