"""Judges, without labels, how far the images lie from what the model was trained on."""

import math
from dataclasses import dataclass
from statistics import fmean

from torch import Tensor

from dnc_ext.recipes.neighbors.describe import Description, centred
from dnc_ext.recipes.neighbors.graph import clustering, nearest, overlap
from dnc_ext.recipes.neighbors.teacher import whiten

NEIGHBORS = 8
MOST_IMAGES, PART_IMAGES = 1500, 500  # the signals drift with the images, so parts are averaged
NEAR_SCORE, FAR_SCORE = 0.95, 1.1
MOST_CLUSTERING = 0.5  # that counts: repeats of a scene cluster perfectly, in any domain


@dataclass(frozen=True)
class Judgement:
    far: float  # from 0 (near) to 1
    stability: float  # the share of its neighbours in the output that a mirrored image keeps
    echo: float = 0.0  # the share of them that the inner layers foretell, over `stability`
    clustering: float = 0.0  # of the inner description


def judge(upright: Description, mirrored: Description, rows: Tensor) -> Judgement:
    """Training on the inner layers pays if it loses nothing, and if they have something to teach.

    At home, the output knows things that the layers before it do not. Far from home it is only
    their noisy echo: they foretell an image's neighbours in the mirror's output as well as the
    output itself does. And what they have to teach is clusters. Only `rows` count.
    """
    rows = rows[:: math.ceil(len(rows) / MOST_IMAGES)]
    # With few images every graph is nearly complete, and any would foretell any other.
    count = min(NEIGHBORS, len(rows) // 4)
    if count < 2:
        return Judgement(0.0, 1.0)  # a wrong "near" costs little, a wrong "far" much
    stability = overlap(*(nearest(centred(v.output[rows]), count) for v in (upright, mirrored)))
    if not upright.means:
        return Judgement(0.0, stability)
    parts = math.ceil(len(rows) / PART_IMAGES)
    signals = [_signals(upright, mirrored, rows[first::parts], count) for first in range(parts)]
    echo, clustered = map(fmean, zip(*signals, strict=True))
    return Judgement(far_of(echo, clustered), stability, echo, clustered)


def far_of(echo: float, clustered: float) -> float:
    far = (echo + min(clustered, MOST_CLUSTERING) - NEAR_SCORE) / (FAR_SCORE - NEAR_SCORE)
    return min(max(far, 0.0), 1.0)


def _signals(
    upright: Description, mirrored: Description, rows: Tensor, count: int
) -> tuple[float, float]:
    """The echo and the clustering, each without what chance would give."""
    views, chance = (upright.subset(rows), mirrored.subset(rows)), count / (len(rows) - 1)
    outer = [nearest(view.outer(), count) for view in views]
    if (stability := overlap(*outer)) <= chance:
        return 0.0, 0.0
    foretold = fmean(map(overlap, (nearest(view.late(), count) for view in views), outer[::-1]))
    linked = fmean(clustering(nearest(whiten(view.inner()), count)) for view in views)
    return (foretold - chance) / (stability - chance), (linked - chance) / (1 - chance)
