"""Finding the images below a folder."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from dnc_ext.data.class_names import merged
from dnc_ext.data.decode import IMAGE_SUFFIXES, images_among
from dnc_ext.data.source import MAX_IMAGES, Source
from dnc_ext.errors import InputError, first_line, warn

SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "lost+found"}


class FolderSource(Source):
    def __init__(self, root: Path) -> None:
        """`root` may also be one image."""
        self._is_file = root.is_file()
        self.names = [root.name] if self._is_file else image_names(root)
        if not self.names:
            raise InputError(f"there are no images in {root}")
        self.root = (root.parent if self._is_file else root).absolute()

    def path(self, index: int) -> Path:
        return self.root / self.names[index]

    def labeling(self) -> tuple[list[str], list[int]] | str:
        if self._is_file:
            return f"{self.path(0)} is one file, not a folder of class folders"
        for name in self.names:
            if name.count("/") != 1:
                return f"each must lie at {self.root}/CLASS/FILE, but {name} does not"
        folders = [name.partition("/")[0] for name in self.names]
        classes = merged(folders, str(self.root))
        positions = {name: label for label, name in enumerate(sorted(set(classes.values())))}
        return list(positions), [positions[classes[folder]] for folder in folders]


def image_names(root: Path) -> list[str]:
    """The relative path of each image below `root`, in string order."""
    try:
        # Counted before any file is opened, so that a tree past the limit is refused quickly.
        names = list(islice(_names(root, "", frozenset()), MAX_IMAGES + 1))
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {first_line(error)}") from error
    if len(names) > MAX_IMAGES:
        raise InputError(f"{root} is past the limit of {MAX_IMAGES:,} files and folders")
    return sorted(images_among(root, names))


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
