"""Pictures that labelers get in place of the images, and the way back to those.

A stand-in is a PNG of 8 bits without the original's metadata. Its first chunk is a `Mark`, which
moves with it from folder to folder, and tells the original by its digest. Paths stay on the
owner's machine, in the cache. Whoever reads a stand-in gets the original.
"""

import hashlib
import json
import struct
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from PIL import Image, PngImagePlugin

from dnc_ext.errors import DncError, InputError
from dnc_ext.files import write_atomically
from dnc_ext.ops.build import cache_folder

FORMAT = 1
KEY = "dnc_ext.stand_in"
START_BYTES = 4096  # which hold the mark, also after an editor has put a few chunks before it

_seen: dict[str, Path] = {}  # the originals that this process has met, by their digests


class Mark(NamedTuple):
    sha256: str  # of the original's file
    length: int  # of that file, in bytes
    folder: str  # the name of the folder in which the picture was handed out
    plain: bool  # whether the picture shows all that the model would see of the original


def save_stand_in(
    picture: Image.Image, target: Path, original: Path, folder: str, plain: bool
) -> None:
    mark = Mark(_digest(original), original.stat().st_size, folder, plain)
    chunks = PngImagePlugin.PngInfo()
    chunks.add_text(KEY, json.dumps({"format": FORMAT} | mark._asdict()))
    picture.info = {}  # or Pillow would write the colour profile, with its maker's text
    picture.save(target, "PNG", pnginfo=chunks, compress_level=1)
    _remember(mark, original)


def mark_of(path: Path) -> Mark | None:
    """None for any other file. It is the decoder's task to say why one cannot be read."""
    if path.suffix.lower() != ".png":
        return None
    try:
        if not path.is_file():  # opening a pipe would wait for ever
            return None
        with path.open("rb") as file:
            before, found, after = file.read(START_BYTES).partition(f"tEXt{KEY}\0".encode())
    except OSError:
        return None
    if not found:
        return None
    try:
        (length,) = struct.unpack(">I", before[-4:])
        fields = json.loads(after[: length - len(KEY) - 1])
        if fields["format"] == FORMAT and bytes.fromhex(fields["sha256"]):
            return Mark(*(fields[name] for name in Mark._fields))
    except (struct.error, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is a picture of dnc suggest, but is damaged") from error
    raise InputError(f"{path} is a picture of a later dnc suggest; upgrade dnc_ext")


def original_of(mark: Mark) -> Path | None:
    """Where it was last seen, if it is still there and unchanged."""
    with suppress(OSError, ValueError):
        path = _seen.get(mark.sha256) or Path(json.loads(_record(mark).read_bytes()))
        if path.is_file() and _digest(path) == mark.sha256:
            return path
    return None


def find_originals(pictures: Iterable[Path], files: Iterable[Path]) -> None:
    """Looks among `files` for the originals that have moved, or were chosen on another machine."""
    lost = defaultdict[int, dict[str, Mark]](dict)
    for mark in filter(None, map(mark_of, pictures)):
        if not original_of(mark):
            lost[mark.length][mark.sha256] = mark
    for file in files if lost else ():
        with suppress(OSError):  # it is reported when it is decoded
            marks = lost.get(file.stat().st_size) if file.is_file() else None
            if marks and (found := marks.pop(_digest(file), None)):
                _remember(found, file)


def _remember(mark: Mark, original: Path) -> None:
    _seen[mark.sha256] = original.absolute()
    with suppress(DncError):  # without a cache, each command looks among its images again
        write_atomically(_record(mark), json.dumps(str(original.absolute())).encode())


def _record(mark: Mark) -> Path:
    return cache_folder() / "originals" / f"{mark.sha256}.json"


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
