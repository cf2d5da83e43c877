"""A job's files: none is overwritten, and a kill at any moment loses none. Imports no torch."""

import json
import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dnc_ext import archive
from dnc_ext.errors import InputError, failing_as
from dnc_ext.files import half_published, remove_leftovers, together, write_atomically
from dnc_ext.settings.record import Job

log = logging.getLogger(__name__)


class Outputs:
    """Building one refuses the files of another run, and creates nothing.

    A training marks its checkpoint before it writes the first file, and removes it last. So while
    it is there and marked, any of the files is that of a killed attempt at the same training, which
    the checkpoint's own check of its run makes sure of.
    """

    def __init__(self, job: Job) -> None:
        self.files, self.checkpoint = job.files, job.checkpoint
        saved = self.checkpoint and archive.peek(self.checkpoint, "checkpoint")
        self.rewriting = bool(saved and saved.manifest.get("writing") is True)
        if not self.rewriting:
            self._check_new()
        new = [path for path in self.files if not path.exists()]
        for path in [self.checkpoint.parent] if self.checkpoint else new:
            check_writable(path)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """The job's files that the block writes appear together as it ends, or not at all."""
        if not self.rewriting:
            self._check_new()  # another command may have written one meanwhile
            if self.checkpoint and self.checkpoint.exists():  # a read-out alone saves none
                archive.amend(self.checkpoint, "checkpoint", writing=True)
        with together(self.files):
            yield
        remove_leftovers(*self.files)
        if self.checkpoint:
            remove_leftovers(self.checkpoint)
            self.checkpoint.unlink(missing_ok=True)
        if self.files:
            log.info(f"Wrote {', '.join(map(str, self.files))}")

    def _check_new(self) -> None:
        ours = half_published(self.files)
        check_new(*(path for path in self.files if path not in ours))


@contextmanager
def dropping_if_empty(checkpoint: Path) -> Iterator[None]:
    """After an error, removes a new checkpoint without a step: it would refuse other settings."""
    is_new = not checkpoint.exists()
    try:
        yield
    except Exception:
        saved = archive.peek(checkpoint, "checkpoint")
        if is_new and saved and saved.shapes.get("losses") == [0]:
            checkpoint.unlink(missing_ok=True)
        raise


def check_new(*paths: Path) -> None:
    for path in paths:
        if os.path.lexists(path):
            raise InputError(f"{path} already exists; remove it, or choose another name")


def check_writable(out: Path) -> None:
    """Tries the nearest folder that exists, and creates nothing."""
    whole = out.absolute()
    with failing_as(f"cannot write to --out {out}", OSError):
        tempfile.TemporaryFile(dir=next(filter(os.path.lexists, (whole, *whole.parents)))).close()


def write_result(path: Path, result: dict[str, Any]) -> None:
    write_atomically(path, f"{json.dumps(result, indent=2, default=os.fspath)}\n".encode())
