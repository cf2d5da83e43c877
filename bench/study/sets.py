"""The study's sets and splits, and each set's description by a model, which is made only once."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file, save
from torch import Tensor

from dnc_ext import load_images
from dnc_ext.data import ImageSet, load_digits
from dnc_ext.files import write_atomically
from dnc_ext.inference.encoder import Encoder
from dnc_ext.models import Description, load_backbone

POOL, TESTED = 1350, 1200  # the most
SKEW = 0.8  # the share of a skewed pool that its common class has


class Split(NamedTuple):
    """Positions in a set. Labels are drawn from the `labeled`, which hold the `pool`."""

    pool: Tensor
    labeled: Tensor
    test: Tensor


@cache
def images_of(root: Path, name: str) -> ImageSet:
    """A fixed random choice, large enough for a pool and a test."""
    images = load_digits() if name == "digits" else load_images(root / name)
    chosen = np.random.default_rng(0).permutation(len(images))[: POOL + TESTED]
    return images.subset(sorted(chosen.tolist()))


def split_of(labels: Tensor, seed: int, pool: int = POOL, common: int | None = None) -> Split:
    """With `common`, that class makes up most of the pool, as far as it has images."""
    order = torch.from_numpy(np.random.default_rng(seed + 1).permutation(len(labels)))
    labeled, test = order.tensor_split([min(POOL, len(labels) // 2)])
    chosen = labeled[:pool]
    if common is not None:
        many = labeled[labels[labeled] == common][: round(SKEW * pool)]
        few = labeled[labels[labeled] != common][: round(len(many) * (1 - SKEW) / SKEW)]
        chosen = labeled[torch.isin(labeled, torch.cat([many, few]))]
    return Split(chosen, labeled, test[:TESTED])


def description_of(root: Path, runs: Path, name: str, model: str, size: int) -> Description:
    """Of `images_of`, by the un-adapted model."""
    if not (
        path := runs / "descriptions" / f"{Path(model).name}-{size}-{name}.safetensors"
    ).exists():
        images, network = images_of(root, name), load_backbone(model)
        encoder = Encoder(network, images.input_spec(network, size), "auto")
        output, statistics = encoder.describe_set(images, False)
        write_atomically(path, save({f"{i:03}": x for i, x in enumerate([output, *statistics])}))
    output, *statistics = (part for _, part in sorted(load_file(path).items()))
    return Description(output, statistics)
