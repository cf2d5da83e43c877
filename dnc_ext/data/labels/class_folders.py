"""The classes that a tree's folders give its images. docs/images.md has the layouts."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from dnc_ext.data.labels.class_names import ONE_CLASS, composed, lists_among, merged, no_classes
from dnc_ext.data.labels.label_lists import label_lists
from dnc_ext.data.labels.table_rows import ONE_HOT, read_table
from dnc_ext.errors import listed, warn

VALIDATION = "val", "valid", "validation"
SPLITS = {"train", "training", *VALIDATION, "dev", "eval", "test", "testing"}
NOT_BY_CLASS = {"images", "imgs", "masks", "labels", "annotations"}  # what a detector's split holds
REJECTED = "unfamiliar"  # where `dnc predict` sorts the images without a class


class FolderClasses(NamedTuple):
    classes: dict[str, str]  # by the image's name; one that lies too deep has a path as its class
    others: dict[str, list[str]]  # the images without a class, by the reason

    def warn_of_others(self) -> None:
        for reason, names in self.others.items():
            warn(f"left out {listed(names)}, {reason}")


def folder_classes(root: Path, names: Sequence[str]) -> FolderClasses:
    tops = {name.partition("/")[0] for name in names if "/" in name}
    splits = {f"{top}/" for top in tops} if {top.casefold() for top in tops} <= SPLITS else set()
    tables = {part: _one_hot(root / part) for part in sorted({"", *splits})}
    classes, others = dict[str, str](), defaultdict[str, list[str]](list)
    for name in names:
        part = name[: name.find("/") + 1] if splits else ""
        below, table = name.removeprefix(part), tables[part]
        if label := below.rpartition("/")[0] if table is None else table.get(composed(below)):
            classes[name] = label
        elif table is None:
            others[f"in {root / part} but in none of its class folders"].append(name)
        else:
            others[f"without a class in {root / part / ONE_HOT}"].append(name)
    missing = no_classes(classes.values()) | {REJECTED}
    for name in [name for name, label in classes.items() if label in missing]:
        others[f"since '{classes.pop(name)}' is no class"].append(name)
    return FolderClasses(classes, dict(others))


def usable_classes(root: Path, classes: dict[str, str], multi_label: bool) -> dict[str, str] | str:
    """`classes` with one spelling for each, or why they are no labels. Several are joined by |."""
    labels = set(classes.values())
    if not labels or (labels <= NOT_BY_CLASS and all(name.count("/") > 1 for name in classes)):
        return f"each must lie at {root}/CLASS/FILE, but there are no class folders with images"
    for name, label in classes.items():
        if "/" in label and f"{label}/" in name:
            return f"each must lie at {root}/CLASS/FILE, but {name} does not"
    if multi_label:
        each = label_lists(classes.values(), str(root))
        return {name: "|".join(sorted(each[label])) for name, label in classes.items()}
    if lists := lists_among(labels):
        name = next(name for name, label in classes.items() if label in lists)
        return f"{root / name} has several classes, '{classes[name]}', but {ONE_CLASS}"
    spellings = merged(classes.values(), str(root))
    return {name: spellings[label] for name, label in classes.items()}


def _one_hot(folder: Path) -> dict[str, str] | None:
    """Each file's class by the folder's own table, if it has one. Several are joined by |."""
    if not (table := folder / ONE_HOT).is_file():
        return None
    labels = defaultdict[str, set[str]](set)
    for row in read_table(table, {"file": None, "class": None}).rows:
        labels[composed(row.file)].add(row.label)
    return {file: "|".join(sorted(own)) for file, own in labels.items()}
