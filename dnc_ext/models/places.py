"""How a stored file names local weights without an absolute path, and how they are found again.

A name is "NAME=./PATH" for a weights file, "folder=./PATH" for a folder of transformers', and
"local-dir=./PATH" for one of timm's. The cache remembers where each PATH lay on this machine.
"""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from dnc_ext.errors import DncError, InputError
from dnc_ext.files import write_atomically
from dnc_ext.ops.build import cache_folder

FOLDERS = {"folder": "", "local-dir": "local-dir:"}  # each kind's prefix for `build`
REMEMBERED = 16  # places for one PATH
_NAME_AND_PATH = re.compile(r"((?:[\w-]+=\./)?.+?)=((?:\.?/|[A-Za-z]:[\\/]).*)")


def split_name(name: str) -> tuple[str, str | None]:
    """The architecture, and the path of any weights file."""
    match = _NAME_AND_PATH.fullmatch(name)
    return (match[1], match[2]) if match and match[1] not in FOLDERS else (name, None)


def portable_path(path: Path) -> str:
    """From the working folder if it lies below that, or else its last part alone."""
    path, here = Path(os.path.abspath(path)), Path.cwd()  # noqa: PTH100, as a link keeps its name
    # From above the home folder, the path would spell out the user's name.
    below = here in path.parents and here not in Path.home().parents
    short = f"./{path.relative_to(here).as_posix() if below else path.name}"
    if (known := _remembered(short))[:1] != [path]:
        places = list(dict.fromkeys([path, *known]))[:REMEMBERED]
        with suppress(DncError):  # it is only a hint
            write_atomically(_notes(short), b"\0".join(map(os.fsencode, places)))
    return short


def portable_folder(name: str) -> str:
    """`name` itself, unless it is that of a model's local folder."""
    folder = Path(name.removeprefix("local-dir:"))
    if not (folder.is_absolute() or (folder / "config.json").is_file()):
        return name
    return f"{'local-dir' if name.startswith('local-dir:') else 'folder'}={portable_path(folder)}"


def located(recorded: str) -> Path:
    """The likeliest place of a recorded path, or the path itself if there is none."""
    return next(_places(recorded, None), Path(recorded))


def located_folder(name: str) -> str:
    """Undoes `portable_folder`."""
    kind, _, recorded = name.partition("=")
    if kind not in FOLDERS or not recorded:
        return name
    if not (folder := located(recorded)).is_dir():
        raise InputError(f"there is no model folder {recorded}")
    return f"{FOLDERS[kind]}{folder.absolute()}"


def local_names(name: str, stored: Path) -> list[str]:
    """A name for each place where the weights may lie that the file `stored` calls `name`."""
    architecture, recorded = split_name(name)
    if recorded:
        return [f"{architecture}={place}" for place in _places(recorded, stored)]
    kind, _, recorded = name.partition("=")
    if kind in FOLDERS:
        return [f"{FOLDERS[kind]}{place}" for place in _places(recorded, stored)]
    return []


def _places(recorded: str, stored: Path | None) -> Iterator[Path]:
    path = Path(recorded)
    places = [path.absolute(), *_remembered(recorded)]
    if stored:
        beside = stored.absolute().parents
        places += [beside[0] / path.name, Path.cwd() / path.name, *(up / path for up in beside)]
    return filter(os.path.exists, dict.fromkeys(places))


def _remembered(short: str) -> list[Path]:
    try:
        places = _notes(short).read_bytes().split(b"\0")
    except OSError:
        return []
    return [Path(os.fsdecode(place)) for place in filter(os.path.exists, places)]


def _notes(short: str) -> Path:
    return cache_folder() / "places" / hashlib.sha256(os.fsencode(short)).hexdigest()[:16]
