"""A job's files: none is overwritten, and a kill at any moment loses none. Imports no torch."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dnc_ext.checkpoint_file import mark_writing, summary_of
from dnc_ext.errors import InputError, first_line
from dnc_ext.files import remove_leftovers, write_atomically


@dataclass(frozen=True)
class Outputs:
    """The files of a training job, which marks its checkpoint before it writes the first.

    That checkpoint is removed last. So while it is there and marked, any of the files is that of a
    killed attempt at the same training, which the checkpoint's own check of its run makes sure of.
    """

    checkpoint: Path
    files: tuple[Path, ...]
    rewriting: bool

    @classmethod
    def claim(cls, checkpoint: Path, *files: Path) -> "Outputs":
        """Refuses the files of another run. Creates nothing."""
        saved = summary_of(checkpoint)
        if not (rewriting := bool(saved and saved.writing)):
            check_new(*files)
        check_writable(checkpoint.parent)
        return cls(checkpoint, files, rewriting)

    def begin(self) -> None:
        """Just before writing. Another run may have finished there meanwhile."""
        if not self.rewriting:
            check_new(*self.files)
            mark_writing(self.checkpoint)

    def finish(self) -> None:
        remove_leftovers(self.checkpoint, *self.files)
        self.checkpoint.unlink(missing_ok=True)


def check_new(*paths: Path) -> None:
    for path in paths:
        if os.path.lexists(path):
            raise InputError(f"{path} already exists; remove it, or choose another --out")


def check_writable(out: Path) -> None:
    """Tries the nearest folder that exists, and creates nothing."""
    whole = out.absolute()
    try:
        tempfile.TemporaryFile(dir=next(filter(os.path.lexists, (whole, *whole.parents)))).close()
    except OSError as error:
        raise InputError(f"cannot write to --out {out}: {first_line(error)}") from error


def check_out(out: Path, suffix: str = "") -> None:
    """For the one output of a job that does not train."""
    check_suffix(out, suffix)
    check_new(out)
    check_writable(out)


@contextmanager
def writing_new(out: Path) -> Iterator[None]:
    """Around the writing of that output."""
    check_new(out)  # another command may have written it meanwhile
    remove_leftovers(out)
    yield


def check_suffix(out: Path, suffix: str) -> None:
    if suffix and out.suffix != suffix:
        raise InputError(f"--out must name a {suffix} file, not {out}")


def write_result(path: Path, result: dict[str, Any]) -> None:
    write_atomically(path, f"{json.dumps(result, indent=2, default=os.fspath)}\n".encode())
