"""Deep subspace networks (Simon et al., 2020): the distance to the subspace of a class's shots."""

import torch
from torch import Tensor

from dnc_ext.fewshot.heads.head import Head
from dnc_ext.fewshot.heads.ridge import overlap, ridge_errors, scaled_overlap

RIDGE = 0.01
RANK_TOLERANCE = 1e-12  # relative, on squared lengths: repeated shots add no direction


class DSN(Head):
    """Compares a query with the subspace of each class's shots.

    Args:
        channels: d of the feature maps. `Head` has the shapes of a call.
        tdm: True adds TDM's channel weights; "support" or "query" adds that part alone.
        affine: As the original: flattened maps, and the subspace through the shots' mean. By
            default maps are pooled and the subspace holds the origin, so one shot is enough.

    Raises:
        InputError: A call's maps have other shapes, or too few classes or shots.

    Example:
        >>> logits = DSN(64)(support, query)  # (N, K, 64, h, w), (M, 64, h, w) → (M, N)
    """

    def __init__(self, channels: int, tdm: bool | str = False, *, affine: bool = False) -> None:
        super().__init__(channels, tdm, channels, affine=affine)
        self.affine, self.pool, self.least_shots = affine, not affine, 2 if affine else 1
        self.gamma.requires_grad_(not affine)  # the original has no temperature

    def errors(self, support: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
        prototypes = support.mean(2)[:, None]
        if not self.affine:
            return ridge_errors(self.pooled(support)[:, :, :, 0], query, RIDGE, 1), prototypes
        basis = _basis(support.flatten(-2))  # (E, N, K − 1, r·d)
        centred = (query[:, None] - prototypes.transpose(1, 2)).flatten(-2)  # (E, N, M, r·d)
        residuals = (centred - centred @ basis.mT @ basis).unflatten(-1, query.shape[-2:])
        return residuals.square_().sum(-2).transpose(1, 2), prototypes

    def logits(self, distances: Tensor, positions: int, channels: int) -> Tensor:
        return -(distances + 1e-12).sqrt() if self.affine else distances * (-self.gamma / channels)

    def auxiliary_loss(self, support: Tensor) -> Tensor:
        rows = self.pooled(self.encode(support)).flatten(-2)
        return 2 * overlap(_basis(rows)) if self.affine else scaled_overlap(rows)


def _basis(shots: Tensor) -> Tensor:
    """Orthonormal rows (…, K − 1, n) that span the centred shots (…, K, n).

    They span what the top singular vectors do, but their gradient has no pole at equal values.
    """
    spans = shots[..., 1:, :].double() - shots[..., :1, :].double()
    gram = spans @ spans.mT
    floor = RANK_TOLERANCE * gram.diagonal(0, -2, -1).amax(-1, True) + RANK_TOLERANCE**2
    factor, _ = torch.linalg.cholesky_ex(gram + floor.expand(gram.shape[:-1]).diag_embed())
    return torch.linalg.solve_triangular(factor, spans, upper=False).to(shots.dtype)
