"""A set of images that is decoded once and split reproducibly."""

import copy
import hashlib
import json
import logging
import math
import secrets
from collections.abc import Generator, Hashable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from fractions import Fraction
from functools import cache, cached_property, partial
from itertools import chain, islice
from numbers import Integral, Real
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from dnc_ext.data.decode.band_options import Reading
from dnc_ext.data.decode.levels import levels_of, warn_of_other_levels
from dnc_ext.data.decode.ranges import fit_range
from dnc_ext.data.decode.raster import Raster, Request
from dnc_ext.data.decode.remarks import Note, Remarks, warn_of_other_depth
from dnc_ext.data.decode.rendering import count_bands
from dnc_ext.data.listing.dataset import DatasetSource
from dnc_ext.data.listing.source import Source
from dnc_ext.data.pixel_store import PixelStore, require_disk
from dnc_ext.errors import InputError, UnreadableImages, first_line, listed, warn
from dnc_ext.models import InputSpec, input_spec_of
from dnc_ext.models.input_spec import DEEP_WHITE, IMAGENET, Frames, Range, Units
from dnc_ext.progress import Progress, counting, progress_bar

MAX_MEMORY_BYTES = 2**27  # of one set at one size, beside a step of 3 GB; more goes to the disk
MAX_SIZE = 4096
SPLIT_SEED = 1
FIRST_FEW = 16
LEVEL_IMAGES = 32  # of the new ones, whose levels are compared with the support's


class ImageSet:
    """Images in a fixed order, with labels if they have any. `load_images` makes one."""

    def __init__(
        self,
        source: Source,
        indices: Sequence[int] | None = None,
        *,
        labeled: bool = True,
        last_fifth: bool = False,
        reading: Reading | None = None,
    ) -> None:
        self._source = source
        self._indices = list(range(len(source.names)) if indices is None else indices)
        self._labeled = labeled
        self._last_fifth = last_fifth  # whether a split of 0.2 takes the shuffle's end
        self._reading = reading or Reading()
        self._stores: dict[Hashable, PixelStore] = {}
        self._ranges: dict[Hashable, tuple[Range, ...] | None] = {}
        self._band_counts: dict[Hashable, int] = {}
        self._digests: dict[int, bytes] = {}  # shared with the set's parts
        self._whole: ImageSet | None = None  # of a subset, whose pictures are on the whole's scale
        self.pile: ImageSet | None = None  # of a table's images: their folder, which sets the range
        self.note: Note | None = None  # takes what decoding shows, in place of the warnings
        self.skipped: dict[str, str] = {}  # what `readable` left out: each path, and why

    def __len__(self) -> int:
        return len(self._indices)

    def __repr__(self) -> str:
        return f"ImageSet({len(self)} images)"

    @cached_property
    def names(self) -> list[str]:
        """Each image's path below the folder, or in its list, or its index in the Dataset."""
        return [self._source.names[index] for index in self._indices]

    @property
    def paths(self) -> list[Path | None]:
        """Each image's file, if it has one."""
        return [self._source.path(index) for index in self._indices]

    @property
    def whole_files(self) -> list[Path] | None:
        """`paths`, if each image is all of a file, so that the file tells what it shows."""
        files = list(filter(None, self.paths))
        return files if len(files) == len(self) and type(self._source).crop is Source.crop else None

    @property
    def classes(self) -> list[str]:
        return [] if isinstance(self._labeling, str) else self._labeling[0]

    @property
    def labels(self) -> Tensor | None:
        """(N,) int64 positions in `classes`, or None."""
        return None if isinstance(self._labeling, str) else self.require_labels()

    @property
    def groups(self) -> list[str | None] | None:
        """Each image's patient, site or video, where it has one. None if no image has."""
        groups = [self._source.group(index) for index in self._indices]
        return groups if any(groups) else None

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
        return self._part(shuffled[:count], labeled=False), self._part(sorted(shuffled[count:]))

    def hold_out(self, share: float) -> tuple["ImageSet", "ImageSet"]:
        """(kept, held out), both with their labels: a fixed random `share` is held out."""
        count, shuffled = math.floor(len(self) * Fraction(str(share))), self._shuffled()
        if not 0 < count < len(self):
            raise InputError(f"holding out {share} leaves one side of {len(self)} images empty")
        return self._part(sorted(shuffled[count:])), self._part(sorted(shuffled[:count]))

    def subset(self, positions: Sequence[int]) -> "ImageSet":
        """The images at these positions, in this order."""
        subset = self._part([self._indices[position] for position in positions])
        subset._whole = self._whole or self
        return subset

    def in_folders(self) -> "ImageSet":
        """Of a folder's images, those that lie in a subfolder, as if there were no others."""
        source = copy.copy(self._source)
        source.names = [name for name in self.names if "/" in name]
        return ImageSet(source, reading=self._reading)

    def at_most(self, per_class: int | None) -> "ImageSet":
        """A fixed random choice of at most so many images of each class. None keeps them all."""
        if per_class is None:
            return self
        labels = dict(zip(self._indices, self.require_labels().tolist(), strict=True))
        members: dict[int, list[int]] = {}
        for index in self._shuffled():
            members.setdefault(labels[index], []).append(index)
        kept = [index for indices in members.values() for index in indices[:per_class]]
        return self._part(sorted(kept))

    def readable(self, spec: InputSpec | None = None, *, progress: Progress = True) -> "ImageSet":
        """Tries each image, and returns those that can be read. A warning lists the others.

        `spec` gives a model's own bands. If no image can be read, that is an error.
        """
        skipped, faults = {}, self._source.faults(self._indices, spec or self._as_it_is)
        with progress_bar("Checking", len(self), progress) as advance:
            for index, fault in zip(self._indices, faults, strict=True):
                if fault:
                    skipped[self._source.where(index)] = fault
                advance()
        return self.without(skipped) if skipped else self

    def without(self, skipped: dict[str, str]) -> "ImageSet":
        """Leaves out the images that an `UnreadableImages` names, and warns of them."""
        if not (kept := [i for i in self._indices if self._source.where(i) not in skipped]):
            raise InputError(f"no image can be read: {next(iter(skipped.values()))}")
        for cause in skipped.values():
            logging.getLogger(__name__).info(f"Skipped: {cause}")
        warn(f"skipped {len(skipped):,} of {len(self):,} images: {listed(list(skipped), 20)}")
        part = self._part(kept)
        part._last_fifth, part.pile = self._last_fifth, self.pile
        part.skipped = self.skipped | skipped
        return part

    def _part(self, indices: list[int], labeled: bool = True) -> "ImageSet":
        labeled = labeled and self._labeled
        part = ImageSet(self._source, indices, labeled=labeled, reading=self._reading)
        part._digests = self._digests
        return part

    def _shuffled(self) -> list[int]:
        return np.random.RandomState(SPLIT_SEED).permutation(sorted(self._indices)).tolist()

    def digest(self) -> str:
        """Of the names, labels and files' lengths: tells sets apart without decoding them."""
        try:
            lengths = [path.stat().st_size for path in self.paths if path] or None
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {first_line(error)}") from error
        labels = None if self.labels is None else self.labels.tolist()
        return hashlib.sha256(json.dumps([self.names, labels, lengths]).encode()).hexdigest()[:16]

    def file_digests(self, *, progress: Progress = False) -> list[bytes]:
        """The SHA-256 of each of the `whole_files`. The set reads none twice."""
        with progress_bar("Reading", len(self), progress) as advance:
            for index, path in zip(self._indices, self.whole_files or (), strict=True):
                if index not in self._digests:
                    self._digests[index] = _file_digest(path)
                advance()
        return [self._digests[index] for index in self._indices]

    def input_spec(
        self, model: nn.Module, size: int | None = None, *, widen: bool = False
    ) -> InputSpec:
        """How `model` takes these images: its own input, with the set's choice of bands and range.

        Deep images that have no range from either get one fitted. Of more bands than three, an RGB
        model takes the visible ones, unless a training will `widen` it.
        """
        spec = self._reading.applied(input_spec_of(model, size), self._bands)
        return self._fitted(spec if widen or input_spec_of(model).channels > 3 else spec.rgb())

    def read_as(self, spec: InputSpec) -> "ImageSet":
        """The same images, with the bands and the range of `spec` for every model."""
        return self.read_by(Reading.of(spec, self._reading.rgb))

    @property
    def deep(self) -> bool:
        """Whether the images have more than 8 bits, whatever their scale."""
        return bool(self._fitted(replace(self._shown, range=None, scale="fitted")).range)

    @cached_property
    def tile(self) -> tuple[int, int]:
        """The first image's width and height."""
        return self._first().size

    def require_room(
        self, size: InputSpec | int, remedy: str = "use a smaller size or fewer images"
    ) -> None:
        """Refuses a size at which the decoded images would fit neither in memory nor on disk."""
        needed = self._blank(spec := self._spec(size)).nbytes
        if _key(spec) not in self._stores and needed > MAX_MEMORY_BYTES:
            require_disk(needed, f"{len(self):,} images at size {spec.size}", remedy)

    def store(self, spec: InputSpec | int, *, progress: Progress = True) -> PixelStore:
        """The decoded images, in memory or in a file. The set keeps them: do not write to them."""
        if (key := _key(spec := self._spec(spec))) not in self._stores:
            self.require_room(spec)
            like = self._blank(spec)
            with closing(self._blocks(spec, progress)) as blocks:
                self._stores[key] = PixelStore.filled(like, blocks, like.nbytes > MAX_MEMORY_BYTES)
        return self._stores[key]

    def pixels(self, size: InputSpec | int, *, progress: Progress = True) -> Any:
        """All of `store` as one tensor. For a size alone, 8-bit RGB as a person would view it."""
        store = self.store(size, progress=progress)
        if isinstance(size, int) and store.dtype != torch.uint8:
            return torch.from_numpy(_as_bytes(store[:].numpy()))
        return store if store.resident is None else store.resident

    def read(self, position: int, spec: InputSpec | int) -> np.ndarray:
        """One of `pixels(spec)`, which the set does not keep."""
        pixels = self._source.read(self._indices[position], self._spec(spec))
        return _as_bytes(pixels) if isinstance(spec, int) else pixels

    def batches(
        self, size: InputSpec | int, count: int, *, progress: Progress = True
    ) -> Iterator[Tensor]:
        """`store(size).split(count)`, for one pass: a large set is decoded as it is read."""
        spec = self._spec(size)
        if _key(spec) in self._stores or self._blank(spec).nbytes <= MAX_MEMORY_BYTES:
            return self.store(spec, progress=progress).split(count)
        images = chain.from_iterable(self._blocks(spec, progress=False))
        return map(torch.from_numpy, map(np.stack, iter(lambda: list(islice(images, count)), [])))

    def remarks(self, spec: InputSpec) -> Remarks:
        return Remarks(spec, self._reading.tile)

    def read_by(self, reading: Reading) -> "ImageSet":
        same = copy.copy(self)  # which shares what is decoded
        same._reading, same._whole, same._digests = reading, None, {}  # so that edits are noticed
        return same

    def _spec(self, spec: InputSpec | int) -> InputSpec:
        size = spec if isinstance(spec, int) else spec.size
        if size > MAX_SIZE:
            raise InputError(f"size {size} is past the limit of {MAX_SIZE} pixels a side")
        return replace((self._whole or self)._shown, size=size) if isinstance(spec, int) else spec

    @property
    def _as_it_is(self) -> InputSpec:
        return self._reading.applied(IMAGENET, self._bands)

    @property
    def _shown(self) -> InputSpec:
        return self._fitted(self._as_it_is.rgb())

    def _fitted(self, spec: InputSpec) -> InputSpec:
        if spec.range or spec.scale == "image":
            return spec
        if (key := (spec.bands, spec.channels, spec.frames, spec.units)) not in self._ranges:
            own = fit_range(self._source, self._shuffled(), spec)
            self._ranges[key] = (own and self.pile and self.pile._fitted(spec).range) or own
        return replace(spec, range=self._ranges[key])

    def _bands(self, spec: InputSpec) -> int:
        if (key := (self._reading.frames or spec.frames, spec.units)) not in self._band_counts:
            self._band_counts[key] = count_bands(self._first(*key))
        return self._band_counts[key]

    def _first(self, frames: Frames | None = "first", units: Units = "physical") -> Raster:
        """Of the images that can be read. If the first few cannot, the last one's error."""
        *others, last = self._indices[:FIRST_FEW]
        request = partial(Request, least=1, as_bands=True, raw=True, slices_as_bands=True)
        request = partial(request, frames=frames and "first", units=units)
        for index in others:
            with suppress(InputError), self._source.opened(index, request()) as raster:
                return cast(Raster, raster)
        with self._source.opened(last, request()) as raster:
            return cast(Raster, raster)

    def _blank(self, spec: InputSpec) -> Tensor:
        shape = len(self), spec.size, spec.size, spec.channels
        return torch.empty(shape, dtype=spec.dtype, device="meta")

    def _blocks(self, spec: InputSpec, progress: Progress) -> Generator[np.ndarray, None, None]:
        remarks = self.remarks(spec)
        blocks = self._source.blocks(self._indices, spec, self.note or remarks.note)
        yield from counting("Decoding", blocks, len(self), progress)
        remarks.warn(len(self))


def alike(model: nn.Module, support: ImageSet, *others: ImageSet) -> list[ImageSet]:
    """The sets with the range that `model` takes `support` with, and its bands unless they have
    their own.

    A flag gives its bands to every set. They are meant for the others alone if those have another
    count, and the support lacks them or has the ones that the model was adapted on.
    """
    given, recorded, first = support._reading, input_spec_of(model).bands, support
    flagged = [images for images in others if images._reading.bands == given.bands]
    if flagged and isinstance(bands := given.bands, tuple):
        count = support._bands(taken := input_spec_of(model))
        differ = any(images._bands(taken) != count for images in flagged)
        if differ and (max(bands) > count or (recorded and max(recorded) <= count)):
            first = support.read_by(replace(given, bands=None, rgb=None))
        elif recorded and recorded != bands != given.rgb:
            theirs, ours = (",".join(map(str, each)) for each in (recorded, bands))
            warn(f"the model was adapted on bands {theirs}; reading {ours} in their place")
    spec = first.input_spec(model)

    @cache
    def known_levels() -> np.ndarray:
        return levels_of(first._source, first._shuffled(), spec)

    def like_first(images: ImageSet) -> ImageSet:
        reading = Reading.of(spec, first._reading.rgb)
        own = given if images in flagged else images._reading
        if own.bands and own.bands != first._reading.bands:
            reading = replace(reading, bands=own.bands, rgb=own.rgb)
        reading = replace(reading, frames=own.frames or spec.frames)
        read = images.read_by(replace(reading, tile=None if images is first else first.tile))
        if not spec.range and (own_range := read.input_spec(model).range):
            warn_of_other_depth(own_range)
        if spec.range and images._source is not first._source:
            new = levels_of(read._source, read._shuffled()[:LEVEL_IMAGES], read.input_spec(model))
            if len(new):
                warn_of_other_levels(known_levels(), new, spec)
        return read

    return [*map(like_first, (first, *others))]


@contextmanager
def naming_all(spec: InputSpec, *later: ImageSet) -> Iterator[None]:
    """If the block meets unreadable images, its error also names those of the `later` sets."""
    try:
        yield
    except UnreadableImages as error:
        causes = error.causes
        for images in later:
            causes |= images._source.named_faults(images._indices, spec)
        raise UnreadableImages(causes) from error.__cause__


def _file_digest(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    except OSError:  # it equals no other, and the decoder will say why
        return secrets.token_bytes()


def _key(spec: InputSpec) -> Hashable:
    """Without the normalisation, so that models which differ only in that share their pixels."""
    return spec.size, spec.channels, spec.bands, spec.range, spec.scale, spec.frames, spec.units


def _as_bytes(pixels: np.ndarray) -> np.ndarray:
    is_deep = pixels.dtype != np.uint8
    return (pixels * np.float32(255 / DEEP_WHITE)).round().astype(np.uint8) if is_deep else pixels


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
