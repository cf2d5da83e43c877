"""A new folder of the user's images. The originals are only read."""

import logging
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from dnc_ext.data import ImageSet
from dnc_ext.data.labels.class_folders import REJECTED
from dnc_ext.data.listing.stand_ins import save_stand_in
from dnc_ext.data.pictures import picture_of
from dnc_ext.files import staging_folder
from dnc_ext.progress import progress_bar

NAME_BYTES = 240  # file systems take 255, and a number may be added
PICTURE_SIDE = 2048  # the most that a labeler's picture has

log = logging.getLogger(__name__)


def sort_into(
    folder: Path, names: Sequence[str], files: Sequence[Path], classes: list[list[str]], link: bool
) -> None:
    """Puts a copy of each file into the subfolder of each of its classes.

    A `link` is a hard one, which outlives the original, and a copy where there can be none.
    """
    known = sorted({name for own in classes for name in own}, key=lambda name: (not name, name))
    below = dict(zip(known, _distinct(name or REJECTED for name in known), strict=True))
    copies = 0
    with staging_folder(folder) as staged, progress_bar("Placing", len(names)) as advance:
        for source, own, name in zip(files, classes, _distinct(_short(names)), strict=True):
            for target in (staged / below[label] / name for label in own):
                target.parent.mkdir(exist_ok=True)
                if link:
                    with suppress(OSError):  # as on another file system
                        target.hardlink_to(source.resolve())
                if not target.exists():
                    shutil.copyfile(source, target)
                    copies += 1
            advance()
    if link and copies:
        log.info(f"note: {copies:,} of the files could not be linked, and are copies")


def hand_out(folder: Path, images: ImageSet, as_stored: bool) -> None:
    """Puts a stand-in for each image into `folder`. `as_stored`: no bands or range were chosen."""
    names = _distinct(f"{PurePosixPath(name).with_suffix('.png')}" for name in _short(images.names))
    with staging_folder(folder) as staged, progress_bar("Drawing", len(names)) as advance:
        for position, (original, name) in enumerate(zip(images.paths, names, strict=True)):
            assert original
            picture, plain = picture_of(images, position, PICTURE_SIDE, as_stored)
            save_stand_in(picture, staged / name, original, folder.absolute().name, plain)
            advance()


def _short(names: Sequence[str]) -> list[str]:
    """Without their folders, where that leaves them distinct."""
    shared = Counter(PurePosixPath(name).name for name in names)
    return [name if shared[last := PurePosixPath(name).name] > 1 else last for name in names]


def _distinct(names: Iterable[str]) -> list[str]:
    """Each as one visible part of a path, and unlike the others also where case does not count."""
    found, taken = [], Counter[str]()
    for name in names:
        name = os.fsdecode(os.fsencode(name)[-NAME_BYTES:].lstrip(bytes(range(0x80, 0xC0))))
        free = name = re.sub(r"[/\\\0]|^\.", "_", name)
        while free.casefold() in taken:
            taken[name.casefold()] += 1
            stem, suffix = os.path.splitext(name)  # noqa: PTH122
            free = f"{stem}-{taken[name.casefold()]}{suffix}"
        taken[free.casefold()] = 1
        found.append(free)
    return found
