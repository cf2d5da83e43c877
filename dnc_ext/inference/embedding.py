"""A model's features for a set of images."""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from functools import partial

import torch
from torch import Tensor, nn

from dnc_ext import models
from dnc_ext.data import Images, ImageSet, as_image_set
from dnc_ext.errors import InputError
from dnc_ext.layers.fast_path import FastPath
from dnc_ext.models import InputSpec
from dnc_ext.models.calling import dtype_of
from dnc_ext.models.maps import FeatureMaps, require_maps
from dnc_ext.progress import Progress, progress_bar

# Input pixels in a batch: enough to fill a GPU and, on a CPU, to pay for reading the filters.
GPU_BATCH_PIXELS = 256 * 224 * 224
CPU_BATCH_PIXELS = 16 * 224 * 224
REUSED_BYTES = 31 * 2**20  # glibc reuses blocks up to the largest yet freed, if under 32 MiB
MAX_FEATURE_BYTES = 4 * 2**30
ROWS = 4096  # of features, worked on at a time


@torch.no_grad()
def embed(
    model: nn.Module,
    images: Images,
    *,
    size: int | None = None,
    batch_size: int | None = None,
    precision: str = "float32",
    progress: Progress = True,
) -> Tensor:
    """Each image's features, in eval mode and without augmentation.

    Args:
        model: Maps (N, C, size, size) to features (N, d), or to maps, which are averaged.
        images: An image set, a Dataset, a DataLoader or a list of paths.
        size: The input's side. By default, the one that the model was adapted or pretrained at.
        batch_size: By default, what suits the model's device.
        precision: "float32", "bfloat16", or "auto" for the device's fastest products.
        progress: Whether to show a bar.

    Returns:
        (N, d) float32, on the model's device.

    Raises:
        InputError: An image cannot be read, or the features would take more than 4 GiB.

    Example:
        >>> features = embed(model, load_images("tiles"), size=64)
    """
    spec = (images := as_image_set(images)).input_spec(model, size)
    run = partial(models.features, FastPath(models.unwrapped(model), precision, fixed=True))
    with closing(run_batches(model, run, images, spec, batch_size, progress)) as batches:
        return join_features(batches, len(images))


@torch.no_grad()
def embed_maps(
    model: nn.Module,
    images: Images,
    *,
    size: int | None = None,
    mirror: bool = False,
    precision: str = "float32",
    progress: Progress = True,
) -> Tensor:
    """As `embed`, but the maps (N, d, h, w) before the pooling.

    Args:
        model, images, size, precision, progress: As for `embed`.
        mirror: Flips the images first.

    Raises:
        InputError: As `embed` does, or if the model has no such maps.

    Example:
        >>> maps = embed_maps(model, load_images("birds"), size=84)
    """
    images, network = as_image_set(images), FastPath(FeatureMaps(model), precision, fixed=True)
    map_shape(model, size, images=len(images))
    run = (lambda x: network(x.flip(-1))) if mirror else network
    spec = images.input_spec(model, size)
    with closing(run_batches(model, run, images, spec, None, progress)) as batches:
        return join_features(batches, len(images))


def batch_size_for(spec: models.InputSpec, device: torch.device) -> int:
    budget = CPU_BATCH_PIXELS if device.type == "cpu" else GPU_BATCH_PIXELS
    return max(1, budget // (spec.size**2 * max(1, spec.channels // 16)))


def join_features(batches: Iterable[Tensor], images: int) -> Tensor:
    """(images, ...) in float32. Unlike `torch.cat`, this never holds the features twice."""
    done = 0
    for batch in batches:
        if not done:
            require_room("features", images, batch[0].numel(), "use fewer images at a time")
            # The channels come last in memory, as a head reads them.
            shape = images, *batch.shape[2:], batch.shape[1]
            joined = batch.new_empty(shape, dtype=torch.float32).movedim(-1, 1)
        joined[done : done + len(batch)] = batch
        done += len(batch)
    return joined


@torch.no_grad()
def map_shape(model: nn.Module, size: int | None = None, *, images: int = 1) -> torch.Size:
    """(d, h, w). Refuses a model without maps, and more `images` than there is room for."""
    spec = models.input_spec_of(model, size)
    blank = torch.zeros(1, spec.channels, spec.size, spec.size)
    blank = blank.to(models.device_of(model), dtype_of(model))
    with models.evaluating(model), models.trying_size(spec.size):
        shape = require_maps(FeatureMaps(model)(blank)).shape[1:]
    require_room("feature maps", images, shape.numel(), "use a smaller size or fewer images")
    return shape


def require_finite(features: Tensor) -> Tensor:
    if not all(rows.isfinite().all() for rows in features.split(ROWS)):
        raise InputError("the model's features are not finite")
    return features


def require_room(what: str, images: int, values: int, remedy: str) -> None:
    if (needed := 4 * images * values) > MAX_FEATURE_BYTES:
        raise InputError(
            f"the {what} of {images:,} images need {needed / 2**30:,.1f} GiB, past the limit "
            f"of {MAX_FEATURE_BYTES // 2**30} GiB; {remedy}"
        )


@torch.no_grad()
def run_batches(
    model: nn.Module,
    run: Callable[[Tensor], Tensor],
    images: ImageSet,
    spec: InputSpec,
    batch_size: int | None,
    progress: Progress,
) -> Generator[Tensor, None, None]:
    """What `run` gives for each batch, which it gets as `model` takes it. Close this when done."""
    device, dtype = models.device_of(model), dtype_of(model)
    if batch_size is None:
        batch_size = batch_size_for(spec, device)
    elif batch_size < 1:
        raise InputError(f"batch_size must be positive, not {batch_size}")
    batches = images.batches(spec, batch_size, progress=progress)
    torch.empty(REUSED_BYTES, dtype=torch.uint8)  # else fresh pages take a tenth of a CPU's time
    with models.evaluating(model), progress_bar("Embedding", len(images), progress) as advance:
        for batch in batches:
            yield run(spec.normalize(batch.to(device)).to(dtype))
            advance(len(batch))
