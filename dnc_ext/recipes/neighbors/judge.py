"""Judges, without labels, how far the images lie from what the model was trained on."""

import math
from dataclasses import dataclass

from dnc_ext.recipes.neighbors.describe import Description
from dnc_ext.recipes.neighbors.graph import clustering, nearest, overlap

NEIGHBORS = 8
MOST_IMAGES = 1500  # both signals drift with the number of images
USUAL_STEADINESS, STEADINESS_WEIGHT = 0.8, 0.5
NEAR_SCORE, FAR_SCORE = 0.9, 0.98


@dataclass(frozen=True)
class Judgement:
    far: float  # from 0 (near) to 1
    stability: float  # the share of its neighbours in the output that a mirrored image keeps


def judge(upright: Description, mirrored: Description) -> Judgement:
    """Far from home, inner layers cluster the images as well as the output does, and keep their
    neighbours in a mirror much better."""
    rows = slice(None, None, math.ceil(len(upright.output) / MOST_IMAGES))
    views = upright.subset(rows), mirrored.subset(rows)
    # With few images every graph is nearly complete, and both would cluster perfectly.
    count = min(NEIGHBORS, len(views[0].output) // 4)
    if count < 2:
        return Judgement(0.0, 1.0)  # a wrong "near" costs little, a wrong "far" much
    inner = [nearest(view.late(), count) for view in views]
    outer = [nearest(view.outer(), count) for view in views]
    stability = overlap(*outer)
    outer_clustering, inner_stability = sum(map(clustering, outer)), overlap(*inner)
    if not (upright.means and outer_clustering and inner_stability):
        return Judgement(0.0, stability)
    score = sum(map(clustering, inner)) / outer_clustering
    score += STEADINESS_WEIGHT * (USUAL_STEADINESS - stability / inner_stability)
    return Judgement(min(max((score - NEAR_SCORE) / (FAR_SCORE - NEAR_SCORE), 0.0), 1.0), stability)
