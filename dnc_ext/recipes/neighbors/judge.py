"""Judges, without labels, how far the images lie from what the model was trained on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from torch import Tensor

from dnc_ext.recipes.neighbors.describe import Description, centred
from dnc_ext.recipes.neighbors.graph import nearest, overlap
from dnc_ext.recipes.neighbors.metric import clustering_of, refined
from dnc_ext.recipes.neighbors.teacher import inner, outer

NEIGHBORS = 8
MOST_IMAGES, PART_IMAGES = 1500, 500  # the echo drifts with the images, so parts are averaged
ECHO_SAY = 0.6
DOUBT = 2  # over the root of the images: few give noisy signs, and a long training overfits them
NEAR_SCORE, FAR_SCORE = 0.28, 0.38


@dataclass(frozen=True)
class Judgement:
    far: float  # from 0 (near) to 1
    stability: float  # the share of its neighbours in the output that a mirrored image keeps
    echo: float = 0.0  # the share of them that the inner layers foretell, over `stability`
    lead: float = 0.0  # the log of the inner teacher's clustering over the outer one's


def judge(
    upright: Description, mirrored: Description, sizes: Sequence[Description], rows: Tensor
) -> Judgement:
    """Training on the inner layers pays if it loses nothing, and if they have more to teach.

    At home, the output knows things that the layers before it do not. Far from home it is only
    their noisy echo: they foretell an image's neighbours in the mirror's output as well as the
    output itself does. And of the two teachers that the descriptions at all `sizes` can make,
    theirs clusters better. Only `rows` count.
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
    echo = fmean(_echo(upright, mirrored, rows[first::parts], count) for first in range(parts))
    chosen = [description.subset(rows) for description in sizes]
    lead = math.log(clustering_of(refined(inner(chosen))) / clustering_of(refined(outer(chosen))))
    score = ECHO_SAY * echo + lead - DOUBT / len(rows) ** 0.5
    far = (score - NEAR_SCORE) / (FAR_SCORE - NEAR_SCORE)
    return Judgement(min(max(far, 0.0), 1.0), stability, echo, lead)


def _echo(upright: Description, mirrored: Description, rows: Tensor, count: int) -> float:
    """Without what chance would give."""
    views, chance = (upright.subset(rows), mirrored.subset(rows)), count / (len(rows) - 1)
    said = [nearest(view.outer(), count) for view in views]
    if (stability := overlap(*said)) <= chance:
        return 0.0
    foretold = fmean(map(overlap, (nearest(view.inner(), count) for view in views), said[::-1]))
    return (foretold - chance) / (stability - chance)
