"""Accuracies over episodes, and their statistics."""

import math
import statistics
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from dnc_ext.errors import InputError
from dnc_ext.fewshot.episodes import Episodes
from dnc_ext.fewshot.grouped import margin_over_groups


@dataclass(frozen=True, repr=False)
class Score:
    """Each episode's accuracy in percent, or in a gain its change in points."""

    accuracies: tuple[float, ...]
    episodes: Episodes = field(compare=False)
    hits: np.ndarray | None = field(default=None, compare=False)  # (episodes, ways, queries)

    @classmethod
    def of(cls, right: Tensor, episodes: Episodes) -> "Score":
        """`right` is (episodes, ways, queries): whether each query got its class."""
        hits = right.cpu().numpy().astype(np.int8)
        return cls(tuple((100 * hits.sum((1, 2)) / hits[0].size).tolist()), episodes, hits)

    @property
    def mean(self) -> float:
        return statistics.fmean(self.accuracies)

    @property
    def ci95(self) -> float:
        """Half the width of the mean's 95% interval on these very images, as papers give it."""
        return 1.96 * statistics.stdev(self.accuracies) / math.sqrt(len(self.accuracies))

    @property
    def ci95_images(self) -> float:
        """The same for other images of these classes: it counts the draw of images or groups."""
        if self.hits is None or self.episodes.labels is None:
            raise InputError("this score has only its episodes' accuracies, not each query's")
        if (groups := self.episodes.groups) is not None:
            drawn = self.episodes.support, self.episodes.query, self.episodes.labels, groups
            margin = margin_over_groups(self.hits, *(each.numpy() for each in drawn))
            return math.hypot(self.ci95, 100 * margin)
        variance = _variance_over_images(self.hits, self.episodes, self.episodes.labels.numpy())
        return math.hypot(self.ci95, 1.96 * 100 * math.sqrt(max(variance, 0)))

    def gain_over(self, baseline: "Score") -> "Score":
        """The change episode by episode. Pairing takes the episodes' own spread out of `ci95`."""
        if not self.episodes.same_as(baseline.episodes):
            raise InputError("a paired gain needs scores of the same images, shots and seed")
        pairs = zip(self.accuracies, baseline.accuracies, strict=True)
        hits = None if self.hits is None or baseline.hits is None else self.hits - baseline.hits
        return Score(tuple(after - before for after, before in pairs), self.episodes, hits)

    def __repr__(self) -> str:
        return f"Score({self.mean:.2f} ± {self.ci95:.2f}, {len(self.accuracies)} episodes)"


def _variance_over_images(hits: np.ndarray, episodes: Episodes, labels: np.ndarray) -> float:
    """Of the mean of `hits`, over other draws of each class's images.

    It is the sum of each image's squared influence: the infinitesimal jackknife. An influence is a
    sum over episodes, each with luck of its own. So a square keeps only the products of different
    episodes, in which that luck averages out.
    """
    support, query = episodes.support.numpy(), episodes.query.numpy()
    (count, _, shots), sizes = support.shape, np.bincount(labels)
    classes = labels[support[..., 0]]  # (episodes, ways)

    def sums(keys: np.ndarray, values: np.ndarray, length: int) -> np.ndarray:
        return np.bincount(keys.ravel(), np.broadcast_to(values, keys.shape).ravel(), length)

    # As a query, an image is right more or less often than the others of its class.
    visits = np.bincount(classes.ravel(), minlength=len(sizes))
    means = sums(classes, hits.mean(2), len(sizes)) / visits.clip(1)
    own = (hits - means[classes][..., None]) / hits[0].size
    first, second = (sums(query, own**power, len(labels)) for power in (1, 2))
    # In the support, it sets its episodes apart from the other episodes of its class.
    moved = own.sum((1, 2))[:, None]
    chance = shots / sizes[labels]
    inside, squared = (sums(support, moved[..., None] ** power, len(labels)) for power in (1, 2))
    whole, whole_squared = (sums(classes, moved**power, len(sizes))[labels] for power in (1, 2))
    first += inside - chance * whole
    second += (1 - 2 * chance) * squared + chance**2 * whole_squared
    second -= 2 * chance * sums(query, own * moved[..., None], len(labels))
    drawn = chance < 1  # the classes that were left out may be smaller than a support
    return float(((first**2 - second)[drawn] / (1 - chance[drawn]) ** 2).sum() / count**2)
