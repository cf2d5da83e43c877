"""Few-shot episodes: those that score, as the cross-domain benchmark draws them, and an epoch
of those that train.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dnc_ext.errors import InputError, listed, warn
from dnc_ext.fewshot.grouped import can_part, draw_apart
from dnc_ext.settings import EPISODES, SEED, between

MAX_SEED = 2**32 - 1
MAX_SUPPORT = 500  # the probe's time and memory grow with the square of ways · shots


@dataclass(frozen=True, eq=False)
class Episodes:
    """Positions in an image set. An image's label in its episode is its index along `ways`."""

    support: Tensor  # (episodes, ways, shots)
    query: Tensor  # (episodes, ways, queries)
    seed: int
    labels: Tensor | None = None  # (N,), of the set that they were drawn from
    groups: Tensor | None = None  # (N,), likewise

    def same_as(self, other: "Episodes") -> bool:
        return self.support.equal(other.support) and self.query.equal(other.query)


def sample_episodes(
    labels: Tensor,
    classes: Sequence[str],
    shots: int,
    *,
    ways: int = 5,
    queries: int = 15,
    episodes: int = 600,
    seed: int = 0,
    among: Sequence[int] | None = None,
    groups: Tensor | None = None,
) -> Episodes:
    """Draws episodes. No image occurs twice in one.

    Args:
        labels, classes: An image set's: (N,) positions, in a list of names.
        shots, ways, queries, episodes, seed: As for `evaluate`.
        among: The positions in `classes` to draw from. By default, all.
        groups: (N,) numbers from 0. An episode's support and queries then share none.

    Returns:
        Positions among the images: `support` (episodes, ways, shots) and `query`, likewise.

    Raises:
        InputError: There are too few classes, or one has too few images.

    Example:
        >>> episodes = sample_episodes(images.labels, images.classes, shots=1)
    """
    _check_settings(shots, ways, queries, episodes, seed)
    counts = np.bincount(labels.numpy(), minlength=len(classes))
    members = np.split(np.argsort(labels.numpy(), kind="stable"), counts.cumsum()[:-1])
    kept = list(range(len(classes)) if among is None else among)
    _check_classes([classes[label] for label in kept], counts[kept], ways, shots, queries)

    drawn = np.empty((episodes, ways, shots + queries), np.int64)
    random = np.random.RandomState(seed)
    for episode, own_seed in enumerate(random.randint(MAX_SEED, size=episodes, dtype=np.int64)):
        random.seed(own_seed)  # far quicker than a new RandomState
        chosen = random.permutation(kept)[:ways]
        if groups is None:
            for way, label in enumerate(chosen):
                # What choice(replace=False) does, without its overhead.
                drawn[episode, way] = random.permutation(members[label])[: shots + queries]
            continue
        apart = draw_apart([members[k] for k in chosen], groups.numpy(), shots, queries, random)
        if apart is None:
            raise InputError(
                f"{listed([classes[k] for k in chosen])} have too few groups for {shots} support "
                f"images each from some, and {queries} queries from others"
            )
        drawn[episode] = apart
    support, query = torch.from_numpy(drawn).split([shots, queries], dim=2)
    return Episodes(support, query, seed, labels, groups)


def large_classes(labels: Tensor, classes: Sequence[str], needed: int, ways: int) -> list[int]:
    """The classes with `needed` images, after a warning that names the others.

    If fewer than `ways` are left, all of them: `sample_episodes` then says what is missing.
    """
    counts = labels.bincount(minlength=len(classes)).tolist()
    large = [label for label, count in enumerate(counts) if count >= needed]
    if len(large) < ways:
        return list(range(len(classes)))
    if rare := [f"'{classes[k]}' ({count})" for k, count in enumerate(counts) if count < needed]:
        warn(f"an episode needs {needed} images of a class, which leaves out {listed(rare)}")
    return large


def usable_classes(
    labels: Tensor,
    classes: Sequence[str],
    groups: Tensor | None,
    shots: int,
    queries: int,
    ways: int,
) -> list[int]:
    """Of the `large_classes`, likewise, those whose groups can give a support and other queries."""
    large = large_classes(labels, classes, shots + queries, ways)
    if groups is None:
        return large
    usable = [k for k in large if can_part(groups[labels == k].numpy(), shots, queries)]
    if len(usable) < ways:
        return large
    if others := [f"'{classes[k]}'" for k in sorted({*large} - {*usable})]:
        warn(f"an episode's support and queries share no group, which leaves out {listed(others)}")
    return usable


def draw_epoch(labels: np.ndarray, ways: int, images: int, rng: np.random.Generator) -> np.ndarray:
    """Positions (episodes, ways, images), none of them twice.

    An episode draws its classes in proportion to their unused images. A class retires once it has
    too few, and the epoch ends when too few classes remain.
    """
    shuffled = rng.permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    unused = np.bincount(labels)
    starts, episodes = unused.cumsum() - unused, []
    while len(open_classes := np.flatnonzero(unused >= images)) >= ways:
        # The first arrivals of exponential clocks are a weighted draw without replacement.
        arrivals = rng.exponential(size=len(open_classes)) / unused[open_classes]
        chosen = open_classes[arrivals.argsort()[:ways]]
        unused[chosen] -= images
        episodes.append(starts[chosen] + unused[chosen])
    return by_class[np.array(episodes, np.int64).reshape(-1, ways, 1) + np.arange(images)]


def _check_settings(shots: int, ways: int, queries: int, episodes: int, seed: int) -> None:
    between(1).require("shots", shots)
    between(2).require("ways", ways)
    between(1).require("queries", queries)
    EPISODES.require("episodes", episodes)  # one gives no interval
    SEED.require("seed", seed)
    if ways * shots > MAX_SUPPORT:
        raise InputError(
            f"{ways} ways of {shots} shots are past the limit of {MAX_SUPPORT} support images"
        )


def _check_classes(
    classes: Sequence[str], counts: np.ndarray, ways: int, shots: int, queries: int
) -> None:
    if len(classes) < ways:
        raise InputError(
            f"{ways}-way episodes need {ways} classes, but there are {len(classes)}: "
            + ", ".join(classes)
        )
    needed = shots + queries
    if too_small := int((counts < needed).sum()):
        smallest = int(counts.argmin())
        others = f"; {too_small} of the {len(classes)} classes are too small" * (too_small > 1)
        raise InputError(
            f"class '{classes[smallest]}' has {counts[smallest]} labeled images, but an episode "
            f"needs {needed} ({shots} support and {queries} query){others}"
        )
