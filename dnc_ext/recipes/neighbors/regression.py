"""Fits the read-out: a linear map from a description to the teacher, so that a new image needs no
neighbours."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dnc_ext.models import Description, ReadOut
from dnc_ext.recipes.neighbors.components import components_of

COMPONENTS = 256
RIDGE = 0.3
# Shares of a similarity. The teacher's estimate serves a few labels best, and the principal
# components many. The plain output always keeps a part, and takes over as images get few.
FITTED_SHARE = 0.9  # all but the plain output
TAUGHT_SHARE = 0.6  # of that, the teacher's estimate
HALF_TRUST_IMAGES = 100


def fit_read_out(
    description: Description, layers: Sequence[int], inner_weight: float, teacher: Tensor
) -> ReadOut:
    """`description` is of N images at those `layers`, and `teacher` (N, t) has their vectors.

    The view of all layers has the `inner_weight`, and the output's own view the rest.
    """
    parts = [description.output, *description.statistics]
    weights = [inner_weight / len(parts)] * len(parts)
    weights[0] += 1 - inner_weight
    found = components_of(parts, weights, COMPONENTS)
    # The components are orthogonal, so ridge regression needs no solver.
    regression = found.values.T @ teacher / (found.spread[:, None] ** 2 + RIDGE)
    row_scales = found.projection.abs().amax(1).clamp_min(1e-20) / 127
    trust = 1 / (1 + (HALF_TRUST_IMAGES / len(teacher)) ** 2)
    fitted, taught = FITTED_SHARE * trust, TAUGHT_SHARE * trust
    shares = torch.tensor([fitted * taught, fitted * (1 - taught), 1 - fitted])
    return ReadOut(
        layers=torch.tensor(layers, dtype=torch.int64),
        mean=found.mean,
        deviation=found.deviation,
        axes=(found.projection / row_scales[:, None]).round().to(torch.int8).contiguous(),
        row_scales=row_scales,
        centre=found.centre,
        component_scales=found.scales,
        regression=regression,
        # As long as the model's output, for classifiers that have a fixed learning rate.
        lengths=shares.sqrt() * description.output.norm(dim=1).mean(),
    )
