"""The rules by which a set's images are split. They take and give indices into its source."""

import math
from collections.abc import Sequence
from fractions import Fraction
from numbers import Integral, Real

import numpy as np

from dnc_ext.errors import InputError

SPLIT_SEED = 1

Parts = tuple[list[int], list[int]]


def shuffled(indices: Sequence[int]) -> list[int]:
    """In the benchmark's order, which depends on nothing but the images' names."""
    if len(indices) == 1:  # seeding takes as long as decoding a small image
        return list(indices)
    return np.random.RandomState(SPLIT_SEED).permutation(sorted(indices)).tolist()


def unlabeled_first(indices: Sequence[int], amount: float, last_fifth: bool) -> Parts:
    """A fraction or a count, and the rest. With `last_fifth`, 0.2 takes the shuffle's end."""
    count, order = _count(amount, len(indices)), shuffled(indices)
    if last_fifth and amount == 0.2:
        order = order[-count:] + order[:-count]
    return order[:count], sorted(order[count:])


def whole_groups_first(indices: Sequence[int], groups: np.ndarray, amount: float) -> Parts:
    """As near to `amount` as whole `groups`, numbered from 0, allow; and the rest."""
    sizes, missing = np.bincount(groups), _count(amount, len(indices))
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
    if aside.all():
        raise InputError(f"an unlabeled share of {amount} takes all {len(sizes)} groups")
    return np.array(indices)[aside[groups]].tolist(), np.array(indices)[~aside[groups]].tolist()


def held_out_last(indices: Sequence[int], share: float) -> Parts:
    count, order = math.floor(len(indices) * Fraction(str(share))), shuffled(indices)
    if not 0 < count < len(indices):
        raise InputError(f"holding out {share} leaves one side of {len(indices)} images empty")
    return sorted(order[count:]), sorted(order[:count])


def capped(indices: Sequence[int], labels: Sequence[int], per_class: int) -> list[int]:
    """A fixed random choice of at most so many of each class."""
    label_of, members = dict(zip(indices, labels, strict=True)), dict[int, list[int]]()
    for index in shuffled(indices):
        members.setdefault(label_of[index], []).append(index)
    return sorted(index for own in members.values() for index in own[:per_class])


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
