"""Which images' labels have trained a model: they can no longer test it."""

import hashlib

import torch
from torch import Tensor, nn

from dnc_ext.data import ImageSet
from dnc_ext.errors import warn
from dnc_ext.models import info_of

DIGITS, SIZE = 12, 32  # of a digest in hex; of an image that has no file


def digests(images: ImageSet) -> list[str]:
    """By content, so that a renamed file keeps its own."""
    if images.whole_files:
        return [each.hex()[:DIGITS] for each in images.file_digests()]
    pixels = (images.read(position, SIZE).tobytes() for position in range(len(images)))
    return [hashlib.sha256(each).hexdigest()[:DIGITS] for each in pixels]


def has_trained(model: nn.Module, images: ImageSet) -> Tensor:
    """(N,) bool. Reads nothing unless the model was fine-tuned."""
    if not ((origin := info_of(model).origin) and origin.labeled):
        return torch.zeros(len(images), dtype=torch.bool)
    return torch.tensor([*map(set(origin.labeled).__contains__, digests(images))])


def record_trained(model: nn.Module, images: ImageSet) -> None:
    if origin := info_of(model).origin:
        origin.labeled = tuple(sorted({*origin.labeled, *digests(images)}))


def warn_if_trained(model: nn.Module, images: ImageSet) -> None:
    if count := int(has_trained(model, images).sum()):
        warn(f"{count:,} of these labeled images trained the adapter, which flatters its score")
