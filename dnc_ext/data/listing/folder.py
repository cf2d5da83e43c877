"""Finding the images below a folder."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from dnc_ext.data.decode import IMAGE_SUFFIXES, images_among
from dnc_ext.data.labels.class_folders import folder_classes, usable_classes
from dnc_ext.data.labels.labels import Labels
from dnc_ext.data.listing.other_files import RAW, left_out, without_sidecars
from dnc_ext.data.listing.source import MAX_IMAGES, Source
from dnc_ext.data.listing.stand_ins import mark_of, original_of
from dnc_ext.errors import InputError, first_line, listed, warn

SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "lost+found"}


class FolderSource(Source):
    def __init__(self, root: Path, multi_label: bool = False) -> None:
        """`root` may also be one image."""
        self._is_file, self.multi_label = root.is_file(), multi_label
        names, others = ([root.name], "") if self._is_file else _listing(root)
        if not names:
            raise InputError(f"there are no images in {root}{others and ', only '}{others}")
        if others:
            warn(f"in {root}, left out {others}")
        self.root = (root.parent if self._is_file else root).absolute()
        self.names = _without_unsorted(self.root, names)
        self._originals: dict[str, Path | None] = {}

    def path(self, index: int) -> Path:
        """For a picture that `dnc suggest` made, the image that it stands for."""
        if (name := self.names[index]) not in self._originals:
            self._originals[name] = self._original(self.root / name)
        return self._originals[name] or self.root / name

    def _original(self, path: Path) -> Path | None:
        if not (mark := mark_of(path)):
            return None
        if not (original := original_of(mark)) and not mark.plain:
            raise InputError(
                f"{path} only shows an image for labeling, and that image has moved or changed; "
                f"dnc suggest IMAGES --support {self.root} finds it again among IMAGES"
            )
        return original

    def labeling(self) -> Labels | str:
        if self._is_file:
            return f"{self.root / self.names[0]} is one file, not a folder of class folders"
        found = folder_classes(self.root, self.names)
        for reason, (name, *_) in found.others.items():
            return f"each must lie at {self.root}/CLASS/FILE, but {name} does not, {reason}"
        if isinstance(classes := usable_classes(self.root, found.classes, self.multi_label), str):
            return classes
        return Labels.of_cells((classes[name] for name in self.names), self.multi_label)


def image_names(root: Path) -> list[str]:
    """The relative path of each image below `root`, in string order."""
    return _listing(root)[0]


def _listing(root: Path) -> tuple[list[str], str]:
    """`image_names`, and the words for what is left out."""
    try:
        # Counted before any file is opened, so that a tree past the limit is refused quickly.
        names = list(islice(_names(root, "", frozenset()), MAX_IMAGES + 1))
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {first_line(error)}") from error
    if len(names) > MAX_IMAGES:
        raise InputError(f"{root} is past the limit of {MAX_IMAGES:,} files and folders")
    names = without_sidecars(names)
    images = sorted(images_among(root, (n for n in names if not n.lower().endswith(RAW))))
    return images, left_out(names, images)


def _without_unsorted(root: Path, names: list[str]) -> list[str]:
    """Without the pictures that still lie in the subfolder that `dnc suggest` made for them."""
    kept, unsorted = [], dict[str, bool]()
    for name in names:
        folder = name.rpartition("/")[0]
        if folder and folder not in unsorted and name.endswith(".png"):  # one tells for all
            mark = mark_of(root / name)
            unsorted[folder] = bool(mark and _is_handed_out(root / folder, mark.folder))
        if not unsorted.get(folder):
            kept.append(name)
    if len(kept) < len(names):
        folders = listed([str(root / folder) for folder in unsorted if unsorted[folder]])
        why = f"{folders}, whose pictures from dnc suggest are not yet sorted into class folders"
        if not kept:
            raise InputError(f"there are no images in {root} but in {why}")
        warn(f"left out {why}")
    return kept


def _is_handed_out(folder: Path, name: str) -> bool:
    """Whether it is the folder of that name, and not a class that shares it, as "2" may."""
    if folder.name != name or folder.parent.name == name:
        return False
    numbered = (path for path in folder.parent.glob("*/") if path.name.isdigit())
    return not (name.isdigit() and any(path != folder for path in numbered))


def is_left_out(name: str) -> bool:
    return name.startswith(".") or name in SYSTEM_FOLDERS


def _names(folder: Path, prefix: str, ancestors: frozenset[Path]) -> Iterator[str]:
    """Of files, and of folders with a slash at the end."""
    real = folder.resolve()
    if real in ancestors:  # a link back up the tree
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if is_left_out(entry.name):
                continue
            if entry.is_symlink() and not os.path.exists(entry):  # noqa: PTH110
                if entry.name.lower().endswith(IMAGE_SUFFIXES):  # refused when it is read
                    yield prefix + entry.name
                else:
                    warn(f"left out {entry.path}, a broken link to {Path(entry).readlink()}")
            elif entry.is_dir():
                yield (below := f"{prefix}{entry.name}/")
                yield from _names(Path(entry), below, ancestors | {real})
            else:
                yield prefix + entry.name
