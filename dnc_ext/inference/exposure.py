"""Which images' labels have trained a model: they can no longer test it."""

import hashlib

import torch
from torch import Tensor, nn

from dnc_ext.data import ImageSet
from dnc_ext.errors import InputError, warn
from dnc_ext.models import info_of

DIGITS, SIZE = 12, 32  # of a digest in hex; of an image that has no file


def digests(images: ImageSet) -> list[str]:
    """By content, so that a renamed file keeps its own."""
    if images.whole_files:
        return [each.hex()[:DIGITS] for each in images.file_digests()]
    pixels = (images.read(position, SIZE).tobytes() for position in range(len(images)))
    return [hashlib.sha256(each).hexdigest()[:DIGITS] for each in pixels]


def trained_digests(model: nn.Module) -> tuple[str, ...]:
    return origin.labeled if (origin := info_of(model).origin) else ()


def has_trained(model: nn.Module, images: ImageSet) -> Tensor:
    """(N,) bool. Reads nothing unless the model was fine-tuned."""
    if not (trained := set(trained_digests(model))):
        return torch.zeros(len(images), dtype=torch.bool)
    return torch.tensor([*map(trained.__contains__, digests(images))])


def record_trained(model: nn.Module, images: ImageSet) -> None:
    if origin := info_of(model).origin:
        origin.labeled = tuple(sorted({*origin.labeled, *digests(images)}))


def without_trained(model: nn.Module, images: ImageSet) -> ImageSet:
    """The images that can test `model`. A warning counts the others."""
    if not (count := int((trained := has_trained(model, images)).sum())):
        return images
    if count == len(images):
        raise InputError("these labeled images all trained the adapter; a score needs others")
    warn(f"left out {count:,} of these labeled images, which trained the adapter")
    rest = images.subset((~trained).nonzero()[:, 0].tolist())
    rest.skipped = images.skipped
    return rest
