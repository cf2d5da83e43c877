"""Legend: the number and the colour that stand for each class in a map."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from dnc_ext.errors import InputError, listed

# What a reader of land-cover maps expects, by a word of the class's name. The first match holds.
CUSTOMARY = {
    "water|lake|river|sea|ocean|pond": "#2b7bba",
    "forest|tree|woodland|wood": "#1e7a3c",
    "vegetation|grass|grassland|pasture|meadow": "#8cc665",
    "crop|cropland|field|farmland|agriculture": "#e8c95a",
    "road|highway|street": "#3c3c3c",
    "building|urban|built|residential": "#d1342f",
    "bare|soil|sand|desert|land": "#cfb08a",
    "snow|ice|cloud": "#ffffff",
    "background": "#000000",
}
NO_DATA_16 = 65535


@dataclass(frozen=True)
class Legend:
    classes: list[str]
    values: list[int]
    colors: list[str]  # as #rrggbb

    @classmethod
    def of(
        cls,
        classes: list[str],
        values: list[int] | None = None,
        colors: Mapping[str, str] | None = None,
    ) -> "Legend":
        """A class's value is its position, unless the `values` are given and fit into a map."""
        if not values or max(values) >= NO_DATA_16 or len(set(values)) < len(values):
            values = list(range(len(classes)))
        chosen = {name: _as_hex(color) for name, color in (colors or {}).items()}
        if unknown := sorted(chosen.keys() - set(classes)):
            raise InputError(
                f"--colors names {listed(unknown)}, but the classes are {listed(classes, 20)}"
            )
        for name in classes:
            unused = (color for color in _customary(name) if color not in chosen.values())
            if name not in chosen and (color := next(unused, None)):
                chosen[name] = color
        free = iter(_unlike(list(chosen.values()), len(classes)))
        return cls(classes, values, [chosen.get(name) or next(free) for name in classes])

    def recoloured(self, colors: Mapping[str, str] | None) -> "Legend":
        own = dict(zip(self.classes, self.colors, strict=True))
        return replace(self, colors=self.of(self.classes, None, own | dict(colors or {})).colors)

    @property
    def rgb(self) -> np.ndarray:
        """(classes, 3) uint8"""
        return _as_rgb(self.colors)


def _customary(name: str) -> list[str]:
    """Its colour, and a paler one for when a river has taken the lake's."""
    words = " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)).lower()
    found = [color for key, color in CUSTOMARY.items() if re.search(rf"\b({key})s?\b", words)]
    if not found or re.search(r"\b(no|non|not|shadow)\b", words):
        return []
    return [found[0], f"#{(128 + _as_rgb(found)[0] // 2).tobytes().hex()}"]


def _as_hex(color: str) -> str:
    from matplotlib.colors import to_hex

    try:
        return to_hex(color.lower())
    except ValueError:
        raise InputError(f"{color!r} is no colour; give a name like blue, or #0000ff") from None


def _as_rgb(colors: list[str]) -> np.ndarray:
    return np.array([[*bytes.fromhex(color[1:])] for color in colors], np.uint8).reshape(-1, 3)


def _unlike(taken: list[str], count: int) -> list[str]:
    """At least so many colours. Those that resemble one of the `taken` come last."""
    from matplotlib import colormaps
    from matplotlib.colors import to_hex

    if count > 20:
        colors = [*map(to_hex, colormaps["turbo"](np.linspace(0, 1, count)))]
    else:
        colors = [*map(to_hex, colormaps["tab20"](np.r_[0:20:2, 1:20:2]))]
    gaps = np.linalg.norm(_as_rgb(colors)[:, None] - _as_rgb(taken).astype(float), axis=2)
    return [colors[i] for i in np.argsort((gaps < 80).any(1), kind="stable")]
