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
from dnc_ext.files import staging_folder
from dnc_ext.progress import progress_bar

REJECTED = "unfamiliar"  # the folder of the images without a class
NAME_BYTES = 240  # file systems take 255, and a number may be added

log = logging.getLogger(__name__)


def place(images: ImageSet, folder: Path, classes: Sequence[str] | None, link: bool) -> None:
    """Puts each image into its class's subfolder or, without `classes`, into `folder` itself.

    A `link` is a hard one, which outlives the original, and a copy where there can be none.
    """
    shared = Counter(PurePosixPath(name).name for name in images.names)
    names = _distinct(
        name if shared[last := PurePosixPath(name).name] > 1 else last for name in images.names
    )
    if classes is not None:
        known = sorted(set(classes), key=lambda name: (not name, name))
        below = dict(zip(known, _distinct(name or REJECTED for name in known), strict=True))
        names = [f"{below[label]}/{name}" for label, name in zip(classes, names, strict=True)]
    copies = 0
    with staging_folder(folder) as staged, progress_bar("Placing", len(names)) as advance:
        for source, name in zip(images.paths, names, strict=True):
            assert source
            (target := staged / name).parent.mkdir(exist_ok=True)
            if link:
                with suppress(OSError):  # as on another file system
                    target.hardlink_to(source.resolve())
            if not target.exists():
                shutil.copyfile(source, target)
                copies += 1
            advance()
    if link and copies:
        log.info(f"note: {copies:,} of the files could not be linked, and are copies")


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
