"""Classes for new images, from a few labeled ones."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dnc_ext.data import Images, ImageSet, as_image_set
from dnc_ext.errors import InputError
from dnc_ext.inference.classifiers import logistic_weights
from dnc_ext.inference.embedding import embed
from dnc_ext.progress import progress_bar

C = 10  # scikit-learn's, for features whose mean square distance from their centre is 1
FOLDS = 5
# The factor on the logits is log-normal before any image is held out. docs/results.md has
# the measurement.
USUAL_SHARPNESS, SHARPNESS_SPREAD = 2.0, 0.3
SHARPNESSES = USUAL_SHARPNESS * 2 ** torch.linspace(-4, 2, 61)
ROWS = 4096  # classified at a time


@dataclass(frozen=True, eq=False)
class Predictions:
    """One entry for each image, in the images' order."""

    names: list[str]  # the path below the folder, or the index in the Dataset
    classes: list[str]
    confidences: Tensor  # (N,) on the CPU: the estimated chance that the class is right

    def __len__(self) -> int:
        return len(self.names)


@dataclass(frozen=True, eq=False)
class Classifier:
    """One linear layer on the features as they are, so that any runtime can hold it."""

    classes: list[str]
    weight: Tensor  # (classes, d)
    bias: Tensor

    @torch.autocast("cpu", enabled=False)
    def best(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's greatest probability, and its position in `classes`."""
        found = [
            F.linear(rows.cpu(), self.weight, self.bias).softmax(1).max(1)
            for rows in features.split(ROWS)
        ]
        return torch.cat([f.values for f in found]), torch.cat([f.indices for f in found])


def predict(
    model: nn.Module,
    support: Images,
    images: Images,
    *,
    size: int | None = None,
    precision: str = "float32",
    progress: bool = True,
) -> Predictions:
    """Gives each of `images` one of the classes of `support`, by a classifier fitted to that alone.

    Args:
        model, size, precision, progress: As for `embed`.
        support: Labeled images of two classes or more, with any number of each.
        images: The N images to classify.

    Returns:
        The lists `names` and `classes`, and `confidences` (N,), in the order of `images`.

    Raises:
        InputError: The support lacks labels, or an image cannot be read.

    Example:
        >>> found = predict(model, load_images("labeled"), load_images("new"))
        >>> dict(zip(found.names, found.classes))
    """
    images = as_image_set(images).like(support := as_image_set(support), model)
    options: dict[str, Any] = {"size": size, "precision": precision, "progress": progress}
    classifier = learn(model, support, **options)
    features = require_finite(embed(model, images, **options))
    confidences, positions = classifier.best(features)
    classes = [classifier.classes[position] for position in positions.tolist()]
    return Predictions(images.names, classes, confidences)


def learn(
    model: nn.Module, support: Images, *, progress: bool = True, **options: Any
) -> Classifier:
    """The options are those of `embed`."""
    classes, labels = support_classes(support := as_image_set(support))
    features = require_finite(embed(model, support, progress=progress, **options))
    return Classifier(classes, *fit_calibrated(features.cpu(), labels, progress))


def support_classes(support: ImageSet) -> tuple[list[str], Tensor]:
    """The classes that have an image, and each image's position among them."""
    try:
        present, labels = support.require_labels().unique(return_inverse=True)
    except InputError as error:
        raise InputError(f"cannot use the support: {error}") from None
    classes = [support.classes[label] for label in present.tolist()]
    if len(classes) < 2:
        raise InputError(f"the support needs two classes or more, but has only {classes}")
    return classes, labels


def require_finite(features: Tensor) -> Tensor:
    if not all(rows.isfinite().all() for rows in features.split(ROWS)):
        raise InputError("the model's features are not finite")
    return features


@torch.autocast("cpu", enabled=False)
def fit_calibrated(features: Tensor, labels: Tensor, progress: bool) -> tuple[Tensor, Tensor]:
    """The weight and bias of a logistic regression in which every class counts the same, scaled so
    that its probabilities suit images that it was not fitted to.
    """
    counts = labels.bincount()
    ranks = torch.empty_like(labels)  # of each image within its class
    ranks[labels.argsort(stable=True)] = torch.cat([torch.arange(n) for n in counts.tolist()])
    folds = (ranks % FOLDS).masked_fill(counts[labels] == 1, -1)  # an only image always stays
    held_out = [folds == fold for fold in folds[folds >= 0].unique()]
    shares = len(labels) / (len(counts) * counts[labels]).clamp(min=len(labels))
    costs = (SHARPNESSES / USUAL_SHARPNESS).log().square() / (2 * SHARPNESS_SPREAD**2)
    with progress_bar("Fitting the classifier", len(held_out) + 1, progress) as advance:
        weight, bias = _fit(features, labels)
        advance()
        for held in held_out:
            logits = F.linear(features[held], *_fit(features[~held], labels[~held]))
            for index, sharpness in enumerate(SHARPNESSES):
                losses = F.cross_entropy(sharpness * logits, labels[held], reduction="none")
                costs[index] += losses @ shares[held]
            advance()
    sharpness = SHARPNESSES[costs.argmin()]
    return sharpness * weight, sharpness * bias


def _fit(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    variance, centre = torch.var_mean(features, 0, correction=0)
    scale = variance.sum().sqrt().item() or 1
    with warnings.catch_warnings():  # one image a class looks like a regression to scikit-learn
        warnings.filterwarnings("ignore", "The number of unique classes")
        rows = (features - centre).div_(scale)
        # Its single row for two classes bears twice the penalty of two opposite rows.
        strength = 2 * C if labels.max() == 1 else C
        weights = logistic_weights(rows, labels, C=strength, class_weight="balanced")
    weight = weights[:, :-1] / scale
    return weight, weights[:, -1] - weight @ centre
