"""Classifier: all that turns images into classes, fitted once."""

from dataclasses import dataclass, field
from itertools import compress

import torch
from torch import Tensor

from dnc_ext.data import ImageSet
from dnc_ext.data.alike import Reference
from dnc_ext.errors import InputError, in_context, listed, warn
from dnc_ext.inference.embedded import Embedded
from dnc_ext.inference.encoder import Encoder
from dnc_ext.inference.examples import Examples
from dnc_ext.inference.familiarity import LIMIT, Familiarity
from dnc_ext.inference.feature_rows import ROWS
from dnc_ext.inference.linear_layer import LinearLayer, fit_layer
from dnc_ext.progress import Progress


@dataclass(frozen=True, eq=False)
class Predictions:
    """One entry for each image, in the images' order."""

    names: list[str]  # the path below the folder, or the index in the Dataset
    classes: list[str]  # if multi-label, those that are more likely than not, as "a|b"
    confidences: Tensor  # (N,) on the CPU: the estimated chance that the entry is right
    runners_up: list[str] = field(default_factory=list)  # the likeliest class that it did not get
    unfamiliar: Tensor = field(default_factory=Tensor)  # (N,) from 0 to 1
    chances: dict[str, Tensor] = field(default_factory=dict)  # if multi-label, each label's (N,)

    def __len__(self) -> int:
        return len(self.names)


@dataclass(frozen=True, eq=False)
class Classifier:
    """An encoder, the linear layer on its features, and the labeled features that it was fitted to.
    It needs no labeled image again, and threads may share it.
    """

    encoder: Encoder
    layer: LinearLayer
    familiarity: Familiarity
    examples: Examples
    reference: Reference  # whose spec is the encoder's

    @classmethod
    def of(cls, encoder: Encoder, support: Embedded, progress: Progress = False) -> "Classifier":
        """Fits one to labeled images, whose features came from `encoder`."""
        spec = support.images.input_spec(encoder.spec)
        reference = Reference.of(support.images, spec)
        return cls._fitted(encoder.taking(spec), Examples.of(support), reference, progress)

    @classmethod
    def _fitted(
        cls, encoder: Encoder, examples: Examples, reference: Reference, progress: Progress
    ) -> "Classifier":
        _warn_of_blanks(examples)
        features, labels, units = examples.features, examples.labels, examples.units
        layer = fit_layer(features, labels, units, progress)
        familiarity = Familiarity.fit(features, labels.strata, units, examples.structure)
        return cls(encoder, layer, familiarity, examples, reference)

    @property
    def classes(self) -> list[str]:
        return self.layer.classes

    @torch.autocast("cpu", enabled=False)
    def predictions(self, new: Embedded, *, reject: bool = False) -> Predictions:
        """For images that are encoded already."""
        parts = [self._answers(self.layer(rows)) for rows in new.features.split(ROWS)]
        given, confidences, runners_up = zip(*parts, strict=True)
        best, second = ([name for part in each for name in part] for each in (given, runners_up))
        unfamiliar = self.familiarity(new.features, new.structure)
        for row in (unfamiliar > LIMIT).nonzero()[:, 0].tolist() if reject else ():
            best[row] = ""
        chances = {}
        if self.layer.multi_label:
            chances = dict(zip(self.classes, self.layer(new.features).T, strict=True))
        names = new.images.names
        return Predictions(names, best, torch.cat(confidences), second, unfamiliar, chances)

    def _answers(self, chances: Tensor) -> tuple[list[str], Tensor, list[str]]:
        """The classes, the confidences and the runners-up, from probabilities (N, classes)."""
        if not self.layer.multi_label:
            highest, positions = chances.topk(2)
            best, second = ([self.classes[k] for k in column] for column in positions.T.tolist())
            return best, highest[:, 0], second
        given = chances > 0.5
        best = ["|".join(compress(self.classes, row)) for row in given.tolist()]
        others = chances.masked_fill(given, -1).argmax(1).masked_fill(given.all(1), -1)
        second = [[*self.classes, ""][k] for k in others.tolist()]
        return best, chances.maximum(1 - chances).prod(1), second


def support_classes(support: ImageSet) -> list[str]:
    """The classes that have an image. It refuses a set that no classifier could be fitted to."""
    with in_context("cannot use the support: "):
        labels = support.labeling.used()
    if len(set(labels.entries)) < 2:
        if labels.multi_label:
            raise InputError("the support needs images with different labels, but all are alike")
        raise InputError(f"the support needs two classes or more, but has only {labels.classes}")
    return labels.classes


def _warn_of_blanks(examples: Examples) -> None:
    """Unless they are a class of their own."""
    blank, classes = examples.structure == 0, examples.labels.strata
    if len(strays := (blank & torch.isin(classes, classes[~blank])).nonzero()[:, 0]):
        names = listed([examples.names[row] for row in strays.tolist()])
        warn(f"{names} in the support are blank, so other blank frames will get their class")
