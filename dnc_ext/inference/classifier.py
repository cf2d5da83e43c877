"""Classifier: all that turns images into classes, fitted once."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from dnc_ext import archive, models
from dnc_ext.adapt.adapter import adapter_or_source
from dnc_ext.adapt.source_model import with_adapter
from dnc_ext.data import Images, ImageSet, Labels, as_image_set, as_labeled, load_images
from dnc_ext.data.alike import Reference
from dnc_ext.data.scenes.footprint import Footprint
from dnc_ext.devices import choose_device
from dnc_ext.errors import InputError, in_context, listed, warn
from dnc_ext.files import StrPath
from dnc_ext.inference.classifier_file import Stored, read_classifier
from dnc_ext.inference.embedded import Embedded, embed_each, embed_sets
from dnc_ext.inference.encoder import Encoder
from dnc_ext.inference.examples import Examples
from dnc_ext.inference.familiarity import LIMIT, Familiarity
from dnc_ext.inference.feature_rows import ROWS
from dnc_ext.inference.linear_layer import LinearLayer, fit_layer
from dnc_ext.progress import Progress

OneOrMore = Images | StrPath | Image.Image | np.ndarray | Tensor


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
    It needs no labeled image again, and threads may share it. `fit` and `load` make one.

    Example:
        >>> classifier = Classifier.load("leaves.safetensors")
        >>> classifier.predict("leaf.jpg").classes
    """

    encoder: Encoder
    layer: LinearLayer
    familiarity: Familiarity
    examples: Examples
    reference: Reference  # whose spec is the encoder's
    footprint: Footprint = field(default_factory=Footprint)

    @classmethod
    def fit(
        cls,
        model: nn.Module,
        support: Images,
        *,
        size: int | None = None,
        precision: str = "float32",
        cache: StrPath | None = None,
        progress: Progress = True,
    ) -> "Classifier":
        """The classifier of `predict`, to keep. The model's weights must not change afterwards.

        Args:
            model, support, size, precision, cache, progress: As for `predict`.

        Raises:
            InputError: The support lacks labels, or an image cannot be read.

        Example:
            >>> Classifier.fit(model, load_images("labeled")).save("leaves.safetensors")
        """
        support_classes(support := as_image_set(support))  # refuses it before the long work
        encoder = Encoder(model, models.input_spec_of(model, size), precision, cache=cache)
        (known,) = embed_sets(encoder, support, progress=progress)
        return cls.of(encoder, known, progress).for_maps(support)

    @classmethod
    def load(
        cls,
        path: StrPath,
        *,
        model: nn.Module | StrPath | None = None,
        weights: StrPath | None = None,
        device: str | torch.device = "cpu",
        precision: str = "float32",
    ) -> "Classifier":
        """From a file of `dnc fit` or of `save`.

        Args:
            model, weights: As for `load_model`, if the source model is not where the file says. A
                module of your own is made into the adapted one, in place.
            device: Where the model runs; or "auto", for a GPU if there is one.
            precision: As for `embed`.

        Raises:
            InputError: The file is damaged or newer, or was made for other weights.

        Example:
            >>> classifier = Classifier.load("leaves.safetensors")
        """
        stored = read_classifier(path := Path(path).expanduser())
        adapted = with_adapter(path, model, weights)
        models.record_input_spec(adapted, models.input_spec_of(adapted, stored.reference.spec.size))
        adapted.to(choose_device(str(device)))
        return cls.restored(Encoder(adapted, precision=precision), stored)

    @property
    def classes(self) -> list[str]:
        return self.layer.classes

    def predict(
        self, images: OneOrMore, *, reject: bool = False, progress: Progress = False
    ) -> Predictions:
        """Classifies one image or many, and returns what the function `predict` does.

        Args:
            images: A file or a folder, a PIL image, an array or a tensor; a list or a stack of such
                images; or an image set.
            reject, progress: As for `predict`.

        Raises:
            InputError: An image cannot be read.

        Example:
            >>> classifier.predict([Image.open("a.jpg"), "b.jpg"]).confidences
        """
        if isinstance(images, str | os.PathLike) and Path(images).expanduser().is_dir():
            images = load_images(images)
        many: Any = [images] if _is_one(images) else images
        if isinstance(many, list | tuple | np.ndarray | Iterator):
            many = [*many] if self.reference.spec.range else [*map(_in_eight_bits, many)]
        return self.predictions(self.embedded(as_image_set(many), False, progress), reject=reject)

    def grown(self, support: Images, *, progress: Progress = True) -> "Classifier":
        """A new classifier that has learnt these labeled images too. They may bring new classes.
        An image that it knows already, under whatever name, gets its new label.

        Args:
            support, progress: As for `predict`, but one class is enough.

        Raises:
            InputError: The images have no labels, or one cannot be read.

        Example:
            >>> classifier.grown(load_images("more")).save("newer.safetensors")
        """
        return self.joined(self.embedded(as_labeled(support), False, progress), progress)

    def save(self, path: StrPath) -> None:
        """Writes one file, atomically. `load_model` and --adapter also take it, as an adapter.

        Raises:
            DncError: The file cannot be written. Any earlier one is then as it was.

        Example:
            >>> classifier.save("leaves.safetensors")
        """
        stored = Stored(*(getattr(self, name) for name in Stored._fields))
        adapter = adapter_or_source(self.encoder.model)
        archive.write(Path(path).expanduser(), adapter.as_part(), stored.as_part())

    # The steps of those calls, for commands that take them one at a time.

    @classmethod
    def of(cls, encoder: Encoder, support: Embedded, progress: Progress = False) -> "Classifier":
        """Fits one to labeled images, whose features came from `encoder`."""
        spec, examples = support.images.input_spec(encoder.spec), Examples.of(support)
        reference = Reference.of(support.images, spec)
        return cls(encoder.taking(spec), *_learnt(examples, progress), reference)

    @classmethod
    def restored(cls, encoder: Encoder, stored: Stored) -> "Classifier":
        """`encoder` has the model of the file from which `stored` came."""
        return cls(encoder.taking(stored.reference.spec), *stored)

    def for_maps(self, support: ImageSet) -> "Classifier":
        """With the footprint of the labeled images, which a map cannot look up later."""
        return replace(self, footprint=Footprint.of(support))

    def joined(self, more: Embedded, progress: Progress = False) -> "Classifier":
        """`grown`, for images that are encoded already."""
        newer = Examples.of(more)
        layer, familiarity, examples = _learnt(self.examples.corrected(newer), progress)
        if examples.labels.multi_label and (new := sorted({*layer.classes} - {*self.classes})):
            warn(f"the images that were labeled earlier count as not having {listed(new)}")
        return replace(self, layer=layer, familiarity=familiarity, examples=examples)

    def embedded(self, images: ImageSet, skip_bad: bool, progress: Progress) -> Embedded:
        """The features of other images, which are read as the labeled ones were."""
        return embed_each(self.encoder, [self.reference.applied(images)], skip_bad, progress)[0]

    def predictions(self, new: Embedded, *, reject: bool = False) -> Predictions:
        """`predict`, for images that are encoded already."""
        with torch.autocast("cpu", enabled=False):
            parts = [self._answers(self.layer(rows)) for rows in new.features.split(ROWS)]
            each = self.layer(new.features).T if self.layer.multi_label else ()
        given, confidences, runners_up = zip(*parts, strict=True)
        best, second = ([name for part in own for name in part] for own in (given, runners_up))
        unfamiliar = self.familiarity(new.features, new.structure)
        for row in (unfamiliar > LIMIT).nonzero()[:, 0].tolist() if reject else ():
            best[row] = ""
        names, chances = new.images.names, dict(zip(self.classes, each, strict=False))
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
        labels = support.labeling
    return _usable(labels).classes


def _usable(labels: Labels) -> Labels:
    if len(set((labels := labels.used()).entries)) < 2:
        if labels.multi_label:
            raise InputError("the support needs images with different labels, but all are alike")
        raise InputError(f"the support needs two classes or more, but has only {labels.classes}")
    return labels


def _learnt(examples: Examples, progress: Progress) -> tuple[LinearLayer, Familiarity, Examples]:
    """The examples come back with the classes of the layer."""
    _warn_of_blanks(examples := replace(examples, labels=_usable(examples.labels)))
    features, labels, units = examples.features, examples.labels, examples.units
    layer = fit_layer(features, labels, units, progress)
    return layer, Familiarity.fit(features, labels.strata, units, examples.structure), examples


def _is_one(images: Any) -> bool:
    if isinstance(images, np.ndarray | Tensor):
        return images.ndim < 4
    return isinstance(images, str | bytes | os.PathLike | Image.Image)


def _in_eight_bits(image: Any) -> Any:
    """Whole numbers up to 255, as `np.float32(picture)` has, are a picture's own levels. Taken for
    a deep image's, they would be stretched. Floats up to 1 are read rightly as they are."""
    if not (isinstance(image, np.ndarray) and image.dtype.kind in "if" and image.size):
        return image
    is_picture = image.min() >= 0 and 1 < image.max() <= 255 and not (image % 1).any()
    return image.astype(np.uint8) if is_picture else image


def _warn_of_blanks(examples: Examples) -> None:
    """Unless they are a class of their own."""
    blank, classes = examples.structure == 0, examples.labels.strata
    if len(strays := (blank & torch.isin(classes, classes[~blank])).nonzero()[:, 0]):
        names = listed([examples.names[row] for row in strays.tolist()])
        warn(f"{names} in the support are blank, so other blank frames will get their class")
