"""Neighbour graphs over unit vectors."""

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK_VALUES = 1 << 24  # similarities held at once: 64 MB


def nearest(vectors: Tensor, count: int, bonus: Tensor | float = 0) -> Tensor:
    """(N, count): each row's most similar other rows, the nearest first.

    A `bonus` (N,) is added to every similarity to that row.
    """
    rows, found = max(1, CHUNK_VALUES // len(vectors)), []
    for start in range(0, len(vectors), rows):
        similarity = (vectors[start : start + rows] @ vectors.T).add_(bonus)
        similarity.diagonal(start).fill_(-torch.inf)
        found.append(similarity.topk(count).indices)
    return torch.cat(found)


def with_self(neighbors: Tensor) -> Tensor:
    """(N, 1 + count): each row's own index, and then its neighbours."""
    return torch.cat([torch.arange(len(neighbors))[:, None], neighbors], 1)


def clustering(neighbors: Tensor) -> float:
    """The clustering coefficient: how often one of a row's neighbours is a neighbour of another."""
    rows, count = neighbors.shape
    links = torch.zeros(rows, rows, dtype=torch.bool).scatter_(1, neighbors, True)
    linked = links[neighbors[:, :, None], neighbors[:, None, :]]
    return int(linked.sum()) / (rows * count * (count - 1))


def smoothed(vectors: Tensor, neighbors: Tensor, rounds: int) -> Tensor:
    """Unit rows, after adding each row's linked rows to it so many times. A link counts half in
    each direction."""
    choosers = torch.arange(len(neighbors)).repeat_interleave(neighbors.shape[1])
    for _ in range(rounds):
        linked = F.embedding_bag(neighbors, vectors, mode="sum")
        linked.index_add_(0, neighbors.flatten(), vectors[choosers])
        vectors = F.normalize(vectors + linked / 2)
    return vectors
