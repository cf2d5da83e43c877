"""Splits that keep each patient, site or video on one side."""

import numpy as np
import torch
from torch import Tensor

from dnc_ext.data.image_set import SPLIT_SEED, ImageSet
from dnc_ext.errors import InputError


def group_numbers(images: ImageSet) -> Tensor | None:
    """(N,) from 0, or None without groups. An image that has no group is one of its own."""
    if (groups := images.groups) is None:
        return None
    numbers: dict[str | int, int] = {}
    keys = (group or position for position, group in enumerate(groups))
    return torch.tensor([numbers.setdefault(key, len(numbers)) for key in keys])


def split_by_group(images: ImageSet, amount: float) -> tuple[ImageSet, ImageSet]:
    """`images.split(amount)`, as nearly as whole groups allow."""
    plain = images.split(amount)
    if (numbers := group_numbers(images)) is None:
        return plain
    sizes, missing = numbers.bincount().numpy(), len(plain[0])
    if len(sizes) < 3:
        raise InputError(
            f"one group must adapt, one be the support and one the queries, but there are only "
            f"{len(sizes)}"
        )
    aside = np.zeros(len(sizes), bool)
    for group in np.random.RandomState(SPLIT_SEED).permutation(len(sizes)):
        if sizes[group] < 2 * missing:  # it brings the count nearer
            aside[group], missing = True, missing - sizes[group]
    if not aside.any():
        aside[sizes.argmin()] = True
    indices, unlabeled = np.array(images._indices), aside[numbers.numpy()]
    if unlabeled.all():
        raise InputError(f"an unlabeled share of {amount} takes all {len(sizes)} groups")
    return (
        images._part(indices[unlabeled].tolist(), labeled=False),
        images._part(indices[~unlabeled].tolist()),
    )
