"""Training many linear probes by SGD, all in one launch. csrc/probe.h has the idea."""

from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass

import torch
from torch import Tensor

from dnc_ext.ops import native


@dataclass(frozen=True)
class Sgd:
    """torch.optim.SGD on the mean cross-entropy of a batch. The defaults are the paper's probe."""

    batch: int = 4
    rate: float = 0.01
    momentum: float = 0.9
    dampening: float = 0.9
    decay: float = 0.01


def train_probes(rows: Tensor, labels: Tensor, weights: Tensor, order: Tensor, sgd: Sgd) -> Tensor:
    """The probes' weights after training, as `train_probes_reference` gives them.

    rows (episodes, n, d) float32, with a column of ones if the probes are to have a bias;
    labels (n,) int64; weights (episodes, ways, d), the initial ones;
    order (episodes, epochs, n) int64, each epoch's permutation of the rows.
    """
    if not native.available(rows.device):
        return train_probes_reference(rows, labels, weights, order, sgd)
    batch, *rates = astuple(sgd)
    return _kernel(rows, labels, weights, order, batch, rates)


@torch.library.custom_op("dnc_ext::train_probes", mutates_args=())
def _kernel(
    rows: Tensor, labels: Tensor, weights: Tensor, order: Tensor, batch: int, rates: Sequence[float]
) -> Tensor:
    dual, scale = rows.new_empty(*rows.shape[:2], weights.shape[1]), rows.new_empty(len(rows), 1, 1)
    native.launch(
        "train_probes",
        gram=(rows @ rows.mT).contiguous(),
        initial_logits=(rows @ weights.mT).contiguous(),
        labels=labels.contiguous(),
        order=order.contiguous(),
        dual=dual,
        scale=scale,
        velocity=torch.empty_like(dual) if native.backend(rows.device) == "cuda" else None,
        **asdict(Sgd(batch, *rates)),
    )
    return (scale * weights).baddbmm_(dual.mT, rows)


_kernel.register_fake(lambda rows, labels, weights, *rest: torch.empty_like(weights))


def train_probes_reference(
    rows: Tensor, labels: Tensor, weights: Tensor, order: Tensor, sgd: Sgd
) -> Tensor:
    episodes = torch.arange(len(rows), device=rows.device)[:, None]
    targets = torch.eye(weights.shape[1], dtype=rows.dtype, device=rows.device)[labels]
    weights, velocity = weights.clone(), torch.zeros_like(weights)
    intake = 1.0  # torch does not dampen the first step
    for permutation in order.unbind(1):
        for members in permutation.split(sgd.batch, dim=1):
            batch = rows[episodes, members]
            errors = ((batch @ weights.mT).softmax(-1) - targets[members]) / members.shape[1]
            gradient = torch.baddbmm(weights, errors.mT, batch, beta=sgd.decay)
            velocity.mul_(sgd.momentum).add_(gradient, alpha=intake)
            weights.sub_(velocity, alpha=sgd.rate)
            intake = 1 - sgd.dampening
    return weights
