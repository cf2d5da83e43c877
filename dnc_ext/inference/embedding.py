"""A model's features for a set of images."""

from contextlib import closing

import torch
from torch import Tensor, nn

from dnc_ext import models
from dnc_ext.data import Images, as_image_set
from dnc_ext.inference.encoder import Encoder
from dnc_ext.inference.feature_rows import join_features, require_room
from dnc_ext.layers.fast_path import FastPath
from dnc_ext.models.calling import dtype_of
from dnc_ext.models.maps import FeatureMaps, require_maps
from dnc_ext.progress import Progress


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

    They are those of the model's read-out, if `conform` or an adapter gave it one.

    Args:
        model: Maps (N, C, size, size) to features (N, d), or to maps, which are averaged.
        images: An image set, a Dataset, a DataLoader or a list of paths.
        size: The input's side. By default, the one that the model was adapted or pretrained at.
        batch_size: By default, what suits the model's device.
        precision: "float32", "bfloat16", "auto" for the device's fastest products within 1%, or
            "int8" for 8 bits where the processor gains by them, within about 5%.
        progress: Whether to show a bar.

    Returns:
        (N, d) float32, on the model's device.

    Raises:
        InputError: An image cannot be read, or the features would take more than 4 GiB.

    Example:
        >>> features = embed(model, load_images("tiles"), size=64)
    """
    spec = (images := as_image_set(images)).input_spec(model, size)
    return Encoder(model, spec, precision, batch_size=batch_size).embed(images, progress)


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
    encoder = Encoder(model, images.input_spec(model, size))
    with closing(encoder.over(images, run, progress)) as batches:
        return join_features(batches, len(images))


@torch.no_grad()
def map_shape(model: nn.Module, size: int | None = None, *, images: int = 1) -> torch.Size:
    """(d, h, w). Refuses a model without maps, and more `images` than there is room for."""
    spec = models.input_spec_of(model, size)
    blank = torch.zeros(1, spec.channels, spec.size, spec.size)
    blank = blank.to(models.device_of(model), dtype_of(model))
    with Encoder(model, spec).running(), models.trying_size(spec.size):
        shape = require_maps(FeatureMaps(model)(blank)).shape[1:]
    require_room("feature maps", images, shape.numel(), "use a smaller size or fewer images")
    return shape
