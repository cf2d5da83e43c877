"""The pictures of an unusual image: itself, its heat map, a close-up, and its nearest good one."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
from matplotlib import colormaps
from PIL import Image

from dnc_ext.data import ImageSet
from dnc_ext.errors import InputError
from dnc_ext.inference.unusual import Ranking
from dnc_ext.report.inline import Photo, pixels_uri

SIDE, LONGEST = 320, 1600  # a picture has the area of a square with the one, within the other
LONG_ASPECT = 3  # past which the pictures lie below each other
LEAST_PEAK = 1.5  # times the usual heat: an image with nothing unusual must not glow
OPACITY = 0.8


@dataclass(frozen=True)
class Case:
    score: float
    image: Photo
    heat: Photo
    close_up: Photo | None  # of an image that was cut into tiles
    nearest: Photo
    is_long: bool


def case_of(ranking: Ranking, rank: int) -> Case:
    name, heat, close_up = ranking.names[rank], None, None
    pixels = read(ranking.images, rank)
    if pixels is not None:
        heat = heated(pixels, ranking.heat_maps[rank].numpy(), ranking.usual_heat)
    if ranking.tiling.along > 1:
        close_up = _photo(name, _close_up(ranking, rank))
    return Case(
        float(ranking.scores[rank]),
        _photo(name, pixels),
        _photo(name, heat),
        close_up,
        _photo(ranking.nearest.names[rank], read(ranking.nearest, rank)),
        is_long=pixels is not None and pixels.shape[1] > LONG_ASPECT * pixels.shape[0],
    )


def read(images: ImageSet, position: int, enlarged: float = 1) -> np.ndarray | None:
    """RGB in the image's own shape; or None, if its file has gone or been damaged meanwhile."""
    try:
        return next(images.subset([position]).resized(SIDE, partial(_sides, enlarged)))
    except InputError:
        return None


def heated(pixels: np.ndarray, heat: np.ndarray, usual: float) -> np.ndarray:
    """The picture in grey, with colour from yellow to red where the heat is more than `usual`."""
    picture = Image.fromarray(pixels)
    smooth = np.asarray(Image.fromarray(heat).resize(picture.size, Image.Resampling.BICUBIC))
    peak = max(float(heat.max()), LEAST_PEAK * usual)
    level = ((smooth - usual) / max(peak - usual, 1e-6)).clip(0, 1)
    cover = OPACITY * (3 * level).clip(max=1)[..., None]
    colours = colormaps["autumn_r"](level, bytes=True)[..., :3]
    grey = np.asarray(picture.convert("L"))[..., None]
    return (grey * (1 - cover) + colours * cover).astype(np.uint8)


def _close_up(ranking: Ranking, rank: int) -> np.ndarray | None:
    """About half a tile around the hottest patch."""
    tiling = ranking.tiling
    if (pixels := read(ranking.images, rank, 2 * math.sqrt(tiling.across * tiling.along))) is None:
        return None
    (height, width, _), (x, y) = pixels.shape, ranking.place(rank)
    side = min(SIDE, height, width)
    top, left = (
        min(max(round(at * length - side / 2), 0), length - side)
        for at, length in ((y, height), (x, width))
    )
    return pixels[top : top + side, left : left + side]


def _sides(enlarged: float, width: int, height: int) -> tuple[int, int]:
    scale = enlarged * min(SIDE / math.sqrt(width * height), LONGEST / max(width, height))
    return math.ceil(scale * width), math.ceil(scale * height)


def _photo(name: str, pixels: np.ndarray | None) -> Photo:
    return Photo(name, "", None if pixels is None else pixels_uri(pixels, "jpeg"))
