"""Which images are held out together. Those of one unit, a group or a set of copies, never part."""

from collections import Counter

import numpy as np
import torch
from torch import Tensor


def are_single(units: Tensor) -> bool:
    return len(units.unique()) == len(units)


def cells_of(labels: Tensor, units: Tensor) -> Tensor:
    """(N,): numbers from 0, which images share if they have one class and one unit."""
    return (units * (labels.max() + 1) + labels).unique(return_inverse=True)[1]


def units_per_class(labels: Tensor, units: Tensor) -> Tensor:
    classes = labels.max() + 1
    return ((units * classes + labels).unique() % classes).bincount()


def folds_of(labels: Tensor, units: Tensor, count: int, by_rank: bool = False) -> Tensor:
    """(N,) from 0, with each class spread evenly over the `count` folds.

    The folds are of equal size or, `by_rank`, every class starts at the first. Then each fit to a
    few labels lacks as many of one class as of another.
    """
    if not are_single(units):
        return deal(labels, units, count)
    places, counts = labels.argsort(stable=True).argsort(), labels.bincount()
    return (places - by_rank * (counts.cumsum(0) - counts)[labels]) % count


def deal(labels: Tensor, units: Tensor, count: int) -> Tensor:
    """(N,) folds. The largest unit goes first, each to the fold that has least of its classes."""
    totals, folds = labels.bincount().numpy(), np.empty(len(labels), np.int64)
    shares, sizes = np.zeros((count, len(totals))), np.zeros(count)
    for rows in sorted(_members(units, torch.arange(len(units))), key=len, reverse=True):
        classes, own = np.unique(labels.numpy()[rows], return_counts=True)
        fold = np.lexsort((sizes, (shares[:, classes] / totals[classes]).sum(1)))[0]
        shares[fold, classes] += own / totals[classes]
        sizes[fold] += len(rows)
        folds[rows] = fold
    return torch.from_numpy(folds)


def hold_out(labels: Tensor, units: Tensor, wanted: Tensor, barred: Tensor) -> Tensor:
    """(N,) bool: fixed random units, with about the `wanted` count of each class.

    Every class keeps an image, and no unit with a `barred` image is taken.
    """
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    free = _members(units, order[~torch.isin(units, units[barred])[order]])
    totals, goals, classes = labels.bincount().tolist(), wanted.tolist(), labels.tolist()
    held, taken = torch.zeros(len(labels), dtype=torch.bool), Counter[int]()
    # A class whose units are all too large for its share gets the smallest, in a second pass.
    for is_second, candidates in enumerate((free, sorted(free, key=len))):
        for rows in candidates:
            own = Counter(classes[row] for row in rows)
            if held[rows[0]] or any(taken[k] + n == totals[k] for k, n in own.items()):
                continue
            gain = sum(
                abs(goals[k] - taken[k]) - abs(goals[k] - taken[k] - n) for k, n in own.items()
            )
            if any(not taken[k] for k in own) if is_second else gain > 0:
                held[rows] = True
                taken += own
    return held


def _members(units: Tensor, order: Tensor) -> list[list[int]]:
    members: dict[int, list[int]] = {}
    for row, unit in zip(order.tolist(), units[order].tolist(), strict=True):
        members.setdefault(unit, []).append(row)
    return list(members.values())
