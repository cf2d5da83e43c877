"""Keeps adaptation from undoing what the source model knew."""

import math

import torch
from torch import Tensor

from dnc_ext.data import PixelStore
from dnc_ext.recipes.neighbors.describe import centred
from dnc_ext.recipes.neighbors.graph import nearest
from dnc_ext.training.student import Student

MOST_PAIRS = 256
SURE_RANK = 3
CLOSE_SHARE, CLOSE_RANK = 0.03, 8  # a pair is kept if it stays within either
LOWEST_FLOOR = 0.1
NEAR_FLOOR, FAR_FLOOR = 0.95, 0.6  # the highest: good training far from home breaks many pairs
FLOOR_SLOPE, FLOOR_OFFSET = 1.6, -0.1  # of the floor against the stability
STOP_MARGIN = 0.15  # mid-way, a high learning rate alone costs some agreement
SHARES = (1.0, 0.75, 0.5, 0.25, 0.0)  # of the way from the source weights to the trained ones


class Guard:
    """Watches the agreement: the share of the source model's surest pairs that stay close.

    The more stable the source's neighbours were, the more it knew, and the higher the floor.
    """

    def __init__(self, student: Student, pairs: Tensor, stability: float, far: float = 0) -> None:
        """`pairs` (pairs, 2) are positions among the student's images."""
        self.student = student
        highest = NEAR_FLOOR + (FAR_FLOOR - NEAR_FLOOR) * far
        self.floor = min(max(FLOOR_SLOPE * stability + FLOOR_OFFSET, LOWEST_FLOOR), highest)
        self.images, self.pairs = pairs.unique(return_inverse=True)
        self.weights = [weight for weight in student.model.parameters() if weight.requires_grad]
        self.source = [weight.detach().clone() for weight in self.weights]

    @property
    def active(self) -> bool:
        """Among fewer images, most pairs would be close by chance."""
        return len(self.images) > 2 * CLOSE_RANK

    def agreement(self) -> float:
        features = self.student.outputs(self.student.images.store[self.images])
        return agreement(centred(features), self.pairs)

    def step_back(self) -> tuple[float, float]:
        """Keeps the largest share of the change that holds the floor: (share, its agreement)."""
        trained = [weight.detach().clone() for weight in self.weights]
        for share in SHARES:
            self.blend(trained, share)
            if (found := self.agreement()) >= self.floor:
                break
        return share, found

    def follow(self, pixels: PixelStore, labels: Tensor) -> tuple[float, float, float]:
        """Keeps the largest of the shares that tell these images' classes apart best.

        Returns the share, its `separation`, and the source model's.
        """
        trained, found = [weight.detach().clone() for weight in self.weights], {}
        for share in SHARES:
            self.blend(trained, share)
            passes = pixels.to(self.student.device).split(self.student.images.pass_size)
            features = torch.cat([self.student.outputs(part) for part in passes])
            found[share] = separation(centred(features).cpu(), labels)
        self.blend(trained, best := max(found, key=found.__getitem__))
        return best, found[best], found[0]

    def blend(self, trained: list[Tensor], share: float) -> None:
        for weight, start, end in zip(self.weights, self.source, trained, strict=True):
            weight.detach().copy_(start.lerp(end, share))


def sure_pairs(upright: Tensor, mirrored: Tensor) -> Tensor:
    """(pairs, 2): an image and its nearest, if that one chooses it too, and a mirror agrees."""
    if (count := min(SURE_RANK, len(upright) - 1)) == 0:
        return upright.new_empty((0, 2), dtype=torch.int64)
    first, second = nearest(upright, count), nearest(mirrored, count)
    own, other = torch.arange(len(first), device=first.device), first[:, 0]
    sure = (first[other] == own[:, None]).any(1) & (second == other[:, None]).any(1)
    pairs = torch.stack([own, other], 1)[sure]
    return pairs[:: math.ceil(max(len(pairs), 1) / MOST_PAIRS)]


def agreement(vectors: Tensor, pairs: Tensor) -> float:
    """Ties count against a pair, so that collapsed features agree with nothing; NaN fails too."""
    return are_close(vectors, pairs).float().mean().item()


def are_close(vectors: Tensor, pairs: Tensor, slack: float = 0) -> Tensor:
    """(pairs,): whether the second image, with `slack` added, is among the closest to the first."""
    similarity = vectors[pairs[:, 0]] @ vectors.T
    farther = (similarity < similarity.gather(1, pairs[:, 1:]) + slack).sum(1)
    rank = len(vectors) - 1 - farther
    return rank <= max(CLOSE_RANK, CLOSE_SHARE * len(vectors))


def separation(vectors: Tensor, labels: Tensor) -> float:
    """How often an image is closer to one of its own class than to one of another.

    With a few labels this is steadier than an accuracy, since it counts every such triple.
    """
    wins = []
    for row, similarity in enumerate(vectors @ vectors.T):
        same = labels == labels[row]
        others = similarity[~same].sort().values
        same[row] = False
        if same.any():
            wins.append(torch.searchsorted(others, similarity[same]).float().mean() / len(others))
    return torch.stack(wins).mean().item()
