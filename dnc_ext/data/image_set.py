"""A set of images that is decoded once and split reproducibly."""

import hashlib
import json
import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from itertools import chain, islice
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from dnc_ext.data.dataset import DatasetSource
from dnc_ext.data.pixel_store import PixelStore, require_disk
from dnc_ext.data.source import Source, decoded_blocks, read
from dnc_ext.errors import InputError, first_line
from dnc_ext.models import InputSpec, input_spec_of
from dnc_ext.models.input_spec import IMAGENET
from dnc_ext.progress import progress_bar

MAX_MEMORY_BYTES = 2**27  # of one set at one size, beside a step of 3 GB; more goes to the disk
MAX_SIZE = 4096
SPLIT_SEED = 1


class ImageSet:
    """Images in a fixed order, with labels if they have any. `load_images` makes one."""

    def __init__(
        self,
        source: Source,
        indices: Sequence[int] | None = None,
        *,
        labeled: bool = True,
        last_fifth: bool = False,
    ) -> None:
        self._source = source
        self._indices = list(range(len(source.names)) if indices is None else indices)
        self._labeled = labeled
        self._last_fifth = last_fifth  # whether a split of 0.2 takes the shuffle's end
        self._stores: dict[InputSpec, PixelStore] = {}

    def __len__(self) -> int:
        return len(self._indices)

    def __repr__(self) -> str:
        return f"ImageSet({len(self)} images)"

    @cached_property
    def names(self) -> list[str]:
        """Each image's path below the folder, or in its list, or its index in the Dataset."""
        return [self._source.names[index] for index in self._indices]

    @property
    def classes(self) -> list[str]:
        return [] if isinstance(self._labeling, str) else self._labeling[0]

    @property
    def labels(self) -> Tensor | None:
        """(N,) int64 positions in `classes`, or None."""
        return None if isinstance(self._labeling, str) else self.require_labels()

    def require_labels(self) -> Tensor:
        """`labels`, or an error that says why there are none."""
        if isinstance(self._labeling, str):
            raise InputError(f"the images have no labels: {self._labeling}")
        return torch.tensor(self._labeling[1])[self._indices]

    @cached_property
    def _labeling(self) -> tuple[list[str], list[int]] | str:
        return self._source.labeling() if self._labeled else "they are a split's unlabeled part"

    def split(self, amount: float) -> tuple["ImageSet", "ImageSet"]:
        """(unlabeled, labeled): a fraction or a count of the images without labels, and the rest.

        This is the benchmark's rule, so it depends on nothing but the images' names.
        """
        count, shuffled = _count(amount, len(self)), self._shuffled()
        if self._last_fifth and amount == 0.2:
            shuffled = shuffled[-count:] + shuffled[:-count]
        return (
            ImageSet(self._source, shuffled[:count], labeled=False),
            ImageSet(self._source, sorted(shuffled[count:]), labeled=self._labeled),
        )

    def hold_out(self, share: float) -> tuple["ImageSet", "ImageSet"]:
        """(kept, held out), both with their labels: a fixed random `share` is held out."""
        count, shuffled = math.floor(len(self) * Fraction(str(share))), self._shuffled()
        if not 0 < count < len(self):
            raise InputError(f"holding out {share} leaves one side of {len(self)} images empty")
        return (
            ImageSet(self._source, sorted(shuffled[count:]), labeled=self._labeled),
            ImageSet(self._source, sorted(shuffled[:count]), labeled=self._labeled),
        )

    def subset(self, positions: Sequence[int]) -> "ImageSet":
        """The images at these positions, in this order."""
        indices = [self._indices[position] for position in positions]
        return ImageSet(self._source, indices, labeled=self._labeled)

    def at_most(self, per_class: int | None) -> "ImageSet":
        """A fixed random choice of at most so many images of each class. None keeps them all."""
        if per_class is None:
            return self
        labels = dict(zip(self._indices, self.require_labels().tolist(), strict=True))
        members: dict[int, list[int]] = {}
        for index in self._shuffled():
            members.setdefault(labels[index], []).append(index)
        kept = [index for indices in members.values() for index in indices[:per_class]]
        return ImageSet(self._source, sorted(kept))

    def _shuffled(self) -> list[int]:
        return np.random.RandomState(SPLIT_SEED).permutation(sorted(self._indices)).tolist()

    def digest(self) -> str:
        """Of the names, labels and files' lengths: tells sets apart without decoding them."""
        paths = map(self._source.path, self._indices)
        try:
            lengths = [path.stat().st_size for path in paths if path] or None
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {first_line(error)}") from error
        labels = None if self.labels is None else self.labels.tolist()
        return hashlib.sha256(json.dumps([self.names, labels, lengths]).encode()).hexdigest()[:16]

    def input_spec(self, model: nn.Module, size: int | None = None) -> InputSpec:
        """How `model` takes these images."""
        return input_spec_of(model, size)

    def require_room(
        self, spec: InputSpec | int, remedy: str = "use a smaller size or fewer images"
    ) -> None:
        """Refuses a size at which the decoded images would fit neither in memory nor on disk."""
        spec = _for_decoding(spec)
        if spec not in self._stores and (needed := self._like(spec).nbytes) > MAX_MEMORY_BYTES:
            require_disk(needed, f"{len(self):,} images at size {spec.size}", remedy)

    def store(self, spec: InputSpec | int, *, progress: bool = True) -> PixelStore:
        """The decoded images, in memory or in a file. The set keeps them: do not write to them."""
        if (spec := _for_decoding(spec)) not in self._stores:
            self.require_room(spec)
            like = self._like(spec)
            with closing(self._blocks(spec, progress)) as blocks:
                self._stores[spec] = PixelStore.filled(like, blocks, like.nbytes > MAX_MEMORY_BYTES)
        return self._stores[spec]

    def pixels(self, spec: InputSpec | int, *, progress: bool = True) -> Any:
        """All of `store` as one tensor (N, size, size, C)."""
        store = self.store(spec, progress=progress)
        return store if store.resident is None else store.resident

    def read(self, position: int, spec: InputSpec | int) -> np.ndarray:
        """One image (size, size, C), which the set does not keep."""
        return read(self._source, self._indices[position], _for_decoding(spec))

    def batches(self, spec: InputSpec, count: int, *, progress: bool = True) -> Iterator[Tensor]:
        """`store(spec).split(count)`, for one pass: a large set is decoded as it is read."""
        spec = _for_decoding(spec)
        if spec in self._stores or self._like(spec).nbytes <= MAX_MEMORY_BYTES:
            return self.store(spec, progress=progress).split(count)
        images = chain.from_iterable(self._blocks(spec, progress=False))
        starts = range(0, len(self), count)
        return (torch.from_numpy(np.stack(list(islice(images, count)))) for _ in starts)

    def _like(self, spec: InputSpec) -> Tensor:
        shape = len(self), spec.size, spec.size, spec.channels
        return torch.empty(shape, dtype=torch.uint8, device="meta")

    def _blocks(self, spec: InputSpec, progress: bool) -> Generator[np.ndarray, None, None]:
        with progress_bar("Decoding", len(self), progress) as advance:
            for block in decoded_blocks(self._source, self._indices, spec):
                yield block
                advance(len(block))


def _for_decoding(spec: InputSpec | int) -> InputSpec:
    """Without the normalisation, so that models which differ only in that share their pixels."""
    spec = replace(IMAGENET, size=spec if isinstance(spec, int) else spec.size)
    if spec.size > MAX_SIZE:
        raise InputError(f"size {spec.size} is past the limit of {MAX_SIZE} pixels a side")
    return spec


def _count(amount: float, total: int) -> int:
    if isinstance(amount, Integral):
        count = int(amount)
    elif isinstance(amount, Real) and 0 < amount < 1:
        count = math.floor(total * Fraction(str(amount)))  # in floats, 100 · 0.29 is under 29
    else:
        raise InputError(f"the unlabeled share must be a fraction below 1 or a count, not {amount}")
    if not 0 < count < total:
        raise InputError(f"an unlabeled share of {amount} leaves one side of {total} images empty")
    return count


Images = ImageSet | Dataset | DataLoader | Sequence[Any]


def as_image_set(images: Images) -> ImageSet:
    return images if isinstance(images, ImageSet) else ImageSet(DatasetSource(images))


def normalize(pixels: Tensor, preprocessing: InputSpec) -> Tensor:
    """`InputSpec.normalize`, by its name in version 0.1."""
    return preprocessing.normalize(pixels)
