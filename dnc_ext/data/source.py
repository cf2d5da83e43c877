"""Where a set's images come from, and reading many of them on several threads."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from dnc_ext.data.decoding import decode
from dnc_ext.data.pictures import resized
from dnc_ext.models import InputSpec

MAX_IMAGES = 1_500_000  # room for ImageNet
BLOCK_IMAGES, BLOCK_PIXELS = 16, 2**20  # the most that a thread takes at a time
BLOCKS_AHEAD = 4  # for each thread


class Source(ABC):
    names: list[str]
    max_threads = 8

    @abstractmethod
    def labeling(self) -> tuple[list[str], list[int]] | str:
        """The classes and each image's position among them, or why there are none."""

    def path(self, index: int) -> Path | None:
        """The image's file, if it has one."""
        return None

    def picture(self, index: int, size: int) -> Image.Image:
        """The image in RGB. It is about to be resized to `size`, which a decoder may exploit."""
        path = self.path(index)
        assert path
        return decode(path, size)


def read(source: Source, index: int, spec: InputSpec) -> np.ndarray:
    return np.asarray(resized(source.picture(index, spec.size), spec.size))


def decoded_blocks(source: Source, indices: Sequence[int], spec: InputSpec) -> Iterator[np.ndarray]:
    """(a few, size, size, 3) uint8 at a time, never far ahead of the reader.

    They come in order, so the same bad file is named each time.
    """

    def stacked(block: Sequence[int]) -> np.ndarray:
        return np.stack([read(source, index, spec) for index in block])

    count = max(1, min(BLOCK_IMAGES, BLOCK_PIXELS // spec.size**2))
    threads = min(torch.get_num_threads(), source.max_threads)
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[np.ndarray]] = deque()
    try:
        for start in range(0, len(indices), count):
            pending.append(pool.submit(stacked, indices[start : start + count]))
            if len(pending) > BLOCKS_AHEAD * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
