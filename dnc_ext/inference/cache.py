"""Features that are kept between commands, by the content of the file and of the model.

Each model has a SQLite file, so several commands can share it, and a stopped one keeps its work.
It is no stored format: any change to this package starts new files, and the old ones age out.
"""

import hashlib
import json
import sqlite3
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from functools import lru_cache
from itertools import chain
from pathlib import Path

import numpy as np
import PIL
import torch
from torch import Tensor, nn

from dnc_ext.adapt.fingerprint import digest
from dnc_ext.errors import UnreadableImages, first_line, warn
from dnc_ext.files import StrPath
from dnc_ext.inference.embedding import require_room
from dnc_ext.models import InputSpec, unwrapped

MAX_BYTES = 4 * 2**30  # of the other models' files; the longest unused go first
ROWS = 1024  # written at a time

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
    table = _Table(Path(folder).expanduser() / f"{name}.sqlite")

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


class _Table:
    """After a failure it warns, and then holds nothing: the work does not depend on it."""

    def __init__(self, path: Path) -> None:
        self._path, self._waiting = path, list[Row]()
        self._database: sqlite3.Connection | None = None
        with self._warning():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(0o600)
            _prune(path)
            self._database = sqlite3.connect(path, timeout=30)
            self._database.execute("CREATE TABLE IF NOT EXISTS rows (key PRIMARY KEY, features)")

    def read(self, keys: list[bytes]) -> Iterator[Row]:
        query = "SELECT features FROM rows WHERE key = ?"
        if database := self._database:
            with self._warning():
                for key in keys:
                    for (values,) in database.execute(query, [key]).fetchall():
                        yield key, np.frombuffer(values, np.float32)

    def add(self, row: Row) -> None:
        self._waiting.append(row)
        if len(self._waiting) == ROWS:
            self._write()

    def close(self) -> None:
        self._write()
        if self._database:
            self._database.close()

    def _write(self) -> None:
        rows, self._waiting = [(key, row.tobytes()) for key, row in self._waiting], []
        if self._database and rows:
            with self._warning(), self._database:
                self._database.executemany("INSERT OR IGNORE INTO rows VALUES (?, ?)", rows)

    @contextmanager
    def _warning(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            if self._database:
                self._database.close()
            self._database = None
            warn(f"going on without the feature cache {self._path}: {first_line(error)}")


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


def model_digest(model: nn.Module, spec: InputSpec, precision: str) -> str:
    model = unwrapped(model)
    values = [(name, digest(t)) for name, t in (*model.named_parameters(), *model.named_buffers())]
    facts = [repr(model), values, spec.as_json(), spec.scale, precision, _code_digest()]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]


@lru_cache
def _code_digest() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest() + PIL.__version__


def _prune(used: Path) -> None:
    others = {path: path.stat() for path in used.parent.glob("[0-9a-f]" * 32 + ".sqlite")}
    total = 0
    for path in sorted(others.keys() - {used}, key=lambda path: -others[path].st_mtime):
        if (total := total + others[path].st_size) > MAX_BYTES:
            path.unlink(missing_ok=True)
