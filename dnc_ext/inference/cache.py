"""Features that are kept between commands, by the content of the file and of the model.

Several commands can share the store, and a stopped one keeps its work. It is no stored format:
any change to this package gives new keys, and the old rows age out.
"""

import sqlite3
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import diskcache
import numpy as np
import torch
from diskcache.core import DBNAME, MODE_RAW
from torch import Tensor

from dnc_ext.errors import UnreadableImages, first_line, warn
from dnc_ext.files import StrPath
from dnc_ext.inference.feature_rows import require_room

MAX_BYTES = 8 * 2**30  # the oldest rows go first
ROWS = 1024  # read or written in one transaction
CHECKSUM_BYTES = 4
DAMAGE = sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR

Row = tuple[bytes, np.ndarray]  # a file's digest, and its features


def through_cache(
    folder: StrPath,
    name: str,
    files: list[Path],
    digests: list[bytes],
    compute: Callable[[list[int]], Generator[Tensor, None, None]],
) -> Tensor:
    """A row for each file. `compute` yields, in batches, those at the positions that it gets."""
    wanted = dict[bytes, list[int]]()  # by content: a copy costs nothing, and no edit is missed
    for position, key in enumerate(digests):
        wanted.setdefault(key, []).append(position)
    table = _Table(Path(folder).expanduser(), name)

    def computed() -> Iterator[Row]:
        if missing := list(wanted):
            with closing(compute([wanted[key][0] for key in missing])) as batches:
                rows = (row for batch in batches for row in batch.float().cpu().numpy())
                for row in zip(missing, rows, strict=True):
                    table.add(row)
                    yield row

    found = np.empty((0, 0), np.float32)
    with closing(table), _naming_copies(files, wanted):
        for key, row in chain(table.read(list(wanted)), computed()):
            if not len(found):
                require_room("features", len(files), len(row), "use fewer images at a time")
                found = np.empty((len(files), len(row)), np.float32)
            found[wanted.pop(key)] = row
    return torch.from_numpy(found)


class _BytesOnly(diskcache.Disk):
    """diskcache would unpickle an entry that asks for it, and open or delete a file it names."""

    def store(self, value: bytes, read: bool, key: Any = None) -> tuple[int, int, None, bytes]:
        return 0, MODE_RAW, None, value

    def fetch(self, mode: int, filename: str | None, value: Any, read: bool) -> bytes | None:
        return value if mode == MODE_RAW and isinstance(value, bytes) else None

    def get(self, key: Any, raw: bool) -> Any:
        return key

    def remove(self, file_path: str) -> None:
        """No entry of ours has a file."""


class _Table:
    """One model's rows. A damaged row is a missing one, and a damaged store is replaced.

    After any other failure it warns, and then holds nothing: the work does not depend on it.
    """

    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._prefix, self._waiting = folder, name.encode(), list[Row]()
        self._store: diskcache.Cache | None = None
        self._replaced = False
        self._open()

    def read(self, keys: list[bytes]) -> Iterator[Row]:
        for start in range(0, len(keys), ROWS):
            part, entries = keys[start : start + ROWS], []
            if (store := self._store) is not None:
                with self._recovering(), store.transact():
                    entries = [store.get(self._prefix + key) for key in part]
            for key, entry in zip(part, entries, strict=False):
                if entry and entry == self._entry(key, entry[CHECKSUM_BYTES:]):
                    yield key, np.frombuffer(entry, np.float32, offset=CHECKSUM_BYTES)

    def add(self, row: Row) -> None:
        self._waiting.append(row)
        if len(self._waiting) == ROWS:
            self._write()

    def close(self) -> None:
        self._write()
        self._disconnect()

    def _entry(self, key: bytes, values: bytes) -> bytes:
        """The checksum covers the key too, so that a damaged index cannot serve another's row."""
        return zlib.crc32(values, zlib.crc32(self._prefix + key)).to_bytes(CHECKSUM_BYTES) + values

    def _write(self) -> None:
        rows, self._waiting = self._waiting, []
        if rows and (store := self._store) is not None:
            with self._recovering(), store.transact():
                for key, row in rows:
                    store.set(self._prefix + key, self._entry(key, row.tobytes()))

    def _open(self) -> None:
        with self._recovering():
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / DBNAME).touch(0o600)
            self._store = diskcache.Cache(
                self._folder,
                timeout=30,
                disk=_BytesOnly,
                size_limit=MAX_BYTES,
                eviction_policy="least-recently-stored",  # so that reading writes nothing
                sqlite_journal_mode="delete",  # a write-ahead log is unsafe on a network's disk
                sqlite_mmap_size=0,  # a mapped file that shrinks kills the process
            )

    def _disconnect(self) -> None:
        store, self._store = self._store, None
        if store is not None:
            store.close()

    @contextmanager
    def _recovering(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # diskcache fails in many ways on damaged settings
            self._disconnect()
            if self._replaced or not _is_damage(error):
                warn(f"going on without the feature cache {self._folder}: {first_line(error)}")
                return
            self._replaced = True
            with self._recovering():
                for name in DBNAME, f"{DBNAME}-journal":
                    (self._folder / name).unlink(missing_ok=True)
                self._open()


def _is_damage(error: Exception) -> bool:
    """As opposed to a full, read-only or busy disk, where the rows are still good."""
    if code := getattr(error, "sqlite_errorcode", 0):
        return (code & 0xFF) in DAMAGE
    return not isinstance(error, (OSError, diskcache.Timeout))


@contextmanager
def _naming_copies(files: list[Path], positions: dict[bytes, list[int]]) -> Iterator[None]:
    """Only the first of equal files is decoded, and all empty ones are equal."""
    try:
        yield
    except UnreadableImages as error:
        causes = dict(error.causes)
        for first, *copies in ([str(files[n]) for n in each] for each in positions.values()):
            if first in causes:
                causes |= {copy: causes[first].replace(first, copy) for copy in copies}
        raise UnreadableImages(causes) from error.__cause__
