"""Decodes a set's images, and keeps them for each way in which they are read."""

from collections.abc import Generator, Hashable, Iterator, Sequence
from contextlib import closing
from itertools import chain, islice

import numpy as np
import torch
from torch import Tensor

from dnc_ext.data.decode.remarks import Note, Remarks
from dnc_ext.data.listing.source import Source
from dnc_ext.data.pixel_store import PixelStore, require_disk
from dnc_ext.models.input_spec import DEEP_WHITE, InputSpec
from dnc_ext.progress import Progress, counting

MAX_MEMORY_BYTES = 2**27  # of one set at one size, beside a step of 3 GB; more goes to the disk
SMALLER = "use a smaller size or fewer images"


class Decoder:
    """Each image's facts go to a `listener`: `Remarks`, which then warns, or a plain function."""

    def __init__(self, source: Source, indices: Sequence[int]) -> None:
        self._source, self._indices = source, indices
        self._stores: dict[Hashable, PixelStore] = {}

    def require_room(self, spec: InputSpec, remedy: str = SMALLER) -> None:
        if not self._is_at_hand(spec):
            what = f"{len(self._indices):,} images at size {spec.size}"
            require_disk(self._blank(spec).nbytes, what, remedy)

    def store(self, spec: InputSpec, listener: Remarks | Note, progress: Progress) -> PixelStore:
        if (key := _key(spec)) not in self._stores:
            self.require_room(spec)
            like = self._blank(spec)
            with closing(self._blocks(spec, listener, progress)) as blocks:
                self._stores[key] = PixelStore.filled(like, blocks, like.nbytes > MAX_MEMORY_BYTES)
        return self._stores[key]

    def batches(
        self, spec: InputSpec, count: int, listener: Remarks | Note, progress: Progress
    ) -> Iterator[Tensor]:
        if self._is_at_hand(spec):
            return self.store(spec, listener, progress).split(count)
        images = chain.from_iterable(self._blocks(spec, listener, progress=False))
        return map(torch.from_numpy, map(np.stack, iter(lambda: list(islice(images, count)), [])))

    def _is_at_hand(self, spec: InputSpec) -> bool:
        """Whether the images are decoded already, or will fit in memory."""
        return _key(spec) in self._stores or self._blank(spec).nbytes <= MAX_MEMORY_BYTES

    def _blank(self, spec: InputSpec) -> Tensor:
        shape = len(self._indices), spec.size, spec.size, spec.channels
        return torch.empty(shape, dtype=spec.dtype, device="meta")

    def _blocks(
        self, spec: InputSpec, listener: Remarks | Note, progress: Progress
    ) -> Generator[np.ndarray, None, None]:
        note = listener.note if isinstance(listener, Remarks) else listener
        blocks = self._source.blocks(self._indices, spec, note)
        yield from counting("Decoding", blocks, len(self._indices), progress)
        if isinstance(listener, Remarks):
            listener.warn(len(self._indices))


def as_bytes(pixels: np.ndarray) -> np.ndarray:
    is_deep = pixels.dtype != np.uint8
    return (pixels * np.float32(255 / DEEP_WHITE)).round().astype(np.uint8) if is_deep else pixels


def _key(spec: InputSpec) -> Hashable:
    """Without the normalisation, so that models which differ only in that share their pixels."""
    return spec.size, spec.channels, spec.bands, spec.range, spec.scale, spec.frames, spec.units
