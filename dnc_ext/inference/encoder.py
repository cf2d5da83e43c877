"""Encoder: the one way from images to features."""

import copy
import functools
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from dnc_ext import models
from dnc_ext.data import ImageSet
from dnc_ext.data.decode.remarks import Facts
from dnc_ext.errors import InputError
from dnc_ext.files import StrPath
from dnc_ext.inference.cache import through_cache
from dnc_ext.inference.cache_key import model_digest, rows_name
from dnc_ext.inference.familiarity import structure_of
from dnc_ext.inference.feature_rows import join_each, join_features, require_finite
from dnc_ext.layers.fast_path import FastPath
from dnc_ext.models import Description, InputSpec
from dnc_ext.models.calling import dtype_of
from dnc_ext.progress import Progress, progress_bar

# Input pixels in a batch: enough to fill a GPU and, on a CPU, to pay for reading the filters.
GPU_BATCH_PIXELS = 256 * 224 * 224
CPU_BATCH_PIXELS = 16 * 224 * 224
REUSED_BYTES = 31 * 2**20  # glibc reuses blocks up to the largest yet freed, if under 32 MiB

Result = TypeVar("Result")


class Encoded(NamedTuple):
    """What a classifier needs to know of N images, on the CPU."""

    features: Tensor  # (N, d), all finite
    structure: Tensor  # (N,), as `structure_of` gives it


class Encoder:
    """A model, the input that it takes, and any read-out that lies beside it.

    The model's weights must not change while this lives. Threads may share it, and take turns.

    Args:
        spec: By default, the model's own.
        read_out: False gives the model's plain output.
        cache: A folder in which `encode` keeps each file's result.
        batch_size: By default, what suits the model's device.
    """

    def __init__(
        self,
        model: nn.Module,
        spec: InputSpec | None = None,
        precision: str = "float32",
        *,
        read_out: bool = True,
        cache: StrPath | None = None,
        batch_size: int | None = None,
    ) -> None:
        self.backbone = models.backbone_of(model)
        self.model: nn.Module = self.backbone.model
        self.spec, self.precision = spec or models.input_spec_of(model), precision
        self.device, self.cache = models.device_of(model), cache
        self.network = FastPath(self.model, precision, fixed=True)
        found = models.read_out_of(model) if read_out else None
        self.read_out = found and found.to(self.device)
        self.digest: Callable[[], str] = functools.cache(
            lambda: model_digest(self.model, precision, found)
        )
        if batch_size is not None and batch_size < 1:
            raise InputError(f"batch_size must be positive, not {batch_size}")
        self._batch_size, self._turn = batch_size, threading.RLock()

    @property
    def batch_size(self) -> int:
        budget = CPU_BATCH_PIXELS if self.device.type == "cpu" else GPU_BATCH_PIXELS
        pixels = self.spec.size**2 * max(1, self.spec.channels // 16)
        return self._batch_size or max(1, budget // pixels)

    @functools.cached_property
    def architecture(self) -> str | None:
        return models.architecture_of(self.model)

    def taking(self, spec: InputSpec) -> "Encoder":
        """The same for another input, such as other bands. The two share their packed weights."""
        other = copy.copy(self)
        other.spec = spec
        return other

    def embed(self, images: ImageSet, progress: Progress = False) -> Tensor:
        """(N, d) in float32, on the model's device."""
        with closing(self.over(images, self.features, progress)) as batches:
            return join_features(batches, len(images))

    def plain_and_read_out(
        self, images: ImageSet, progress: Progress = False
    ) -> tuple[Tensor, Tensor | None]:
        """The model's own output, and the features of any read-out, from one pass."""
        if (read_out := self.read_out) is None:
            return self.embed(images, progress), None

        def both(x: Tensor) -> tuple[Tensor, Tensor]:
            description = self.backbone.describe(self.network, x, read_out.positions)
            return description.output, read_out(description)

        with closing(self.over(images, both, progress)) as batches:
            output, features = join_each(batches, len(images))
        return output, features

    def encode(self, images: ImageSet, progress: Progress = False) -> Encoded:
        """With a cache, no file is decoded that this model has encoded before."""
        if self.cache is not None and images.whole_files:
            return self._through(self.cache, images, progress)
        with closing(self.over(images, self.encoded, progress)) as batches:
            return Encoded(*join_each(batches, len(images)))

    def describe_set(
        self, images: ImageSet, progress: Progress, decoding: Progress = False
    ) -> Description:
        """`describe`, which decodes the images too, and shows that as `decoding` says."""
        pixels = images.batches(self.spec, self.batch_size, progress=decoding)
        return self.describe(pixels, len(images), progress)

    def describe(self, pixels: Iterable[Tensor], count: int, progress: Progress) -> Description:
        """What a read-out is fitted to, on the CPU. `pixels` are batches of `count` images."""
        positions = self.backbone.inner_positions()

        def parts(x: Tensor) -> Sequence[Tensor]:
            output, statistics = self.backbone.describe(self.network, x, positions)
            return [part.cpu() for part in (output, *statistics)]

        with closing(self.run(pixels, parts, count, progress, "Describing")) as batches:
            output, *statistics = map(require_finite, join_each(batches, count))
        return Description(output, statistics)

    def features(self, x: Tensor) -> Tensor:
        """(N, C, size, size), normalised → (N, d). Call it inside `run` or `running`."""
        if self.read_out is None:
            return models.features(self.network, x)
        return self.read_out(self.backbone.describe(self.network, x, self.read_out.positions))

    def encoded(self, x: Tensor) -> Encoded:
        """`features`, and what tells a blank image or noise."""
        features = require_finite(self.features(x)).float()
        return Encoded(features.cpu(), require_finite(structure_of(x)).cpu())

    def over(
        self, images: ImageSet, work: Callable[[Tensor], Result], progress: Progress
    ) -> Generator[Result, None, None]:
        """`run`, which decodes the images too."""
        pixels = images.batches(self.spec, self.batch_size, progress=progress)
        return self.run(pixels, work, len(images), progress)

    @torch.no_grad()
    def run(
        self,
        pixels: Iterable[Tensor],
        work: Callable[[Tensor], Result],
        count: int = 0,
        progress: Progress = False,
        title: str = "Embedding",
    ) -> Generator[Result, None, None]:
        """What `work` gives for each batch (N, size, size, C) of `count` decoded images, which it
        gets as the model takes it. Close this when done.
        """
        torch.empty(REUSED_BYTES, dtype=torch.uint8)  # else fresh pages take a tenth of the time
        dtype = dtype_of(self.model)
        with self.running(), progress_bar(title, count, progress) as advance:
            for batch in pixels:
                yield work(self.spec.normalize(batch.to(self.device)).to(dtype))
                advance(len(batch))

    @contextmanager
    def running(self) -> Iterator[None]:
        """The model is in eval mode and takes the size, and no other thread uses this encoder."""
        with self._turn, models.evaluating(self.model), self.backbone.at_size(self.spec.size):
            yield

    def _through(self, cache: StrPath, images: ImageSet, progress: Progress) -> Encoded:
        """A stored row holds the features, the structure, and the `Facts` that decoding showed,
        so that a later call gives the same warnings."""

        def rows_of(positions: list[int]) -> Generator[Tensor, None, None]:
            part, facts = images.subset(positions), dict[str, Facts]()
            part.note, names = facts.__setitem__, iter(part.names)
            with closing(self.over(part, self.encoded, progress)) as batches:
                for batch in batches:
                    shown = [facts[name] for name in islice(names, len(batch.features))]
                    yield torch.column_stack([*batch, torch.tensor(shown, dtype=torch.float32)])

        name = rows_name(self.digest(), self.spec)
        files, digests = images.whole_files or [], images.file_digests(progress=progress)
        rows = through_cache(cache, name, files, digests, rows_of)
        features, structure, shown = rows.tensor_split([-len(Facts._fields) - n for n in (1, 0)], 1)
        remarks = images.remarks(self.spec)
        for image, own in zip(images.names, shown.numpy(), strict=True):
            remarks.note(image, Facts(*own.tolist()))
        remarks.warn(len(images))
        return Encoded(features, structure[:, 0])
