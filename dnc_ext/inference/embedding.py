"""A model's features for a set of images."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from dnc_ext import models
from dnc_ext.data import ImageSet, as_image_set
from dnc_ext.errors import InputError
from dnc_ext.layers.fusion import fuse
from dnc_ext.models.maps import FeatureMaps, require_maps
from dnc_ext.progress import progress_bar

# Input pixels in a batch: enough to fill a GPU; on a CPU, few enough to stay near the caches.
GPU_BATCH_PIXELS = 256 * 224 * 224
CPU_BATCH_PIXELS = 8 * 224 * 224
MAX_FEATURE_BYTES = 4 * 2**30


@torch.no_grad()
def embed(
    model: nn.Module,
    images: ImageSet | Dataset,
    *,
    size: int | None = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> Tensor:
    """Features (N, d) in float32, on the model's device: in eval mode, without augmentation.

    `size` defaults to the one that the model was adapted at, or else pretrained at.
    """
    images, network = as_image_set(images), fuse(model)
    batches = _batches(model, images, size, batch_size, progress)
    with models.evaluating(model):
        return join_features((models.features(network, x) for x in batches), len(images))


def join_features(batches: Iterable[Tensor], images: int) -> Tensor:
    """(images, d) in float32. Unlike `torch.cat`, this never holds the features twice."""
    done = 0
    for batch in batches:
        if not done:
            _require_room("features", images, batch.shape[1], "use fewer images at a time")
            joined = batch.new_empty((images, batch.shape[1]), dtype=torch.float32)
        joined[done : done + len(batch)] = batch
        done += len(batch)
    return joined


@torch.no_grad()
def embed_maps(
    model: nn.Module,
    images: ImageSet | Dataset,
    *,
    size: int | None = None,
    mirror: bool = False,
    progress: bool = True,
) -> Tensor:
    """As `embed`, but the maps (N, d, h, w) before the pooling. `mirror` flips the images."""
    images, network = as_image_set(images), fuse(FeatureMaps(model))
    shape = map_shape(model, size, images=len(images))
    maps = torch.empty(
        len(images), *shape, device=models.device_of(model), memory_format=torch.channels_last
    )
    done = 0
    with models.evaluating(model):
        for x in _batches(model, images, size, None, progress):
            maps[done : done + len(x)] = network(x.flip(-1) if mirror else x)
            done += len(x)
    return maps


@torch.no_grad()
def map_shape(model: nn.Module, size: int | None = None, *, images: int = 1) -> torch.Size:
    """(d, h, w). Refuses a model without maps, and more `images` than there is room for."""
    size = models.input_spec_of(model, size).size
    blank = torch.zeros(1, 3, size, size, device=models.device_of(model), dtype=_dtype(model))
    with models.evaluating(model), models.trying_size(size):
        shape = require_maps(FeatureMaps(model)(blank)).shape[1:]
    _require_room("feature maps", images, shape.numel(), "use a smaller size or fewer images")
    return shape


def _require_room(what: str, images: int, values: int, remedy: str) -> None:
    if (needed := 4 * images * values) > MAX_FEATURE_BYTES:
        raise InputError(
            f"the {what} of {images:,} images need {needed / 2**30:,.1f} GiB, past the limit "
            f"of {MAX_FEATURE_BYTES // 2**30} GiB; {remedy}"
        )


def _batches(
    model: nn.Module, images: ImageSet, size: int | None, batch_size: int | None, progress: bool
) -> Iterator[Tensor]:
    """The images as the model takes them."""
    spec = images.input_spec(model, size)
    device = models.device_of(model)
    if batch_size is None:
        budget = CPU_BATCH_PIXELS if device.type == "cpu" else GPU_BATCH_PIXELS
        batch_size = max(1, budget // spec.size**2)
    elif batch_size < 1:
        raise InputError(f"batch_size must be positive, not {batch_size}")
    batches = images.batches(spec, batch_size, progress=progress)
    with progress_bar("Embedding", len(images), progress) as advance:
        for batch in batches:
            yield spec.normalize(batch.to(device)).to(_dtype(model))
            advance(len(batch))


def _dtype(model: nn.Module) -> torch.dtype:
    return next((weight.dtype for weight in model.parameters()), torch.float32)
