"""A grid file to its cells."""

import itertools
import math
import tomllib
from dataclasses import MISSING, Field
from typing import Any, get_args

from dnc_ext.errors import InputError, failing_as, require_one_of
from dnc_ext.experiments.grid.adaptation import Adaptation
from dnc_ext.experiments.grid.cell import Cell
from dnc_ext.experiments.grid.division import Division
from dnc_ext.experiments.grid.heads import HeadTraining
from dnc_ext.settings import ANY

GRID_FORMAT = 1
MAX_CELLS = 10_000
KINDS: dict[str, type[Cell]] = {kind.kind: kind for kind in (Adaptation, Division, HeadTraining)}
TYPE_NAMES = {
    str: "text in quotes",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
}


def read_grid(text: str) -> list[Cell]:
    """The distinct cells in the file's order, each after its baseline.

    Top-level keys hold for every [[cells]] block that does not set them. A block stands for the
    product of its lists, and a file without blocks is one.
    """
    with failing_as("it is not valid TOML", tomllib.TOMLDecodeError):
        shared = tomllib.loads(text)
    version, name = shared.pop("format", None), shared.pop("kind", Adaptation.kind)
    if isinstance(version, int) and version > GRID_FORMAT:
        raise InputError(f"it has the format {version}; upgrade dnc_ext")
    if version != GRID_FORMAT:
        raise InputError(f"it must start with the line format = {GRID_FORMAT}")
    require_one_of("kind", name, KINDS)
    blocks = shared.pop("cells", [{}])
    if not (blocks and isinstance(blocks, list) and all(isinstance(b, dict) for b in blocks)):
        raise InputError("each block of cells must start with [[cells]]")

    products = [_axes(KINDS[name], shared | block) for block in blocks]
    if (count := sum(math.prod(map(len, axes.values())) for axes in products)) > MAX_CELLS:
        raise InputError(f"it has {count:,} cells, past the limit of {MAX_CELLS:,}")
    cells = [
        KINDS[name].of(**dict(zip(axes, values, strict=True))).essential()
        for axes in products
        for values in itertools.product(*axes.values())
    ]
    return list(dict.fromkeys(each for cell in cells for each in (cell.baseline(), cell) if each))


def _axes(kind: type[Cell], block: dict[str, Any]) -> dict[str, list[Any]]:
    """Each setting's values, in the order of the kind's settings."""
    known = kind.settings()
    for name in block:
        require_one_of("key", name, known)
    axes = {}
    for name, field in known.items():
        if name in block:
            values = block[name] if isinstance(block[name], list) else [block[name]]
            if not values:
                raise InputError(f"the list for {name} is empty")
            axes[name] = [_checked(field, value) for value in values]
        elif field.default is MISSING:
            raise InputError(f"the key '{name}' is missing")
    return axes


def _checked(setting: Field[Any], value: Any) -> Any:
    name, allowed = setting.name, get_args(setting.type) or (setting.type,)
    if type(value) is int and int not in allowed and float in allowed:
        value = float(value)  # so that 0 and 0.0 are one cell
    if type(value) not in allowed:
        wanted = " or ".join(TYPE_NAMES[each] for each in allowed if each in TYPE_NAMES)
        raise InputError(f"{name} must be {wanted}, not {value!r}")
    if isinstance(value, str) and not (value and value.isprintable()):
        raise InputError(f"{name} must be a printable name, not {value!r}")
    setting.metadata.get("rule", ANY).check(name, value)
    return value
