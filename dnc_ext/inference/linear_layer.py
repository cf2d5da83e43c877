"""A classifier's linear layer: fitting it to features, cross-validating it and calibrating it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dnc_ext.data import Labels
from dnc_ext.inference.feature_rows import ROWS
from dnc_ext.inference.folds import cells_of, folds_of, units_per_class
from dnc_ext.inference.logistic import MAX_VALUES, fit_logistic
from dnc_ext.progress import Progress

FOLDS = 5
# The factor on the logits is log-normal before any image is held out. docs/results.md has
# the measurement.
USUAL_SHARPNESS, SHARPNESS_SPREAD = 2.0, 0.3
SHARPNESSES = USUAL_SHARPNESS * 2 ** torch.linspace(-4, 2, 61)
ODDS_SHARES, ODDS_SPREAD = torch.linspace(0, 1, 5), 0.5  # a half-normal share; see `_of_several`


@dataclass(frozen=True, eq=False)
class LinearLayer:
    """It works on the features as they are, so that any runtime can hold it."""

    classes: list[str]
    weight: Tensor  # (classes, d)
    bias: Tensor
    multi_label: bool = False

    def __call__(self, features: Tensor) -> Tensor:
        """(N, d) → (N, classes) probabilities. They add up to 1, unless `multi_label`."""
        logits = F.linear(features, self.weight, self.bias)
        return logits.sigmoid() if self.multi_label else logits.softmax(1)

    def best(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's greatest probability, and its position in `classes`."""
        with torch.autocast("cpu", enabled=False):
            found = [self(rows.cpu()).max(1) for rows in features.split(ROWS)]
        return torch.cat([f.values for f in found]), torch.cat([f.indices for f in found])

    @torch.autocast("cpu", enabled=False)
    def doubt(self, features: Tensor) -> Tensor:
        """(N,): 1 where the two best classes tie, or a label's yes and no; 0 where it is sure."""

        def margins(chances: Tensor) -> Tensor:
            if self.multi_label:
                return (2 * chances - 1).abs().amin(1)
            return -chances.topk(2).values.diff()[:, 0]

        return 1 - torch.cat([margins(self(rows)) for rows in features.split(ROWS)])


class CrossValidation(NamedTuple):
    layer: LinearLayer  # fitted to all the images
    logits: Tensor  # (N, classes), each from a fit to the other folds, calibrated as `layer` is
    # Which logits are a fair test: (N,) the images whose fit knew their class; or if multi-label,
    # (classes,) the labels that two units have and two lack.
    tested: Tensor


def fit_layer(
    features: Tensor, labels: Labels, units: Tensor | None = None, progress: Progress = False
) -> LinearLayer:
    """A logistic regression on `features` (N, d), scaled so that its probabilities suit images that
    it was not fitted to. Images of one of the `units` (N,) are held out together for that.

    It has the classes that some image has: at least two, or one if the labels are multi-label.
    """
    return cross_validate(features, labels, units, FOLDS, progress, by_rank=True).layer


@torch.autocast("cpu", enabled=False)
def cross_validate(
    features: Tensor,
    labels: Labels,
    units: Tensor | None,
    count: int,
    progress: Progress = False,
    by_rank: bool = False,
) -> CrossValidation:
    """`fit_layer` by `count` folds, with what each image got while it was held out."""
    labels, units = labels.used(), torch.arange(len(labels)) if units is None else units
    folds = folds_of(labels.strata, units, count, by_rank)
    fit = _of_several if labels.multi_label else _of_one
    return fit(features, labels, units, folds, progress)


def _of_one(
    features: Tensor, labels: Labels, units: Tensor, folds: Tensor, progress: Progress
) -> CrossValidation:
    """Every class counts the same, however many labels it has."""
    truth, classes = labels.indices, len(labels.classes)
    counts = units_per_class(truth, units)
    # A unit stays in every fit if no other has any of its classes.
    testable = torch.isin(units, units[counts[truth] > 1])
    held = (folds == folds[testable].unique()[:, None]) & testable  # (folds, N)
    fits = torch.cat([truth.masked_fill(held, -1), truth[None]])
    weights, biases = fit_logistic(features, fits, classes, progress)
    logits = _held_out(features, held, weights[:-1], biases[:-1])
    known = logits.isfinite()
    tested = testable & known.gather(1, truth[:, None])[:, 0] & (known.sum(1) > 1)
    logits[~tested] = 0
    # A unit's images of one class count as one.
    cells, total = cells_of(truth, units), int(counts.sum())
    shares = total / (classes * counts[truth]).clamp(min=total) / cells.bincount()[cells]
    costs = sharpness_costs(logits.T - logits.gather(1, truth[:, None]).T, 0, shares)
    sharpness = SHARPNESSES[costs.argmin()]
    layer = LinearLayer(labels.classes, sharpness * weights[-1], sharpness * biases[-1])
    return CrossValidation(layer, sharpness * logits, tested)


def _of_several(
    features: Tensor, labels: Labels, units: Tensor, folds: Tensor, progress: Progress
) -> CrossValidation:
    """One regression for each label, in which yes and no weigh the same.

    With many labeled images, adding the label's log odds turns its logit into a probability's. With
    few, the fit leans against a rare label already. So the held-out images choose a share of them.
    """
    truth, classes = labels.matrix, len(labels.classes)
    held = folds == folds.unique()[:, None]
    fits = torch.cat([truth.T.long().masked_fill(held[:, None], -1), truth.T[None].long()])
    weights, biases = fit_logistic(features, fits.flatten(0, 1), 2, progress)
    weights, biases = (each.unflatten(0, (-1, classes)) for each in _as_yes(weights, biases))
    logits = _held_out(features, held, weights[:-1], biases[:-1])
    units = units.unique(return_inverse=True)[1]
    yes, no = (
        torch.zeros(int(units.max()) + 1, classes).index_add_(0, units, each.float()).gt(0).sum(0)
        for each in (truth, ~truth)
    )
    odds, tested = ((yes + 0.5) / (no + 0.5)).log(), (yes > 1) & (no > 1)
    against, counted = 1 - 2 * truth.float(), tested & logits.isfinite()
    margins, offsets = (
        F.pad((against * each)[counted][None], (0, 0, 0, 1)) for each in (logits, odds)
    )
    shares = (counted / units.bincount()[units, None])[counted]
    costs = torch.stack(
        [sharpness_costs(margins, share * offsets, shares) for share in ODDS_SHARES]
    )
    costs += (ODDS_SHARES[:, None] / ODDS_SPREAD).square() / 2
    row, column = divmod(int(costs.argmin()), len(SHARPNESSES))
    sharpness, shift = SHARPNESSES[column], ODDS_SHARES[row] * odds
    bias = (sharpness * biases[-1] + shift).where(no > 0, odds)  # all images may have a label
    layer = LinearLayer(labels.classes, sharpness * weights[-1], bias, multi_label=True)
    return CrossValidation(layer, sharpness * logits + shift, tested)


def _as_yes(weights: Tensor, biases: Tensor) -> tuple[Tensor, Tensor]:
    """Of fits with the classes no and yes, the logit of yes."""
    return weights[:, 1] - weights[:, 0], biases[:, 1] - biases[:, 0]


def _held_out(features: Tensor, held: Tensor, weights: Tensor, biases: Tensor) -> Tensor:
    logits = torch.zeros(len(features), weights.shape[1])
    for rows, weight, bias in zip(held, weights, biases, strict=True):
        logits[rows] = F.linear(features[rows], weight, bias)
    return logits


def sharpness_costs(margins: Tensor, offsets: Tensor | float, shares: Tensor) -> Tensor:
    """How improbable each of `SHARPNESSES` is, given N held-out answers that weigh `shares`.

    `margins` (choices, N) is how far each choice's logit lies above the true one's, and `offsets`
    a further margin that is not scaled.
    """
    factors = SHARPNESSES[:, None, None].split(1 + MAX_VALUES // (1 + margins.numel()))
    losses = torch.cat([(part * margins + offsets).logsumexp(1) @ shares for part in factors])
    prior = (SHARPNESSES / USUAL_SHARPNESS).log().square() / (2 * SHARPNESS_SPREAD**2)
    return losses + prior
