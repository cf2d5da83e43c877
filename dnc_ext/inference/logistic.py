"""Many logistic regressions on the same features, fitted together.

The folds of a cross-validation differ only in which rows they leave out, and so do the labels of a
multi-label set. Fitting them together makes each step two matrix products for all of them.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from dnc_ext.progress import Progress, progress_bar

C = 10  # scikit-learn's, for features whose mean square distance from their centre is 1
TOLERANCE = 1e-3  # of the gradient's length, as a share of the penalty's pull on the weights
MAX_STEPS = 500
MAX_VALUES = 2**22  # of logits at a time
CURVATURE = 0.1  # of the loss, summed over the classes, at a typical solution


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def fit_logistic(
    features: Tensor, labels: Tensor, classes: int, progress: Progress = False, c: float = C
) -> tuple[Tensor, Tensor]:
    """The weights (fits, classes, d) and biases (fits, classes) for `features` (N, d).

    Each row of `labels` (fits, N) is one fit, with -1 for the images that it leaves out. Every
    class weighs the same, and the features are centred and scaled by the fit's own images. A class
    without an image gets the bias -inf.
    """
    variance, centre = torch.var_mean(features, 0, correction=0)
    scale = variance.sum().sqrt().item() or 1
    rows, basis = (features - centre).div_(scale), None
    if len(rows) < rows.shape[1]:  # the same fit, in the few directions that the rows span
        basis, triangle = torch.linalg.qr(rows.T)
        rows = triangle.T
    moments = rows.T @ rows * (CURVATURE / classes * c)
    moments.diagonal().add_(1)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(moments)) * (c * len(rows))
    preconditioner = torch.block_diag(inverse, torch.tensor(classes / CURVATURE))
    rows, found = F.pad(rows, (0, 1), value=1), []
    with progress_bar("Fitting the classifier", len(labels), progress) as advance:
        for part in labels.split(1 + MAX_VALUES // (len(rows) * classes)):
            found.append(_minimised(rows, part, classes, preconditioner, c))
            advance(len(part))
    weight, bias = torch.cat(found).tensor_split([-1], 2)
    weight = (weight if basis is None else weight @ basis.T) / scale
    return weight, bias[..., 0] - weight @ centre


def _minimised(
    rows: Tensor, labels: Tensor, classes: int, preconditioner: Tensor, c: float
) -> Tensor:
    """(fits, classes, r + 1) for `rows` (N, r + 1), whose last column is ones.

    It takes nonlinear conjugate gradients (Polak and Ribière's). The logits are linear in the
    weights, so a step's length comes from the loss's slope and curvature, with no further product.
    """
    truth = (labels[:, None] == torch.arange(classes)[:, None]).float()  # (fits, classes, N)
    counts, taken = truth.sum(2, keepdim=True), truth.sum(1)
    known = (counts > 0).sum(1, keepdim=True)
    shares = (truth / (known * counts).clamp(min=1)).sum(1, keepdim=True)  # of each fit's loss
    sizes = taken.sum(1, keepdim=True).clamp(min=1)
    spread = taken @ rows.square().sum(1, keepdim=True) / sizes
    spread -= (taken @ rows / sizes).square().sum(1, keepdim=True)
    penalty = (spread.clamp(min=1e-4) / (c * sizes))[..., None].repeat(1, 1, rows.shape[1])
    penalty[..., -1] = 0  # on the bias

    def dot(a: Tensor, b: Tensor) -> Tensor:
        return (a * b).sum((1, 2), keepdim=True)

    weights = torch.zeros(len(labels), classes, rows.shape[1])
    absent = torch.where((counts > 0) | (known == 0), 0, -torch.inf)
    logits, direction, earlier = absent.expand_as(truth).clone(), weights.clone(), weights.clone()
    earlier_length = torch.ones(len(labels), 1, 1)
    for _ in range(MAX_STEPS):
        chances, pull = logits.softmax(1), penalty * weights
        gradient = (chances - truth).mul_(shares) @ rows + pull
        is_open = dot(gradient, gradient) > TOLERANCE**2 * dot(pull, pull) + 1e-13
        if not is_open.any():
            break
        scaled = gradient @ preconditioner
        length = dot(gradient, scaled)
        kept = ((length - dot(earlier, scaled)) / earlier_length).clamp_(min=0)
        direction = direction.mul_(kept).sub_(scaled)
        earlier, earlier_length = gradient, length.clamp(min=1e-30)
        change = direction @ rows.T
        spreads = (change - (chances * change).sum(1, keepdim=True)).square_()
        curvature = dot(spreads, chances.mul_(shares)) + dot(penalty * direction, direction)
        newton = -dot(gradient, direction) / curvature.clamp(min=1e-30)
        # Newton's step can overshoot, since the curvature may grow on the way. It grows at most
        # exponentially in the logits' change, and this shorter step allows for that (Bach, 2010).
        reach = (newton.abs() * spreads.amax((1, 2), keepdim=True).sqrt()).clamp(min=1e-6)
        step = is_open * newton * reach.log1p() / reach
        weights.addcmul_(step, direction)
        logits.addcmul_(step, change)
    weights[..., -1:] += absent
    return weights
