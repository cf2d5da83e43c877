"""Readers of the benchmark's data sets that come as one folder per class."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from dnc_ext.data.listing.entries import Entry, ListedSource
from dnc_ext.data.listing.folder import image_names
from dnc_ext.errors import InputError

EUROSAT = """AnnualCrop Forest HerbaceousVegetation Highway Industrial Pasture PermanentCrop
    Residential River SeaLake"""
PLACES = """amusement_arcade attic bathroom canal-natural church-indoor corridor dining_hall
    field-wild lecture_room natural_history_museum patio phone_booth restaurant_patio shed stable
    veterinarians_office"""
PLACES_DRAWN_FROM, PLACES_PER_CLASS = 365, 1715
PLANTAE = """5265 5345 5521 5544 5731 5740 5774 5807 5838 5850 5894 5907 5956 6068 6134 6237 6422
    6436 6453 6461 6523 6559 6568 6594 6641 6709 6741 6803 6804 6825 6828 6837 6839 6840 6859 6890
    6909 6914 7051 7095 7145 7150 7196 7222 7246 7251 7302 7410 7477 7496 7512 7519 7645 7739 7741
    7742 7757 7758 7763 7765 7774 7901 7935 7967 7972 8049 8063 8067 8076"""
MINIIMAGENET = """n01532829 n01558993 n01704323 n01749939 n01770081 n01843383 n01910747 n02074367
    n02089867 n02091831 n02101006 n02105505 n02108089 n02108551 n02108915 n02111277 n02113712
    n02120079 n02165456 n02457408 n02606052 n02687172 n02747177 n02795169 n02823428 n02966193
    n03017168 n03047690 n03062245 n03207743 n03220513 n03337140 n03347037 n03400231 n03476684
    n03527444 n03676483 n03838899 n03854065 n03888605 n03908618 n03924679 n03998194 n04067472
    n04243546 n04251144 n04258138 n04275548 n04296562 n04389033 n04435653 n04443257 n04509417
    n04515003 n04596742 n04604644 n04612504 n06794110 n07584110 n07697537 n07747607 n09246464
    n13054560 n13133613"""
WORDNET_ID_LENGTH = 9

Reader = Callable[[Path], ListedSource]


def named(classes: str, *inside: str) -> Reader:
    """Reads the folders of these classes, which lie in the root or in one of `inside`."""
    return lambda root: _listed(_named(root, inside, classes.split()))


def matching(pattern: str, *inside: str) -> Reader:
    """The same for classes that are known by the pattern of their names."""

    def read(root: Path) -> ListedSource:
        for path in (*inside, "."):
            if folders := [folder for folder in (root / path).glob(pattern) if folder.is_dir()]:
                return _listed(folders)
        raise InputError(f"there are no class folders in {inside[0]}")

    return read


def places(root: Path) -> ListedSource:
    """The benchmark's random subset. A tree that is already cut to it is taken whole."""
    random = np.random.RandomState(0)
    random.permutation(PLACES_DRAWN_FROM)  # the same generator first drew the classes
    chosen = []
    for folder in _named(root, ["places365_standard/train", "train"], PLACES.split()):
        entries = _entries(folder)
        chosen += [entries[index] for index in random.permutation(len(entries))[:PLACES_PER_CLASS]]
    return ListedSource(chosen)


def miniimagenet(root: Path) -> ListedSource:
    classes, flat = MINIIMAGENET.split(), root / "images"
    if not any(flat.glob(f"{classes[0]}*.*")):
        return _listed(_named(root, ["train", "images"], classes))
    labels = {name: name[:WORDNET_ID_LENGTH] for name in image_names(flat)}
    return ListedSource(
        Entry(f"{label}/{name}", flat / name, label)
        for name, label in labels.items()
        if label in classes
    )


def _named(root: Path, inside: Sequence[str], classes: Sequence[str]) -> list[Path]:
    """The folders of these classes. Others beside them are never listed, however large."""
    parent = max(
        (root / path for path in (*inside, ".")),
        key=lambda parent: sum((parent / name).is_dir() for name in classes),
    )
    for name in classes:
        if not (parent / name).is_dir():
            raise InputError(f"there is no folder {(parent / name).relative_to(root)}")
    return [parent / name for name in classes]


def _entries(folder: Path) -> list[Entry]:
    if not (names := image_names(folder)):
        raise InputError(f"there are no images in {folder.name}")
    return [Entry(f"{folder.name}/{name}", folder / name, folder.name) for name in names]


def _listed(folders: Sequence[Path]) -> ListedSource:
    return ListedSource(entry for folder in folders for entry in _entries(folder))
