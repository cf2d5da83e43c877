"""Cells that give an image several labels, as "cat|dog" and "['cat', 'dog']" do."""

import re
from collections.abc import Iterable

from dnc_ext.data.labels.class_names import composed, merged, no_classes
from dnc_ext.errors import listed, warn

NO_LABELS = "[]"  # the image was looked at and shows none; an empty cell is not yet labeled
SEPARATOR = re.compile(r"[|;]")
# A list or a set as Python prints it, or Label Studio's choices.
BRACKETED = re.compile(r'\{"choices": *\[(.*)\]\}|\[(.*)\]|\{(.*)\}')
ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^,\s][^,]*)""")


def label_lists(cells: Iterable[str], where: str) -> dict[str, set[str]]:
    """Each cell's labels, in one spelling each.

    A comma may be part of a name, so it separates only names that are labels in other cells.
    """
    cells = list(cells)
    parts = {cell: _parts(cell) for cell in set(cells)}
    known = {name for own in parts.values() for name in own}
    if unsure := sorted(c for c in parts if parts[c] == [c] and "," in c):
        for cell in unsure:
            if known.issuperset(split := [name.strip() for name in cell.split(",")]):
                parts[cell] = split
        kept = [f"'{cell}'" for cell in unsure if parts[cell] == [cell]]
        if kept and not any("|" in cell for cell in parts):
            warn(f"taking {listed(kept)} in {where} for one label each; separate labels by |")
    missing = no_classes(known)
    names = merged((name for cell in cells for name in parts[cell] if name not in missing), where)
    return {cell: {composed(names[n]) for n in own if n in names} for cell, own in parts.items()}


def _parts(cell: str) -> list[str]:
    if inside := BRACKETED.fullmatch(cell):
        parts = ["".join(item) for item in ITEM.findall("".join(inside.groups("")))]
        cell = "|".join(parts)
    return [name for part in SEPARATOR.split(cell) if (name := part.strip())]
