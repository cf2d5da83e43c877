"""Where the C++ and CUDA sources lie, and hashes of what they hold."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[2]
# A wheel holds csrc/ inside the package; a checkout holds it beside the package.
CSRC = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"
PREBUILT = _PACKAGE / "prebuilt"

_SUFFIXES = {".cpp", ".cu", ".cuh", ".h"}
_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*(["<])([^">]+)', re.MULTILINE)


def source_digest(folder: Path = CSRC) -> str:
    """A hash of every source and header under `folder`. CMakeLists.txt computes the same."""
    files = sorted(str(file) for file in folder.rglob("*") if file.suffix in _SUFFIXES)
    return _digest(Path(file).read_bytes() for file in files)


def content_digest(source: Path, include: Sequence[Path] = (CSRC,)) -> str:
    """A hash of `source` and of each header of ours that it reaches, wherever they lie.

    An `#include` counts even under a false `#if`: that costs a rebuild, never a stale object.
    """
    texts: dict[Path, bytes] = {}
    waiting = [source]
    while waiting:
        if (file := waiting.pop().resolve()) in texts:
            continue
        texts[file] = file.read_bytes()
        for quote, name in _INCLUDE.findall(texts[file]):
            folders = [file.parent, *include] if quote == b'"' else include
            places = (folder / name.decode() for folder in folders)
            waiting += [place for place in places if place.is_file()][:1]
    return _digest(texts.values())


def _digest(texts: Iterable[bytes]) -> str:
    digests = "".join(hashlib.sha256(text).hexdigest() for text in texts)
    return hashlib.sha256(digests.encode()).hexdigest()[:16]
