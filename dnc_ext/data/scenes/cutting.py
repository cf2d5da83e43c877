"""One large image as a set of tiles, to adapt on."""

import math
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image

from dnc_ext.data.decode.band_options import Reading
from dnc_ext.data.image_set import ImageSet
from dnc_ext.data.scenes.canvas import Axis, Canvas, Part, Tiles
from dnc_ext.data.scenes.scene_set import SceneSet, with_all_bands
from dnc_ext.errors import InputError

SIDE = 64
MOST_TILES, MOST_BYTES = 4096, 2**28
FEW_TILES = 1024  # a scene with fewer side by side is cut into tiles that overlap by half
LEAST_DATA = 0.75  # of a tile's pixels


class Cut(Tiles):
    def __init__(self, canvas: Canvas, corners: list[tuple[int, int]], parts: list[Part]) -> None:
        super().__init__(canvas, parts)
        self.names = [f"{canvas.names[0]}#{top},{left}" for top, left in corners]

    def crop(self, index: int, image: Image.Image) -> Image.Image:
        """Having a `crop` says that the file alone does not tell what an image shows."""
        return image


def cut_scene(path: Path, reading: Reading, sides: tuple[int, int] | None = None) -> ImageSet:
    """Tiles of this width and height from all over the image, with all of its bands."""
    width, height = sides or (SIDE, SIDE)
    with SceneSet(path, reading) as scenes:
        scenes.blank_edges = True
        canvas = scenes[0]
        if canvas.width < 2 * width or canvas.height < 2 * height:
            raise InputError(
                f"{path} is one image of {canvas.width}×{canvas.height} pixels, too small to cut "
                f"into tiles of {width}×{height}; give a folder of images, or a smaller --tile"
            )
        samples, known = canvas.overview
        most = min(MOST_TILES, max(2, MOST_BYTES // (width * height * samples[0, 0].nbytes)))
        count = known.mean() * canvas.width * canvas.height / (width * height)
        spacing = 0.5 if count < min(most / 4, FEW_TILES) else max(1, math.sqrt(count / most))
        down = Axis.of(canvas.height, height, math.ceil(spacing * height))
        across = Axis.of(canvas.width, width, math.ceil(spacing * width))
        corners, parts = [], []
        for row, column in product(range(len(down)), range(len(across))):
            samples, known = canvas.at(down.span(row), across.span(column))
            if np.mean(known) >= LEAST_DATA:
                corners.append((int(down.starts[row]), int(across.starts[column])))
                parts.append((samples, known))
        if len(parts) < 2:
            raise InputError(f"{path} has too little data for two tiles of {width}×{height}")
        if not reading.bands:
            reading = with_all_bands(reading, canvas, None)
        return ImageSet(Cut(canvas, corners, parts), reading=reading)
