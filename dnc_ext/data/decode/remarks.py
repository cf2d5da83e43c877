"""What a user should hear about a set's images: each kind of thing once, and not once a file."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from dnc_ext.data.decode.raster import Raster
from dnc_ext.data.decode.rendering import has_own_windows
from dnc_ext.errors import warn
from dnc_ext.models.input_spec import InputSpec, Range

WIDEST_ASPECT = 8
SCENE_SIDE, SCENE_SIZES = 512, 3  # a georeferenced image past both is a scene
SCENE_TILES, TILE_SIDE = 16, 256  # and so is one as large as many of a support's, if they are tiles
# The share of an image's values. A given range or a CT window may well leave out most.
MOSTLY = {"fitted": 0.5, "given": 0.99, "image": 1.0}
WHOLE = (0, 1), (0, 65535)  # ranges that mean what 0 to 255 does
FEW = 0.05  # of a set: so many may lie outside the percentiles that it was fitted to

TEXTS = {
    "outside": "values mostly outside the range {range}, which become black or white; are they on "
    "the scale of the other images? --range sets another",
    "stretched": "more than 8 bits, in a set that has 8, so each is stretched on its own; "
    "--range LOW:HIGH gives one scale",
    "unwindowed": "a scanner's values, in a set whose files each had their own window, so each is "
    "scaled on its own; --window CENTRE:WIDTH gives one scale",
    "bytes": "8 bits, in a set that has more, so 0 is black and 255 white, whatever its range",
    "frames": "several frames, of which the first is used; --frames chooses the first or the "
    "middle one, or their max or mean",
    "scene": "the size of a scene, but each is squeezed into one input of {size}×{size}; "
    "dnc map classifies a scene tile by tile",
    "shape": f"one side over {WIDEST_ASPECT} times the other, but each is squeezed into a square",
}


class Facts(NamedTuple):
    """What decoding showed of an image. All are numbers, to be cached beside its features."""

    width: float
    height: float
    frames: float
    georeferenced: float
    windowed: float
    deep: float
    medical: float
    outside: float  # the share of its values

    @classmethod
    def of(cls, raster: Raster, outside: float) -> "Facts":
        flags = raster.georeferenced, raster.windowed, raster.deep, raster.medical
        return cls(*raster.size, raster.frames, *flags, outside)


class Remarks:
    def __init__(self, spec: InputSpec, tile: tuple[int, int] | None = None) -> None:
        """`tile` is the width and height of the support's images."""
        self._spec, self._tile = spec, tile
        self._names: dict[str, list[str]] = defaultdict(list)

    def note(self, name: str, image: Facts) -> None:
        spec, tile, (short, long) = self._spec, self._tile, sorted(image[:2])
        is_scene = image.georeferenced and long > max(SCENE_SIDE, SCENE_SIZES * spec.size)
        if tile and (image.georeferenced or max(tile) <= TILE_SIDE):
            is_scene = short * long >= SCENE_TILES * tile[0] * tile[1]
        fitted = spec.scale == "fitted" and not image.windowed
        found = {
            "outside": image.outside > max(MOSTLY[spec.scale], image.medical * MOSTLY["given"]),
            "stretched": fitted and image.deep and not spec.range,
            "unwindowed": image.medical and has_own_windows(spec),
            "bytes": fitted and not image.deep and spec.range and spec.range[0] not in WHOLE,
            "frames": image.frames > 1 and not spec.frames,
            "scene": is_scene,
            "shape": long > WIDEST_ASPECT * short,
        }
        for kind in filter(found.get, found):
            self._names[kind].append(name)

    def warn(self, images: int) -> None:
        spans = dict.fromkeys(f"{low:g}:{high:g}" for low, high in (self._spec.range or ())[:3])
        for kind, names in self._names.items():
            if kind != "outside" or len(names) > FEW * images:
                others = f" and {len(names) - 1:,} more have" if len(names) > 1 else " has"
                text = TEXTS[kind].format(range=",".join(spans), size=self._spec.size)
                warn(f"{min(names)}{others} {text}")


Note = Callable[[str, Facts], None]  # with an image's name


def warn_of_other_depth(own: tuple[Range, ...]) -> None:
    """For new images that got a range of their `own`, since their support has none."""
    if own[0] not in WHOLE:
        warn(
            "the images have more than 8 bits and the support has 8, so they cannot share a "
            f"scale; taking {own[0][0]:g} for black and {own[0][1]:g} for white"
        )
