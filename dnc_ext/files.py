"""Writing a file so that a reader sees the old one or the new one, never a part."""

import glob
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from dnc_ext.errors import DncError, first_line

TOKEN_BYTES = 4

StrPath = str | os.PathLike[str]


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
def _staged(path: Path) -> Iterator[Path]:
    partial = path.with_name(_partial_name(path.name, secrets.token_hex(TOKEN_BYTES)))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        partial.replace(path)
    except OSError as error:
        raise DncError(f"cannot write {path}: {first_line(error)}") from error
    finally:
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
