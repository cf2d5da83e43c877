"""What a map needs to know of its labeled images."""

import math
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from dnc_ext.data.image_set import ImageSet
from dnc_ext.data.scenes.ground import pixel_metres
from dnc_ext.errors import InputError

INSPECTED = 32  # of the files


class Footprint(NamedTuple):
    metres: tuple[float, float] | None = None  # an image's width and height, if its file tells
    edged: bool = False  # whether most have an edge of one value, as the background around cells

    @classmethod
    def of(cls, images: ImageSet) -> "Footprint":
        """By a few files from all over the set, where rasterio reads them."""
        from dnc_ext.data.scenes.scene import open_scene  # slow to import

        files, extents, edged = images.whole_files or [], [], []
        for path in files[:: max(1, math.ceil(len(files) / INSPECTED))]:
            with suppress(InputError), open_scene(path) as tile:
                edged.append(tile.blank_edge is not None)
                if (metres := pixel_metres(tile.dataset)) is not None:
                    extents.append(metres * (tile.width, tile.height))
        usual = tuple(np.median(extents, 0).tolist()) if extents else None
        return cls(usual, 2 * sum(edged) > len(edged))
