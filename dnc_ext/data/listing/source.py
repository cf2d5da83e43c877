"""Where a set's images come from, and reading many of them on several threads."""

import hashlib
import secrets
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from PIL import Image

from dnc_ext.data.decode import read_file
from dnc_ext.data.decode.raster import MAX_PIXELS, Raster, Request
from dnc_ext.data.decode.remarks import Facts, Note
from dnc_ext.data.decode.rendering import Sides, in_physical_units, render
from dnc_ext.data.labels.labels import Labels
from dnc_ext.errors import InputError, UnreadableImages, first_line
from dnc_ext.models import InputSpec

MAX_IMAGES = 1_500_000  # room for ImageNet
BLOCK_IMAGES, BLOCK_VALUES = 16, 3 * 2**20  # the most that a thread takes at a time
BLOCKS_AHEAD = 4  # for each thread
TRIAL_SIZE = 8  # at which a JPEG decodes fastest
MOST_NAMED = 1000  # past so many bad images the cause is a common one, and the search ends

Result = TypeVar("Result")


class Source:
    names: list[str]
    max_threads = 8
    full_scale = False  # whether `crop` needs a JPEG at its full scale

    def labeling(self) -> Labels | str:
        """The images' labels, or why there are none."""
        return "nothing gives them a class"

    def path(self, index: int) -> Path | None:
        """The image's file, if it has one."""
        return None

    def file_digest(self, index: int) -> bytes:
        """The SHA-256 of the image's file."""
        path = self.path(index)
        assert path
        try:
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").digest()
        except OSError:  # it equals no other, and the decoder will say why
            return secrets.token_bytes()

    def raster(self, index: int, request: Request) -> Raster | None:
        path = self.path(index)
        assert path
        return read_file(path, request)

    def crop(self, index: int, image: Image.Image) -> Image.Image:
        return image

    @contextmanager
    def opened(self, index: int, request: Request) -> Iterator[Raster | None]:
        """Any failure, in the block too, becomes one line that names the image."""
        try:
            with request.held:
                raster = self.raster(index, request)
                yield in_physical_units(raster) if raster and request.physical else raster
        except MemoryError:
            raise
        except Exception as error:  # each decoder has its own types for a damaged file
            if path := self.path(index):
                raise InputError(f"cannot read the image {path}: {first_line(error)}") from error
            what = f"{self.where(index)} of the Dataset"
            raise InputError(f"cannot use {what}: {first_line(error)}") from error

    def read(
        self, index: int, spec: InputSpec, note: Note | None = None, sides: Sides | None = None
    ) -> np.ndarray:
        """(size, size, channels), or with other `sides`."""
        least = MAX_PIXELS if self.full_scale or sides else spec.size
        with self.opened(index, Request.of(spec, least)) as raster:
            assert raster
            pixels, outside = render(raster, spec, partial(self.crop, index), sides)
        if note:
            note(self.names[index], Facts.of(raster, outside))
        return pixels

    def blocks(self, indices: Sequence[int], spec: InputSpec, note: Note) -> Iterator[np.ndarray]:
        """A few images at a time, in order, never far ahead of the reader.

        After a bad image the rest are only tried, so that the error names them all.
        """

        def stacked(block: Sequence[int]) -> np.ndarray:
            return np.stack([self.read(index, spec, note) for index in block])

        done, count = 0, max(1, min(BLOCK_IMAGES, BLOCK_VALUES // (spec.channels * spec.size**2)))
        try:
            for block in self._in_threads(stacked, indices, count):
                yield block
                done += len(block)
        except InputError as error:
            causes = self.named_faults(indices[done:], spec)
            if 1 < len(causes) == min(len(indices), MOST_NAMED) and _alike(causes):
                raise InputError(f"{error}; the other images are like it") from error.__cause__
            if causes:
                raise UnreadableImages(causes) from error.__cause__
            raise

    def resized(
        self, indices: Sequence[int], spec: InputSpec, sides: Sides
    ) -> Iterator[np.ndarray]:
        """One image at a time, in order, each with its own `sides`."""
        return self._in_threads(lambda block: self.read(block[0], spec, None, sides), indices, 1)

    def faults(self, indices: Sequence[int], spec: InputSpec) -> Iterator[str | None]:
        """For each image in turn, why it cannot be read, or None."""
        small = replace(spec, size=TRIAL_SIZE)

        def fault(index: int) -> str | None:
            try:
                self.read(index, small)
            except InputError as error:
                return str(error)
            return None

        blocks = self._in_threads(lambda block: list(map(fault, block)), indices, BLOCK_IMAGES)
        return chain.from_iterable(blocks)

    def named_faults(self, indices: Sequence[int], spec: InputSpec) -> dict[str, str]:
        """The first `MOST_NAMED`, by path."""
        pairs = zip(indices, self.faults(indices, spec), strict=True)
        return dict(islice(((self.where(i), why) for i, why in pairs if why), MOST_NAMED))

    def where(self, index: int) -> str:
        return str(self.path(index) or f"item {self.names[index].lstrip('0') or 0}")

    def _in_threads(
        self, work: Callable[[Sequence[int]], Result], indices: Sequence[int], count: int
    ) -> Iterator[Result]:
        if len(indices) == 1:  # starting a thread takes longer than a small image does
            yield work(indices)
            return
        threads = min(torch.get_num_threads(), self.max_threads)
        pool = ThreadPoolExecutor(threads)
        pending: deque[Future[Result]] = deque()
        try:
            for start in range(0, len(indices), count):
                pending.append(pool.submit(work, indices[start : start + count]))
                if len(pending) > BLOCKS_AHEAD * threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)


def _alike(causes: dict[str, str]) -> bool:
    return len({cause.replace(where, "") for where, cause in causes.items()}) == 1
