"""Writing a file so that a reader sees the old one or the new one, never a part; and several
files so that all appear or none."""

import glob
import json
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO

from dnc_ext.errors import DncError, first_line

TOKEN_BYTES = 4

StrPath = str | os.PathLike[str]

# Within `together`: each of its paths, and where the finished content waits once it is written.
_waiting: ContextVar[dict[Path, Path | None] | None] = ContextVar("waiting", default=None)


def write_atomically(path: StrPath, content: bytes) -> None:
    with writing_atomically(path) as file:
        file.write(content)


@contextmanager
def writing_atomically(path: StrPath) -> Iterator[BinaryIO]:
    """Yields a file that becomes `path` if the block ends without an error."""
    with _staged(Path(path)) as partial, _synced(partial) as file:
        yield file


def write_folder_atomically(path: Path, contents: Mapping[str, bytes]) -> None:
    """A new folder that appears with all of its files."""
    with staging_folder(path) as partial:
        for name, content in contents.items():
            with _synced(partial / name) as file:
                file.write(content)


@contextmanager
def staging_folder(path: Path) -> Iterator[Path]:
    """Yields a folder that becomes `path`, which is new or empty, if the block ends well."""
    with _staged(path) as partial:
        partial.mkdir()
        yield partial


def remove_leftovers(*paths: Path) -> None:
    """Removes what killed writers of these paths left. No other process may be writing them."""
    for path in paths:
        pattern = _partial_name(glob.escape(path.name), "[0-9a-f]" * 2 * TOKEN_BYTES)
        for partial in path.parent.glob(pattern):
            _remove(partial)


@contextmanager
def together(paths: Sequence[Path]) -> Iterator[None]:
    """What the block writes to `paths` through this module appears as it ends well, or never.

    No system renames several files at once. So a journal names them first, from which
    `half_published` knows the files of a process that was killed between two renames.
    """
    waiting: dict[Path, Path | None] = dict.fromkeys(map(Path.absolute, paths))
    token = _waiting.set(waiting)
    try:
        yield
        _publish(paths, {path: own for path in paths if (own := waiting[path.absolute()])})
    finally:
        _waiting.reset(token)
        for partial in filter(None, waiting.values()):
            _remove(partial)


def half_published(paths: Sequence[Path]) -> set[Path]:
    """The files that a killed `together(paths)` left without the rest, if unchanged since."""
    present = [path for path in paths if os.path.lexists(path)]
    if 0 < len(present) < len(paths):
        with suppress(OSError, ValueError):  # there is no journal
            stamps = json.loads(_journal(paths).read_bytes())
            return {path for path in present if path.is_file() and _stamp(path) in stamps}
    return set()


def _publish(paths: Sequence[Path], partials: dict[Path, Path]) -> None:
    if not partials:
        return
    journal, path = _journal(paths), paths[0]
    try:
        if len(partials) > 1:
            journal.write_text(json.dumps(list(map(_stamp, partials.values()))))
        # A folder comes last, so that no rerun has to replace one.
        for path in sorted(partials, key=lambda path: partials[path].is_dir()):
            partials[path].replace(path)
    except OSError as error:
        raise DncError(f"cannot write {path}: {first_line(error)}") from error
    finally:
        published = [path for path, partial in partials.items() if not partial.exists()]
        if len(published) < len(partials):
            for path in published:
                _remove(path)
        _remove(journal)


def _journal(paths: Sequence[Path]) -> Path:
    """Named as a partial file, so that `remove_leftovers` takes it too."""
    return paths[0].with_name(_partial_name(paths[0].name, "00" * TOKEN_BYTES))


def _stamp(path: Path) -> list[int]:
    """What a rename keeps, and an edit or another file does not."""
    status = path.lstat()
    return [status.st_ino, status.st_size, status.st_mtime_ns]


@contextmanager
def _staged(path: Path) -> Iterator[Path]:
    waiting, target = _waiting.get() or {}, path.absolute()
    for folder in target.parents:
        if staged := waiting.get(folder):  # the file appears with the folder that it lies in
            target = staged / target.relative_to(folder)
    partial = target.with_name(_partial_name(target.name, secrets.token_hex(TOKEN_BYTES)))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        if target in waiting:
            waiting[target] = partial
        else:
            partial.replace(target)
    except OSError as error:
        raise DncError(f"cannot write {path}: {first_line(error)}") from error
    finally:
        if waiting.get(target) != partial:
            _remove(partial)


@contextmanager
def _synced(path: Path) -> Iterator[BinaryIO]:
    with path.open("xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _partial_name(name: str, token: str) -> str:
    return f".{name}.{token}.partial"


def _remove(partial: Path) -> None:
    with suppress(OSError):  # it is gone, or the write's own error says what is wrong
        if partial.is_dir():
            shutil.rmtree(partial)
        else:
            partial.unlink()
