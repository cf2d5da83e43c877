"""Splitting a data set by class, so that a model is tested on classes that it never saw."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from dnc_ext.data.benchmarks.fine_grained import FINE_GRAINED, Box
from dnc_ext.data.image_set import ImageSet
from dnc_ext.data.labels.class_folders import VALIDATION
from dnc_ext.data.listing.entries import Entry, ListedSource
from dnc_ext.data.listing.folder import FolderSource, is_left_out
from dnc_ext.errors import InputError, require_one_of

LEAST_HELD_OUT = 5  # classes: a 5-way episode
CENTRE = 84 / 92  # of the short side, in evaluation


class ClassSplit(NamedTuple):
    train: ImageSet
    val: ImageSet
    test: ImageSet


def split_classes(
    path: str | os.PathLike[str],
    counts: Sequence[int] | None = None,
    *,
    seed: int = 0,
    layout: str | None = None,
) -> ClassSplit:
    """Three labeled sets with no class in common: `train`, `val` and `test`.

    Args:
        path: A folder of class folders; or of train/, val/ and test/, which is already split.
        counts, seed: How many classes each part draws. By default a half and two quarters.
        layout: "pets", "dogs", "cars", "cub" or "cub-cropped", for that data set as it is shipped
            and its published split.

    Raises:
        InputError: A part would have under two classes, or two parts share one.

    Example:
        >>> train, val, test = split_classes("leaves", (12, 5, 5))
    """
    root = Path(path).expanduser()
    if layout is None and not is_split(root):
        entries = _entries(FolderSource(root))
        parts = _drawn(sorted({entry.label for entry in entries}), counts, seed)
        sources = (ListedSource(e for e in entries if e.label in classes) for classes in parts)
        return ClassSplit(*map(ImageSet, sources))
    if counts is not None:
        raise InputError(f"the classes in {root} are already split, so they take no counts")
    return _prepared(root) if layout is None else _published(root, layout)


def is_split(root: Path) -> bool:
    """Whether it is split by class. A split by image has the classes of train/ in every part."""
    if not all(folder.is_dir() for folder in _folders(root).values()):
        return False
    train, val, test = (
        {path.name for path in folder.glob("*/") if not is_left_out(path.name)}
        for folder in _folders(root).values()
    )
    return not val | test <= train


def _folders(root: Path) -> dict[str, Path]:
    val = next((name for name in VALIDATION if (root / name).is_dir()), "val")
    return {"train": root / "train", "val": root / val, "test": root / "test"}


def load_classes(root: Path, without: Collection[str]) -> ImageSet:
    """The class folders of `root`, but for those named."""
    entries = _entries(FolderSource(root))
    return ImageSet(ListedSource(e for e in entries if e.label not in without))


class _Framed(ListedSource):
    """The middle `share` of each image's box or, without boxes, of its central square."""

    def __init__(
        self, entries: Iterable[Entry], part: str, boxes: Mapping[str, Box] | None = None
    ) -> None:
        super().__init__(entries)
        self._share, self._boxes = 1 if part == "train" else CENTRE, boxes
        self.full_scale = bool(boxes)

    def crop(self, index: int, image: Image.Image) -> Image.Image:
        side = min(image.size)
        square = (image.width - side) / 2, (image.height - side) / 2, side, side
        left, top, width, height = self._boxes[self.names[index]] if self._boxes else square
        x, y = (extent * (1 - self._share) / 2 for extent in (width, height))
        return image.crop((left + x, top + y, left + width - x, top + height - y))


def _published(root: Path, layout: str) -> ClassSplit:
    require_one_of("layout", layout, FINE_GRAINED)
    known = FINE_GRAINED[layout]
    source = known.data.source(root)
    if len(source.classes) != known.classes:
        raise InputError(
            f"{root} has {len(source.classes)} classes, but the published split of "
            f"{known.data.title} needs all {known.classes}"
        )
    parts = {name: known.part(rank, name) for rank, name in enumerate(source.classes, 1)}
    entries, boxes = _entries(source), known.boxes(source) if known.boxes else None
    members = {part: [e for e in entries if parts[e.label] == part] for part in ClassSplit._fields}
    return ClassSplit(*(ImageSet(_Framed(own, part, boxes)) for part, own in members.items()))


def _prepared(root: Path) -> ClassSplit:
    entries = {part: _entries(FolderSource(folder)) for part, folder in _folders(root).items()}
    split = ClassSplit(*(ImageSet(_Framed(own, part)) for part, own in entries.items()))
    classes = [name for images in split for name in images.classes]
    if len(set(classes)) < len(classes):
        raise InputError(
            f"train, val and test in {root} must have different classes, "
            f"but '{max(classes, key=classes.count)}' is in more than one"
        )
    return split


def _drawn(classes: list[str], counts: Sequence[int] | None, seed: int) -> list[set[str]]:
    if counts is None:
        held_out = max(LEAST_HELD_OUT, len(classes) // 4)
        counts = max(2, len(classes) - 2 * held_out), held_out, held_out
    if len(counts) != 3 or min(counts) < 2 or sum(counts) > len(classes):
        raise InputError(
            f"cannot split {len(classes)} classes {'/'.join(map(str, counts))}: "
            "train, val and test each need at least two of their own"
        )
    order = np.random.RandomState(seed).permutation(len(classes))
    return [{classes[i] for i in part} for part in np.split(order, np.cumsum(counts))[:3]]


def _entries(source: FolderSource | ListedSource) -> list[Entry]:
    labels = ImageSet(source).labeling
    return [Entry(name, source.path(n), labels.names(n)[0]) for n, name in enumerate(source.names)]
