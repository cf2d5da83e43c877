"""Neighbour graphs over unit vectors. Memory grows with the links, never with all the pairs."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK_VALUES = 1 << 24  # similarities held at once: 64 MB
HUB_NEIGHBORS, HUB_DISCOUNT = 10, 0.5
TIE_BREAK = 1e-3  # in cosine, from the first row to the last
COPY_REACH = 1.5  # times the usual cosine distance between an image and its mirror
COPY_DISTANCES = (1e-4, 0.25)  # bounds for images that a mirror leaves alike, or changes wholly


def nearest(
    vectors: Tensor, count: int, discount_hubs: bool = False, break_ties: bool = False
) -> Tensor:
    """(N, count): each row's most similar other rows, the nearest first.

    A hub is close to everything, and would link all clusters. It is discounted by a share of its
    mean similarity to its own nearest. `break_ties` gives a tie to the earlier row.
    """
    discount = torch.linspace(0, TIE_BREAK, len(vectors)).to(vectors) if break_ties else None
    if discount_hubs:
        closest, _ = _search(vectors, min(HUB_NEIGHBORS, len(vectors) - 1), None)
        discount = HUB_DISCOUNT * closest.mean(1) + (0 if discount is None else discount)
    return _search(vectors, count, discount)[1]


def _search(vectors: Tensor, count: int, discount: Tensor | None) -> tuple[Tensor, Tensor]:
    rows = max(1, CHUNK_VALUES // len(vectors))
    found = []
    for start in range(0, len(vectors), rows):
        similarity = vectors[start : start + rows] @ vectors.T
        if discount is not None:
            similarity -= discount
        similarity.diagonal(start).fill_(-torch.inf)
        found.append(similarity.topk(count))
    return torch.cat([top.values for top in found]), torch.cat([top.indices for top in found])


def distinct(upright: Tensor, mirrored: Tensor) -> Tensor:
    """The rows that are left when copies and near copies of earlier ones are dropped.

    A copy is its original's neighbour under any weights, so it says nothing about a model.
    """
    limit = (COPY_REACH * (1 - (upright * mirrored).sum(1)).median()).clamp(*COPY_DISTANCES)
    rows = max(1, CHUNK_VALUES // len(upright))
    kept = np.ones(len(upright), bool)
    for start in range(0, len(upright), rows):
        close = (upright[start : start + rows] @ upright.T > 1 - limit).cpu().numpy()
        for row, copies in enumerate(close, start):
            if kept[row]:
                kept[row + 1 :] &= ~copies[row + 1 :]
    return torch.from_numpy(kept.nonzero()[0]).to(upright.device)


def with_self(neighbors: Tensor) -> Tensor:
    """(N, 1 + count): each row's own index, and then its neighbours."""
    return torch.cat([_own_index(neighbors), neighbors], 1)


def clustering(neighbors: Tensor) -> float:
    """The share of ordered pairs (j, k) of a row's neighbours in which k is a neighbour of j."""
    rows, count = neighbors.shape
    linked = neighbors[neighbors][:, :, :, None] == neighbors[:, None, None, :]
    return int(linked.sum()) / (rows * count * (count - 1))


def overlap(neighbors: Tensor, others: Tensor) -> float:
    """The share of links that two graphs have in common."""
    return int((neighbors[:, :, None] == others[:, None]).sum()) / neighbors.numel()


class Links:
    """Each row's `count` nearest, with hubs discounted. A link counts half in each direction."""

    def __init__(self, vectors: Tensor, count: int) -> None:
        self.chosen = nearest(vectors, count, discount_hubs=True)
        # The choosers of each row, as one list with offsets: a gather has no atomics to vary a sum.
        rows, order = self.chosen.flatten().sort(stable=True)
        self.choosers = order // count
        self.offsets = torch.searchsorted(rows, _own_index(self.chosen)[:, 0])

    def gather(self, values: Tensor) -> Tensor:
        """(N, d): each row's own value, plus those of the rows that it is linked to."""
        linked = F.embedding_bag(self.chosen, values, mode="sum")
        linked += F.embedding_bag(self.choosers, values, self.offsets, mode="sum")
        return values + linked / 2

    def smooth(self, vectors: Tensor, rounds: int) -> Tensor:
        """Unit rows, after gathering so many times."""
        for _ in range(rounds):
            vectors = F.normalize(self.gather(vectors))
        return vectors


def _own_index(neighbors: Tensor) -> Tensor:
    return torch.arange(len(neighbors), device=neighbors.device)[:, None]
