"""Labeled images as a classifier keeps them: features and names, and no pixels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from dnc_ext.data import Labels
from dnc_ext.inference import exposure
from dnc_ext.inference.embedded import Embedded
from dnc_ext.inference.near_copies import near_copies, units_of
from dnc_ext.inference.similarity import first_copies_after


@dataclass(frozen=True, eq=False)
class Examples:
    features: Tensor  # (N, d) on the CPU
    labels: Labels  # one for every row
    names: list[str]
    copies: Tensor  # (N,): for each row, the first that a chain of near copies links it to
    structure: Tensor  # (N,), as `structure_of` gives it
    digests: list[str]  # of each image's content; empty where that is not known

    @classmethod
    def of(cls, *sets: Embedded) -> "Examples":
        """One set after the other. Their thumbnails are decoded, to find the near copies."""
        features, labels = torch.cat([each.features for each in sets]), sets[0].images.labeling
        for each in sets[1:]:
            labels = labels.joined(each.images.labeling)
        return cls(
            features,
            labels,
            [name for each in sets for name in each.images.names],
            near_copies([each.images for each in sets], labels, features),
            torch.cat([each.structure for each in sets]),
            [digest for each in sets for digest in exposure.digests(each.images)],
        )

    @classmethod
    def bare(
        cls,
        features: Tensor,
        labels: Labels,
        names: Sequence[str] | None = None,
        copies: Tensor | None = None,
    ) -> "Examples":
        """From features alone. Near copies share a number in `copies`."""
        rows = torch.arange(count := len(features))
        named = list(map(str, range(count)) if names is None else names)
        firsts = rows if copies is None else _firsts(copies)
        return cls(features, labels, named, firsts, torch.ones(count), [""] * count)

    def __len__(self) -> int:
        return len(self.names)

    @cached_property
    def units(self) -> Tensor:
        """(N,): a number that rows share if they are held out together, as copies or as a group."""
        return units_of(self.copies, self.labels.groups)

    def take(self, rows: Sequence[int]) -> "Examples":
        index = torch.tensor(rows, dtype=torch.long)
        names, digests = ([each[row] for row in rows] for each in (self.names, self.digests))
        copies, labels = _firsts(self.copies[index]), self.labels.take(rows)
        return Examples(self.features[index], labels, names, copies, self.structure[index], digests)

    def joined(self, other: "Examples") -> "Examples":
        """These and then the `other`s. Between the two, only equal images are known as copies."""
        firsts = torch.cat([self.copies, other.copies + len(self)])
        equals = torch.cat([torch.arange(len(self)), self._equals(other)])
        return Examples(
            torch.cat([self.features, other.features]),
            self.labels.joined(other.labels),
            self.names + other.names,
            units_of(firsts, [str(row) for row in equals.tolist()]),
            torch.cat([self.structure, other.structure]),
            self.digests + other.digests,
        )

    def corrected(self, newer: "Examples") -> "Examples":
        """`joined`, but an image that both have keeps only its `newer` label."""
        newer = replace(newer, labels=newer.labels.spelled_as(self.labels.classes))
        both, equals = self.joined(newer), self._equals(newer)
        alike = first_copies_after(self.features[:0], self.features)
        outdated = torch.isin(alike, alike[equals[equals < len(self)]])
        if groups := both.labels.groups:  # a table of corrections need not repeat them
            earlier = [groups[row] for row in (*range(len(self)), *equals.tolist())]
            groups = [own or old for own, old in zip(groups, earlier, strict=True)]
            both = replace(both, labels=replace(both.labels, groups=groups))
        return both.take([*(~outdated).nonzero()[:, 0].tolist(), *range(len(self), len(both))])

    def _equals(self, other: "Examples") -> Tensor:
        """For each of the `other`s, the first row of `joined` that has its file or its features."""
        rows = {digest: row for row, digest in enumerate(self.digests) if digest}
        alike = (first_copies_after(self.features, other.features) + len(self)).tolist()
        return torch.tensor([*map(rows.get, other.digests, alike)], dtype=torch.long)


def _firsts(numbers: Tensor) -> Tensor:
    """(N,): the first row that has each row's number."""
    rows, inverse = torch.arange(len(numbers)), numbers.unique(return_inverse=True)[1]
    return rows.scatter_reduce(0, inverse, rows, "amin", include_self=False)[inverse]
