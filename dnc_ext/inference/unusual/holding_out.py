"""Comparing the images that a memory is made of, each with a memory that lacks it."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from dnc_ext.errors import InputError
from dnc_ext.inference.near_copies import chains
from dnc_ext.inference.similarity import first_copies
from dnc_ext.inference.unusual.patches import Seen
from dnc_ext.inference.unusual.usual_patches import Finding, Memory

FOLDS = 5
LEAST_IMAGES = 3  # of two, neither is the odd one
USUAL_SHARE = 0.8  # of a folder without good examples
# Near copies are held out together. But a chain with more than this share of the good images is no
# burst: the parts just look alike, and so will new ones.
LONGEST_BURST = 0.25


def among_good(
    images: Sequence[Seen], thumbnails: Tensor, side: int
) -> tuple[Memory, list[Finding]]:
    """The memory of them all, and how each different one fares as a new image; none if it is alone.

    `side` is their shorter side in pixels.
    """
    different = _first_copies(images).unique().tolist()
    if len(different) == 1:
        return Memory(images, different), []
    alone = torch.arange(len(different))
    bursts = chains(thumbnails[different], torch.zeros_like(alone), side=side)
    bursts = bursts.where(bursts.bincount()[bursts] <= LONGEST_BURST * len(bursts), alone)
    folds = dict(zip(different, bursts.unique(return_inverse=True)[1].tolist(), strict=True))
    return Memory(images, different), list(_held_out(images, folds, different)[1].values())


def among_unknown(images: Sequence[Seen]) -> tuple[Memory, list[Finding]]:
    """A memory of the usual ones, and how each image fares against those.

    Images with the same fault would vouch for each other. So the most remote are left out of the
    memory.
    """
    firsts = _first_copies(images)
    if len(different := firsts.unique().tolist()) < LEAST_IMAGES:
        raise InputError(
            f"finding what is rare takes at least {LEAST_IMAGES} different images, not "
            f"{len(different)}; give good ones to compare with, as with --good"
        )
    folds = {position: number for number, position in enumerate(different)}
    rough = Memory(images, different)
    usual = sorted(different, key=lambda position: rough.remoteness(images[position]))
    memory, found = _held_out(images, folds, usual[: int(USUAL_SHARE * len(usual))])
    return memory, [found[first] for first in firsts.tolist()]


def limit_of(scores: Tensor, false_alarms: float) -> float:
    """The score that at most this share of new good images passes, if they are like the held-out
    ones: a conformal quantile. Of too few `scores` for that, it is the greatest."""
    rank = math.ceil(round((len(scores) + 1) * (1 - false_alarms), 6))
    return float(scores.kthvalue(min(rank, len(scores))).values)


def _held_out(
    images: Sequence[Seen], units: dict[int, int], usual: Sequence[int]
) -> tuple[Memory, dict[int, Finding]]:
    """`units` numbers the images to compare, and those with one number stay together.

    The last fold's memory is returned too: it is as large as the one that each of them met.
    """
    found: dict[int, Finding] = {}
    for fold in sorted({unit % FOLDS for unit in units.values()}):
        memory = Memory(images, [p for p in usual if units[p] % FOLDS != fold])
        found |= {p: memory.compare(images[p]) for p in units if units[p] % FOLDS == fold}
    return memory, found


def _first_copies(images: Sequence[Seen]) -> Tensor:
    return first_copies(torch.stack([torch.cat(each.statistics) for each in images]))
