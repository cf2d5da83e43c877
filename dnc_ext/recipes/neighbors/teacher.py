"""The teacher: one vector per image, whose similarities the model's output is taught."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dnc_ext.recipes.neighbors.density import evening, rarity, sharpened, skew_of
from dnc_ext.recipes.neighbors.describe import Description, centred
from dnc_ext.recipes.neighbors.graph import Links, nearest, with_self
from dnc_ext.recipes.neighbors.metric import clustering_of, principal, refined

NEAR_ROUNDS, FAR_ROUNDS = 1, 8  # of smoothing
SKEWED_ROUNDS = 2  # at most: a common class seeps into a rare one along every link
ENLARGED_SAY = 0.8  # in the outer description: the output suffers most from small images
SAY_POWER = 12  # of a description's clustering: 6% more doubles its say


@dataclass(frozen=True)
class Teacher:
    vectors: Tensor  # (N, d), centred, of unit length
    partners: Tensor  # (N, 1 + √N): each image, and its nearest
    weights: Tensor | None = None  # (N,): each image's chance in a draw. Version 0.1 stored none
    skew: float = 0.0  # of the first teacher's images, from 0 to 1


def first_teacher(
    descriptions: Sequence[Description],
    far: float,
    outside: Sequence[Tensor] = (),
    originals: Tensor | slice = slice(None),
) -> Teacher:
    """`descriptions` are the model's at each size. `outside` holds another's, each (N, d).

    `originals` are the rows without near copies, of which a burst would pass for a rare class.
    """
    rough = _mixed(descriptions, far, outside, None)
    guess = rarity(descriptions[0].output, _links(rough))
    mixed = _mixed(descriptions, far, outside, guess)
    links = _links(mixed)
    crowds = links.smooth(mixed, FAR_ROUNDS)  # only so smooth is a common class one crowd
    weights = evening(centred(crowds, guess))
    skew = skew_of(weights, links, originals)
    rounds = min(_rounds(far), round(FAR_ROUNDS + (SKEWED_ROUNDS - FAR_ROUNDS) * skew))
    vectors = centred(links.smooth(mixed, rounds), guess)
    return replace(_with_partners(vectors, sharpened(weights, skew)), skew=skew)


def next_teacher(earlier: Teacher, description: Description, far: float) -> Teacher:
    """`earlier` keeps half of the say, so that a model cannot talk itself into its own errors."""
    weights = earlier.weights
    mixed = _mixed([description], far, (), weights)
    vectors = centred(_links(mixed).smooth(mixed, _rounds(far)), weights)
    return _with_partners(torch.cat([earlier.vectors, vectors], 1), weights)


def inner(descriptions: Sequence[Description], weights: Tensor | None = None) -> Tensor:
    return _blended([(1, principal(each.inner(), weights)) for each in descriptions])


def outer(descriptions: Sequence[Description], weights: Tensor | None = None) -> Tensor:
    says = zip((1 - ENLARGED_SAY, ENLARGED_SAY), descriptions, strict=False)  # or one size
    return _blended([(say, principal(each.outer(), weights)) for say, each in says])


def _blended(parts: Sequence[tuple[float, Tensor]]) -> Tensor:
    """Unit rows, of which each part's unit rows make up its share of the say."""
    total = sum(say for say, _ in parts)
    return torch.cat([(say / total) ** 0.5 * rows for say, rows in parts], 1)


def _mixed(
    descriptions: Sequence[Description],
    far: float,
    outside: Sequence[Tensor],
    weights: Tensor | None,
) -> Tensor:
    kinds = (far, inner), (1 - far, outer)
    own = _blended([(say, kind(descriptions, weights)) for say, kind in kinds if say])
    if outside:  # whichever clusters the images best is mostly the one that knows their classes
        parts = [own, *(principal(rows, weights) for rows in outside)]
        own = _blended(
            [(clustering_of(refined(rows, weights)) ** SAY_POWER, rows) for rows in parts]
        )
    return refined(own, weights)


def _rounds(far: float) -> int:
    return round(NEAR_ROUNDS + (FAR_ROUNDS - NEAR_ROUNDS) * far)


def _links(rows: Tensor) -> Links:
    return Links(rows, round(len(rows) ** (1 / 3)) // 2 + 1)


def _with_partners(vectors: Tensor, weights: Tensor | None) -> Teacher:
    vectors = centred(vectors, weights)
    return Teacher(vectors, with_self(nearest(vectors, round(len(vectors) ** 0.5))), weights)
