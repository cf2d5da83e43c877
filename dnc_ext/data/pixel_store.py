"""Decoded images by index, wherever they lie: in memory, in a temporary file or on a GPU."""

import copy
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from io import BufferedRandom
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dnc_ext.errors import DncError, InputError, failing_as

GPU_SHARE = 0.25  # of the free memory; the rest is for the step
UPLOAD_BYTES = 2**26
DISK_FOLDER = "/var/tmp"  # where there is one, since /tmp is often held in memory


class PixelStore:
    """Stands in for a tensor (N, size, size, C) on `device`: indexing it brings those images there.

    A file has no name, so the system frees it however the process ends. It is read and not mapped,
    since mapped pages count as the process's memory.
    """

    _file: BufferedRandom
    _seeking: threading.Lock  # threads share the file's position

    def __init__(self, pixels: Tensor) -> None:
        self._pixels = pixels  # on the meta device, if they lie in a file
        self.shape, self.dtype, self.device = pixels.shape, pixels.dtype, pixels.device

    @classmethod
    def filled(cls, like: Tensor, blocks: Iterable[np.ndarray], on_disk: bool) -> "PixelStore":
        """With the images of `blocks`. `like` gives their shape and dtype."""
        if not on_disk:
            rows = torch.empty_like(like, device="cpu").numpy()
            for row, image in enumerate(chain.from_iterable(blocks)):
                rows[row] = image
            return cls(torch.from_numpy(rows))
        store = cls(like.to("meta"))
        with _naming_the_folder():
            file = tempfile.TemporaryFile(dir=_folder())  # noqa: SIM115
            close = weakref.finalize(store._pixels, file.raw.close)
            try:
                if hasattr(os, "posix_fallocate"):  # so that no other process takes the room
                    os.posix_fallocate(file.fileno(), 0, like.nbytes)
                file.writelines(block.data for block in blocks)
                file.flush()
            except BaseException:
                close()  # or a traceback that is kept, as in a notebook, would keep the room too
                raise
        store.device, store._file, store._seeking = torch.device("cpu"), file, threading.Lock()
        return store

    @property
    def resident(self) -> Tensor | None:
        """All the images, if they lie on `device`, where a kernel or a CUDA graph can read them."""
        return self._pixels if self._pixels.device == self.device else None

    def to(self, device: torch.device) -> "PixelStore":
        """The same images for `device`. A GPU gets a copy of them all if it has room."""
        moved = copy.copy(self)
        moved.device = torch.empty(0, device=device).device  # with its index
        room = GPU_SHARE * torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0
        if moved.resident is None and self._pixels.nbytes <= room:
            moved._pixels = torch.empty_like(self._pixels, device=device)
            count = max(1, UPLOAD_BYTES // self._pixels[0].nbytes)
            for target, part in zip(moved._pixels.split(count), self.split(count), strict=True):
                target.copy_(part)
        return moved

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Tensor | slice | int | Sequence[int]) -> Tensor:
        if self.resident is not None:
            return self._pixels[index]
        index = index.cpu() if isinstance(index, Tensor) else index
        # The copy blocks, so that a host that runs ahead of a GPU does not pile up batches.
        if not self._pixels.is_meta:
            return self._pixels[index].to(self.device)
        rows = torch.arange(len(self))[index]
        images = torch.empty((rows.numel(), *self.shape[1:]), dtype=self.dtype)
        with _naming_the_folder(), self._seeking:
            for row, image in zip(rows.flatten().tolist(), images.numpy(), strict=True):
                self._file.seek(row * image.nbytes)
                self._file.readinto(image.data)
        return images.view(*rows.shape, *self.shape[1:]).to(self.device)

    def split(self, count: int) -> Iterator[Tensor]:
        return (self[start : start + count] for start in range(0, len(self), count))


def require_disk(needed: int, what: str, remedy: str) -> None:
    with _naming_the_folder():
        free = shutil.disk_usage(_folder()).free
    if needed > free:
        raise InputError(
            f"{what} need {needed / 2**30:,.1f} GiB in {_folder()}, which has "
            f"{free / 2**30:,.1f} GiB free; set TMPDIR to a folder with room, or {remedy}"
        )


def _folder() -> str:
    default = DISK_FOLDER if Path(DISK_FOLDER).is_dir() else tempfile.gettempdir()
    return os.environ.get("TMPDIR") or default


def _naming_the_folder() -> AbstractContextManager[None]:
    what, remedy = f"cannot keep the decoded images in {_folder()}", "set TMPDIR to another folder"
    return failing_as(what, OSError, remedy=remedy, kind=DncError)
