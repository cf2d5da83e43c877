"""Finds the image that a table's cell names, on whichever machine the table was written."""

import filecmp
import os
import re
import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote, urlsplit

from dnc_ext.data.labels.cells import spelled
from dnc_ext.data.listing.folder import FolderSource
from dnc_ext.errors import InputError

ADDRESS, ABSOLUTE = re.compile(r"[a-z][a-z0-9+]+://", re.IGNORECASE), re.compile(r"[/~]|\w:/")
# Label Studio puts eight random digits before an upload's name, and serves other files by a query.
UPLOAD = re.compile(r"(?:^|upload/(?:\d+/)?)[0-9a-f]{8}-([^/]+)$")
LOCAL_FILE = re.compile(r"/data/local-files/?\?d=(.+)")

Index = dict[str, list[int]]


class Finder:
    """Tries the path below the folder, then the name, then both without the extension, then the
    path from the table. Last comes the longest end of the cell that ends a path, in any case.
    """

    def __init__(self, folder: FolderSource) -> None:
        self._folder, self._paths = folder, list(map(_key, folder.names))
        self._root = _key(os.path.abspath(folder.root))  # noqa: PTH100
        self._ways: list[Index] = [defaultdict(list) for _ in range(4)]
        self.moved: list[int] = []  # images that lie in another folder than their cell says
        for index, path in enumerate(self._paths):
            keys = path, path.rpartition("/")[2], _stem(path), _stem(path).rpartition("/")[2]
            for way, key in zip(self._ways, keys, strict=True):
                way[key].append(index)

    def index(self, name: str, table: Path, where: str) -> int:
        if not name:
            raise InputError(f"{where} has a class, but no file")
        if (index := self.find(name, table, where)) is None:
            raise InputError(f"{where} names '{name}', which is no image in {self._folder.root}")
        return index

    def find(self, name: str, table: Path, where: str) -> int | None:
        """None if the folder has no such image."""
        key = _key(name)
        found = next((way[key] for way in self._ways if key in way), None)
        if found is None:
            whole = Path(os.path.abspath(table.parent), key)  # noqa: PTH100
            found = self._ways[0].get(os.path.relpath(whole, self._root)) or self._loosely(name)
            found = found or self._from_label_studio(name)
            if len(found) == 1 and _differ(whole, self._folder.root / self._folder.names[found[0]]):
                found = []
        if len(found) > 1:
            first, second = (self._folder.names[index] for index in found[:2])
            raise InputError(f"{where} names '{name}', which could be '{first}' or '{second}'")
        return found[0] if found else None

    def _from_label_studio(self, name: str) -> list[int]:
        if local := LOCAL_FILE.search(name):
            return self._loosely(f"/{unquote(local[1])}")
        upload = UPLOAD.search(_key(unquote(name)))
        return self._by_upload.get(_as_uploaded(upload[1]), []) if upload else []

    @cached_property
    def _by_upload(self) -> Index:
        images: Index = defaultdict(list)
        for index, path in enumerate(self._paths):
            images[_as_uploaded(path.rpartition("/")[2])].append(index)
        return images

    def _loosely(self, name: str) -> list[int]:
        key = _key("/" + unquote(urlsplit(name).path) if ADDRESS.match(name) else name).casefold()
        if not (end := next((end for end in _ends(key) if end in self._by_end), None)):
            return []
        found, depth = self._by_end[end], end.count("/")
        if whole := [index for index in found if self._paths[index].count("/") == depth]:
            return whole
        if end == key:
            return found
        # The folders disagree. A relative path then means another image, as train/1.jpg and
        # test/1.jpg do; another machine's may well be from before the images were sorted.
        if not ABSOLUTE.match(key):
            return []
        self.moved += found
        return found

    @cached_property
    def _by_end(self) -> Index:
        images: Index = defaultdict(list)
        for index, path in enumerate(map(str.casefold, self._paths)):
            for end in {*_ends(path), *_ends(_stem(path))}:
                images[end].append(index)
        return images


def _key(name: str) -> str:
    """The same for a path as Windows, macOS and `dnc predict` write it."""
    return os.path.normpath(unicodedata.normalize("NFC", spelled(name)).replace("\\", "/").strip())


def _as_uploaded(name: str) -> str:
    """A file's name as Django, and so Label Studio, stores it."""
    return re.sub(r"[^-\w.]", "", name.replace(" ", "_")).casefold()


def _stem(path: str) -> str:
    return os.path.splitext(path)[0]  # noqa: PTH122


def _ends(path: str) -> list[str]:
    """a/b/c, b/c, c"""
    return [path, *(path[slash.end() :] for slash in re.finditer("/", path))]


def _differ(named: Path, found: Path) -> bool:
    """Whether the cell names a file that exists, and `found` is not that or a copy of it."""
    both = os.path.isfile(named) and os.path.isfile(found)  # noqa: PTH113
    return both and not named.samefile(found) and not filecmp.cmp(named, found, shallow=False)
