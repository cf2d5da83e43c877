"""A listing of images, which knows where to get their labels and their pixels."""

import copy
import hashlib
import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from dnc_ext.data import splitting
from dnc_ext.data.decode.band_options import Reading
from dnc_ext.data.decode.remarks import Note, Remarks
from dnc_ext.data.decode.rendering import Sides
from dnc_ext.data.decoder import SMALLER, Decoder, as_bytes
from dnc_ext.data.labels.labels import Labels
from dnc_ext.data.listing.dataset import DatasetSource
from dnc_ext.data.listing.source import Source
from dnc_ext.data.pixel_store import PixelStore
from dnc_ext.data.survey import Survey
from dnc_ext.errors import InputError, UnreadableImages, first_line, listed, warn
from dnc_ext.models import InputSpec, input_spec_of
from dnc_ext.progress import Progress, progress_bar

MAX_SIZE = 4096


class ImageSet:
    """Images in a fixed order, with labels if they have any. `load_images` makes one.

    It is some of a `source`'s images, and the user's `reading` of their bands and values. Its
    `survey` looks at a sample of the files, and its decoder reads them all.
    """

    def __init__(
        self,
        source: Source,
        indices: Sequence[int] | None = None,
        *,
        labeled: bool = True,
        last_fifth: bool = False,
        reading: Reading | None = None,
    ) -> None:
        self.source, self.reading = source, reading or Reading()
        self._indices = list(range(len(source.names)) if indices is None else indices)
        self.survey, self._decoder = Survey(source, self._indices), Decoder(source, self._indices)
        self._labeled = labeled
        self._last_fifth = last_fifth  # whether a split of 0.2 takes the shuffle's end
        self._digests: dict[int, bytes] = {}  # shared with the set's parts
        self._whole: ImageSet | None = None  # of a subset, whose pictures are on the whole's scale
        self.note: Note | None = None  # takes what decoding shows, in place of the warnings
        self.skipped: dict[str, str] = {}  # what `readable` left out: each path, and why

    def __len__(self) -> int:
        return len(self._indices)

    def __repr__(self) -> str:
        return f"ImageSet({len(self)} images)"

    @cached_property
    def names(self) -> list[str]:
        """Each image's path below the folder, or in its list, or its index in the Dataset."""
        return [self.source.names[index] for index in self._indices]

    @property
    def paths(self) -> list[Path | None]:
        """Each image's file, if it has one."""
        return [self.source.path(index) for index in self._indices]

    @property
    def whole_files(self) -> list[Path] | None:
        """`paths`, if each image is all of a file, so that the file tells what it shows."""
        files = list(filter(None, self.paths))
        return files if len(files) == len(self) and type(self.source).crop is Source.crop else None

    def file_digests(self, *, progress: Progress = False) -> list[bytes]:
        """The SHA-256 of each of the `whole_files`. The set reads none twice."""
        with progress_bar("Reading", len(self), progress) as advance:
            for index in self._indices:
                if index not in self._digests:
                    self._digests[index] = self.source.file_digest(index)
                advance()
        return [self._digests[index] for index in self._indices]

    def digest(self) -> str:
        """Of the names, labels and files' lengths: tells sets apart without decoding them."""
        try:
            lengths = [path.stat().st_size for path in self.paths if path] or None
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {first_line(error)}") from error
        labels = None if self.labels is None else self.labels.tolist()
        return hashlib.sha256(json.dumps([self.names, labels, lengths]).encode()).hexdigest()[:16]

    # Labels

    @property
    def labeling(self) -> Labels:
        """The images' `Labels`, or an error that says why there are none."""
        if isinstance(self._labeling, str):
            raise InputError(f"the images have no labels: {self._labeling}")
        return self._labeling

    @property
    def classes(self) -> list[str]:
        return [] if isinstance(self._labeling, str) else self._labeling.classes

    @property
    def labels(self) -> Tensor | None:
        """(N,) int64 positions in `classes`; (N, classes) bool if multi-label; or None."""
        if isinstance(labels := self._labeling, str):
            return None
        return labels.matrix if labels.multi_label else labels.indices

    @cached_property
    def _labeling(self) -> Labels | str:
        found = self.source.labeling() if self._labeled else "they are a split's unlabeled part"
        return found if isinstance(found, str) else found.take(self._indices)

    # Parts

    def split(self, amount: float) -> tuple["ImageSet", "ImageSet"]:
        """(unlabeled, labeled): a fraction or a count of the images without labels, and the rest.

        This is the benchmark's rule, so it depends on nothing but the images' names.
        """
        first, rest = splitting.unlabeled_first(self._indices, amount, self._last_fifth)
        return self._part(first, labeled=False), self._part(rest)

    def split_by_group(self, amount: float) -> tuple["ImageSet", "ImageSet"]:
        """`split`, as nearly as whole groups allow."""
        if not self.classes or (groups := self.labeling.group_numbers) is None:
            return self.split(amount)
        first, rest = splitting.whole_groups_first(self._indices, groups.numpy(), amount)
        return self._part(first, labeled=False), self._part(rest)

    def hold_out(self, share: float) -> tuple["ImageSet", "ImageSet"]:
        """(kept, held out), both with their labels: a fixed random `share` is held out."""
        kept, held = splitting.held_out_last(self._indices, share)
        return self._part(kept), self._part(held)

    def at_most(self, per_class: int | None) -> "ImageSet":
        """A fixed random choice of at most so many images of each class. None keeps them all."""
        if per_class is None:
            return self
        labels = self.labeling.indices.tolist()
        return self._part(splitting.capped(self._indices, labels, per_class))

    def subset(self, positions: Sequence[int]) -> "ImageSet":
        """The images at these positions, in this order."""
        subset = self._part([self._indices[position] for position in positions])
        subset._whole = self._whole or self
        return subset

    def quiet(self) -> "ImageSet":
        """The same images, whose decoding gives no warnings."""
        same = self.subset(range(len(self)))
        same.note = lambda name, facts: None
        return same

    def in_folders(self) -> "ImageSet":
        """Of a folder's images, those that lie in a subfolder, as if there were no others."""
        source = copy.copy(self.source)
        source.names = [name for name in self.names if "/" in name]
        return ImageSet(source, reading=self.reading)

    def readable(self, spec: InputSpec | None = None, *, progress: Progress = True) -> "ImageSet":
        """Tries each image, and returns those that can be read. A warning lists the others.

        `spec` gives a model's own bands. If no image can be read, that is an error.
        """
        faults = self.source.faults(self._indices, spec or self.survey.as_it_is(self.reading))
        skipped = {}
        with progress_bar("Checking", len(self), progress) as advance:
            for index, fault in zip(self._indices, faults, strict=True):
                if fault:
                    skipped[self.source.where(index)] = fault
                advance()
        return self.without(skipped) if skipped else self

    def require_readable(self) -> None:
        """Tries each image now. One error names all that cannot be read."""
        if causes := self.source.named_faults(self._indices, self.survey.as_it_is(self.reading)):
            raise UnreadableImages(causes)

    def without(self, skipped: dict[str, str]) -> "ImageSet":
        """Leaves out the images that an `UnreadableImages` names, and warns of them."""
        if not (kept := [i for i in self._indices if self.source.where(i) not in skipped]):
            raise InputError(f"no image can be read: {next(iter(skipped.values()))}")
        for cause in skipped.values():
            logging.getLogger(__name__).info(f"Skipped: {cause}")
        warn(f"skipped {len(skipped):,} of {len(self):,} images: {listed(list(skipped), 20)}")
        part = self._part(kept)
        part._last_fifth, part.survey.pile = self._last_fifth, self.survey.pile
        part.skipped = self.skipped | skipped
        return part

    def _part(self, indices: list[int], labeled: bool = True) -> "ImageSet":
        labeled = labeled and self._labeled
        part = ImageSet(self.source, indices, labeled=labeled, reading=self.reading)
        part._digests = self._digests
        return part

    # Bands and range

    def input_spec(
        self, model: nn.Module | InputSpec, size: int | None = None, *, widen: bool = False
    ) -> InputSpec:
        """How `model` takes these images: its own input, with the set's choice of bands and range.

        Deep images that have no range from either get one fitted. Of more bands than three, an RGB
        model takes the visible ones, unless a training will `widen` it. A model's own spec,
        with the size that is wanted, can stand for it.
        """
        own = model if isinstance(model, InputSpec) else input_spec_of(model, size)
        return self.survey.input_spec(own, self.reading, widen)

    def read_as(self, spec: InputSpec) -> "ImageSet":
        """The same images, with the bands and the range of `spec` for every model."""
        return self.read_by(Reading.of(spec, self.reading.rgb))

    def read_by(self, reading: Reading) -> "ImageSet":
        same = copy.copy(self)  # which shares what is decoded
        same.reading, same._whole, same._digests = reading, None, {}  # so that edits are noticed
        return same

    @property
    def deep(self) -> bool:
        """Whether the images have more than 8 bits, whatever their scale."""
        unscaled = replace(self.survey.shown(self.reading), range=None, scale="fitted")
        return bool(self.survey.fitted(unscaled).range)

    @property
    def tile(self) -> tuple[int, int]:
        """The first image's width and height."""
        return self.survey.tile

    # Pixels. A size alone stands for 8-bit RGB, as a person would view the images.

    def require_room(self, size: InputSpec | int, remedy: str = SMALLER) -> None:
        """Refuses a size at which the decoded images would fit neither in memory nor on disk."""
        self._decoder.require_room(self._spec(size), remedy)

    def store(self, spec: InputSpec | int, *, progress: Progress = True) -> PixelStore:
        """The decoded images, in memory or in a file. The set keeps them: do not write to them."""
        spec = self._spec(spec)
        return self._decoder.store(spec, self.note or self.remarks(spec), progress)

    def pixels(self, size: InputSpec | int, *, progress: Progress = True) -> Any:
        """All of `store` as one tensor."""
        store = self.store(size, progress=progress)
        if isinstance(size, int) and store.dtype != torch.uint8:
            return torch.from_numpy(as_bytes(store[:].numpy()))
        return store if store.resident is None else store.resident

    def read(self, position: int, spec: InputSpec | int) -> np.ndarray:
        """One of `pixels(spec)`, which the set does not keep."""
        pixels = self.source.read(self._indices[position], self._spec(spec))
        return as_bytes(pixels) if isinstance(spec, int) else pixels

    def batches(
        self, size: InputSpec | int, count: int, *, progress: Progress = True
    ) -> Iterator[Tensor]:
        """`store(size).split(count)`, for one pass: a large set is decoded as it is read."""
        spec = self._spec(size)
        return self._decoder.batches(spec, count, self.note or self.remarks(spec), progress)

    def resized(self, spec: InputSpec | int, sides: Sides) -> Iterator[np.ndarray]:
        """Each image in turn, not as a square but with the `sides` that suit its own."""
        images = self.source.resized(self._indices, self._spec(spec), sides)
        return map(as_bytes, images) if isinstance(spec, int) else images

    def remarks(self, spec: InputSpec) -> Remarks:
        return Remarks(spec, self.reading.tile)

    def _spec(self, spec: InputSpec | int) -> InputSpec:
        size = spec if isinstance(spec, int) else spec.size
        if size > MAX_SIZE:
            raise InputError(f"size {size} is past the limit of {MAX_SIZE} pixels a side")
        if not isinstance(spec, int):
            return spec
        whole = self._whole or self
        return replace(whole.survey.shown(whole.reading), size=size)


@contextmanager
def naming_all(spec: InputSpec, *later: ImageSet) -> Iterator[None]:
    """If the block meets unreadable images, its error also names those of the `later` sets."""
    try:
        yield
    except UnreadableImages as error:
        causes = error.causes
        for images in later:
            causes |= images.source.named_faults(images._indices, spec)
        raise UnreadableImages(causes) from error.__cause__


Images = ImageSet | Dataset | DataLoader | Sequence[Any]


def as_image_set(images: Images) -> ImageSet:
    return images if isinstance(images, ImageSet) else ImageSet(DatasetSource(images))


def as_labeled(images: Images) -> ImageSet:
    """`as_image_set`, but images without labels are refused, before any is decoded."""
    images = as_image_set(images)
    _ = images.labeling
    return images
