"""Which features are alike."""

import torch
from torch import Tensor

from dnc_ext.inference.feature_rows import ROWS

SAME = 1e-4  # a relative distance: more than a batch's rounding, less than any visible change


def first_copies(features: Tensor) -> Tensor:
    """(N,): the first row that equals each row, which is itself unless it is a copy."""
    direction = torch.randn(features.shape[1], generator=torch.Generator().manual_seed(0))
    along = torch.cat([rows.double() @ direction.double() for rows in features.split(ROWS)])
    order, apart = along.argsort(stable=True), [torch.tensor([False])]  # copies become neighbours
    for before, after in zip(order[:-1].split(ROWS), order[1:].split(ROWS), strict=True):
        gaps = (features[after] - features[before]).norm(dim=1)
        apart.append(gaps > SAME * features[after].norm(dim=1))
    groups = torch.cat(apart).cumsum(0)
    firsts = order.clone().scatter_reduce_(0, groups, order, "amin", include_self=False)
    return firsts[groups][order.argsort()]


def first_copies_after(seen: Tensor, features: Tensor) -> Tensor:
    """`first_copies` of `features`, but negative for a copy of one of the `seen` rows."""
    return first_copies(torch.cat([seen, features]))[len(seen) :] - len(seen)
