"""The linear layer of a map: fitted to the labeled pixels, and adapted to unlabeled ones."""

from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from scipy.spatial import KDTree
from torch import Tensor

from dnc_ext.data.scenes.labeled_pixels import LabeledPixels
from dnc_ext.inference.folds import cells_of, folds_of, units_per_class
from dnc_ext.inference.intervals import (
    CROSS_VALIDATED,
    Answers,
    ClassRates,
    Rate,
    class_rates,
    overall_rates,
)
from dnc_ext.inference.linear_layer import (
    FOLDS,
    SHARPNESSES,
    USUAL_SHARPNESS,
    LinearLayer,
    sharpness_costs,
)
from dnc_ext.inference.logistic import fit_logistic

# docs/results.md says how these were chosen.
C = 2  # a label at an edge is often wrong, so the penalty is stronger than for whole images
ROUNDS, RIDGE, OWN_SAY = 2, 0.3, 4  # of self-training
PRIOR_SAY = 1.0
BUFFER = 16  # pixels around a held-out label, in which the others are left out too


@dataclass(frozen=True)
class HeldOut:
    """How the labels fared while each was left out of the fit. Counts are of units."""

    unit: str  # "shape", "place" or "image"
    balanced_accuracy: Rate | None  # None if no class has two units that lie apart
    classes: list[ClassRates]


@torch.autocast("cpu", enabled=False)
def learn(features: Tensor, marks: LabeledPixels, unlabeled: Tensor) -> tuple[LinearLayer, HeldOut]:
    """`features` (N, d) are those of the `marks`, and `unlabeled` (M, d) of random pixels."""
    truth, classes = torch.from_numpy(marks.labels), len(marks.classes)
    units = torch.from_numpy(marks.units).unique(return_inverse=True)[1]
    counts, folds = units_per_class(truth, units), folds_of(truth, units, FOLDS)
    testable = torch.isin(units, units[counts[truth] > 1])
    held = (folds == folds[testable].unique()[:, None]) & testable  # (folds, N)
    fits = [truth.masked_fill(_near(marks.places, each), -1) for each in held]
    weights, biases = fit_logistic(features, torch.stack([*fits, truth]), classes, c=C)
    weights, biases = _adapted(USUAL_SHARPNESS * weights, USUAL_SHARPNESS * biases, unlabeled)

    logits, tested = torch.zeros(len(truth), classes), torch.zeros(len(truth), dtype=torch.bool)
    for rows, fit, weight, bias in zip(held, fits, weights, biases, strict=False):
        if len(known := fit[fit >= 0].unique()) > 1:
            rows = rows & torch.isin(truth, known)
            logits[rows], tested[rows] = F.linear(features[rows], weight, bias), True
    cells = cells_of(truth, units)
    margins = (logits - logits.gather(1, truth[:, None])).T / USUAL_SHARPNESS
    costs = sharpness_costs(margins, 0, 1 / cells.bincount()[cells])
    factor = SHARPNESSES[costs.argmin()] / USUAL_SHARPNESS
    layer = LinearLayer(marks.classes, factor * weights[-1], factor * biases[-1])

    right, guesses, own = (each[tested].numpy() for each in (truth, logits.argmax(1), units))
    answers = Answers(right, guesses, own, CROSS_VALIDATED)
    rates = class_rates(marks.classes, counts.tolist(), answers)
    balanced = overall_rates(classes, answers)[1] if tested.any() else None
    in_units = [
        replace(each, tested=len(np.unique(own[right == k]))) for k, each in enumerate(rates)
    ]
    return layer, HeldOut(marks.unit, balanced, in_units)


def _near(places: np.ndarray, held: Tensor) -> Tensor:
    """(N,): the `held` pixels, and those of the same image within `BUFFER` of one."""
    points = places * (2 * BUFFER, 1, 1)
    distances, _ = KDTree(points[held.numpy()]).query(points, distance_upper_bound=BUFFER + 0.5)
    return torch.from_numpy(np.isfinite(distances))


def _adapted(weights: Tensor, biases: Tensor, unlabeled: Tensor) -> tuple[Tensor, Tensor]:
    """Several layers, (fits, classes, d) and (fits, classes), after they have seen the scene.

    A few labels show one part of each class. Ridge regression on the layer's own confident answers
    finds what the rest of that class has in common, and joins the layer. And since the fit took all
    classes for equally common, each then gets its share of the scene as a prior.
    """
    centre = unlabeled.mean(0)
    rows = unlabeled - centre
    moments = rows.T @ rows / len(rows)
    moments.diagonal().add_(RIDGE * moments.diagonal().mean() + 1e-9)
    factor = torch.linalg.cholesky(moments)
    first, more = unlabeled @ weights.mT + biases[:, None], torch.zeros_like(weights.mT)
    for _ in range(ROUNDS):
        answers = (2 * (first + rows @ more)).softmax(2)
        more = OWN_SAY * torch.stack(
            [torch.cholesky_solve(rows.T @ each / len(rows), factor) for each in answers]
        )
    shares = (first + rows @ more).softmax(2).mean(1).clamp_min(1 / len(rows))
    return weights + more.mT, biases - centre @ more + PRIOR_SAY * shares.log()
