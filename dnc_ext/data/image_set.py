"""A set of images that is decoded once and split reproducibly."""

import hashlib
import json
import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from fractions import Fraction
from functools import cached_property
from itertools import chain, islice
from numbers import Integral, Real

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from dnc_ext.data.dataset import DatasetSource
from dnc_ext.data.pixel_file import PixelFile, require_disk
from dnc_ext.data.source import Source, decoded_blocks
from dnc_ext.errors import InputError, first_line
from dnc_ext.models import Preprocessing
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
        self._decoded: dict[int, Tensor | PixelFile] = {}

    def __len__(self) -> int:
        return len(self._indices)

    def __repr__(self) -> str:
        return f"ImageSet({len(self)} images)"

    @cached_property
    def names(self) -> list[str]:
        """Each image's path below the folder, or its index in the Dataset."""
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
        path = getattr(self._source, "path", None)
        try:
            lengths = [path(index).stat().st_size for index in self._indices] if path else None
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {first_line(error)}") from error
        labels = None if self.labels is None else self.labels.tolist()
        return hashlib.sha256(json.dumps([self.names, labels, lengths]).encode()).hexdigest()[:16]

    def require_room(self, size: int, remedy: str = "use a smaller size or fewer images") -> None:
        """Refuses a size at which the decoded images would fit neither in memory nor on disk."""
        if size not in self._decoded and self._is_large(size):
            require_disk(self._bytes(size), f"{len(self):,} images at size {size}", remedy)

    def pixels(self, size: int, *, progress: bool = True) -> Tensor | PixelFile:
        """(N, size, size, 3) uint8 on the CPU. The set keeps the result: do not write to it.

        A large set's lie in a file. Indexing or splitting either kind gives tensors.
        """
        if size not in self._decoded:
            self.require_room(size)
            keep = PixelFile if self._is_large(size) else _in_memory
            with closing(self._blocks(size, progress)) as blocks:
                self._decoded[size] = keep((len(self), size, size, 3), blocks)
        return self._decoded[size]

    def batches(self, size: int, count: int, *, progress: bool = True) -> Iterator[Tensor]:
        """`pixels(size).split(count)`, for one pass: a large set is decoded as it is read."""
        if size in self._decoded or not self._is_large(size):
            return iter(self.pixels(size, progress=progress).split(count))
        images = chain.from_iterable(self._blocks(size, progress=False))
        starts = range(0, len(self), count)
        return (torch.from_numpy(np.stack(list(islice(images, count)))) for _ in starts)

    def _is_large(self, size: int) -> bool:
        return self._bytes(size) > MAX_MEMORY_BYTES

    def _bytes(self, size: int) -> int:
        if size > MAX_SIZE:
            raise InputError(f"size {size} is past the limit of {MAX_SIZE} pixels a side")
        return len(self) * size * size * 3

    def _blocks(self, size: int, progress: bool) -> Generator[np.ndarray, None, None]:
        with progress_bar("Decoding", len(self), progress) as advance:
            for block in decoded_blocks(self._source, self._indices, size):
                yield block
                advance(len(block))


def _in_memory(shape: Sequence[int], blocks: Iterator[np.ndarray]) -> Tensor:
    pixels = np.empty(shape, np.uint8)
    for row, image in enumerate(chain.from_iterable(blocks)):
        pixels[row] = image
    return torch.from_numpy(pixels)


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


def as_image_set(images: ImageSet | Dataset) -> ImageSet:
    return images if isinstance(images, ImageSet) else ImageSet(DatasetSource(images))


def normalize(pixels: Tensor, preprocessing: Preprocessing) -> Tensor:
    """(N, H, W, 3) uint8 → (N, 3, H, W) float32, channels last, on the same device."""
    width = pixels.shape[2]
    # Whole rows at a time: torch does not vectorise over a last dimension of three.
    mean = torch.tensor(preprocessing.mean * width, device=pixels.device)
    std = torch.tensor(preprocessing.std * width, device=pixels.device)
    rows = pixels.flatten(2).float().sub_(255 * mean).div_(255 * std)
    return rows.unflatten(2, (width, 3)).permute(0, 3, 1, 2)
