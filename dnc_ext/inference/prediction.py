"""Classes for new images, from a few labeled ones."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dnc_ext.data import Images, ImageSet, as_image_set
from dnc_ext.errors import InputError, in_context, listed, warn
from dnc_ext.files import StrPath
from dnc_ext.inference.embedded import Embedded, embed_sets
from dnc_ext.inference.episode_classifiers import logistic_weights
from dnc_ext.inference.familiarity import LIMIT, fit_unfamiliarity, is_featureless
from dnc_ext.inference.feature_rows import ROWS
from dnc_ext.inference.folds import are_single, cells_of, deal, units_per_class
from dnc_ext.inference.near_copies import units_in
from dnc_ext.progress import Progress, progress_bar

C = 10  # scikit-learn's, for features whose mean square distance from their centre is 1
FOLDS = 5
# The factor on the logits is log-normal before any image is held out. docs/results.md has
# the measurement.
USUAL_SHARPNESS, SHARPNESS_SPREAD = 2.0, 0.3
SHARPNESSES = USUAL_SHARPNESS * 2 ** torch.linspace(-4, 2, 61)


@dataclass(frozen=True, eq=False)
class Predictions:
    """One entry for each image, in the images' order."""

    names: list[str]  # the path below the folder, or the index in the Dataset
    classes: list[str]
    confidences: Tensor  # (N,) on the CPU: the estimated chance that the class is right
    runners_up: list[str] = field(default_factory=list)
    unfamiliar: Tensor = field(default_factory=Tensor)  # (N,) from 0 to 1

    def __len__(self) -> int:
        return len(self.names)


@dataclass(frozen=True, eq=False)
class Classifier:
    """One linear layer on the features as they are, so that any runtime can hold it."""

    classes: list[str]
    weight: Tensor  # (classes, d)
    bias: Tensor

    def best(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's greatest probability, and its position in `classes`."""
        chances, positions = self.best_two(features)
        return chances[:, 0], positions[:, 0]

    @torch.autocast("cpu", enabled=False)
    def best_two(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The same as (N, 2), with the runner-up."""
        found = [
            F.linear(rows.cpu(), self.weight, self.bias).softmax(1).topk(2)
            for rows in features.split(ROWS)
        ]
        return torch.cat([f.values for f in found]), torch.cat([f.indices for f in found])


def predict(
    model: nn.Module,
    support: Images,
    images: Images,
    *,
    reject: bool = False,
    size: int | None = None,
    precision: str = "float32",
    cache: StrPath | None = None,
    progress: Progress = True,
) -> Predictions:
    """Gives each of `images` one of the classes of `support`, by a classifier fitted to that alone.

    Args:
        model, size, precision, progress: As for `embed`.
        support: Labeled images of two classes or more, with any number of each.
        images: The N images to classify.
        reject: Gives the class "" to an image that is more than 0.5 `unfamiliar`.
        cache: A folder that keeps each file's features for later calls with this model.

    Returns:
        The lists `names`, `classes` and `runners_up`, and the tensors `confidences` and
        `unfamiliar` (N,), in the order of `images`.

    Raises:
        InputError: The support lacks labels, or an image cannot be read.

    Example:
        >>> found = predict(model, load_images("labeled"), load_images("new"))
        >>> dict(zip(found.names, found.classes))
    """
    support_classes(support := as_image_set(support))  # refuses it before the long work
    sets = embed_sets(
        model, support, images, size=size, precision=precision, cache=cache, progress=progress
    )
    return predictions(*sets, reject=reject, progress=progress)


def predictions(
    support: Embedded, new: Embedded, *, reject: bool, progress: Progress = True
) -> Predictions:
    classes, labels = support_classes(support.images)
    units = units_in(support.images, support.features)
    classifier, blank = learn(support, progress, units), support.structure == 0
    if len(strays := (blank & torch.isin(labels, labels[~blank])).nonzero()[:, 0]):
        names = listed([support.images.names[row] for row in strays.tolist()])
        warn(f"{names} in the support are blank, so other blank frames will get their class")
    chances, positions = classifier.best_two(new.features)
    best, second = ([classes[k] for k in column] for column in positions.T.tolist())
    unfamiliar = unfamiliarity_of(support, units)(new.features, new.structure)
    for row in (unfamiliar > LIMIT).nonzero()[:, 0].tolist() if reject else ():
        best[row] = ""
    return Predictions(new.images.names, best, chances[:, 0], second, unfamiliar)


def learn(support: Embedded, progress: Progress, units: Tensor | None = None) -> Classifier:
    """`units` are the support's `units_in`, for a caller that has them."""
    classes, labels = support_classes(support.images)
    units = units_in(support.images, support.features) if units is None else units
    return Classifier(classes, *fit_calibrated(support.features, labels, progress, units))


def unfamiliarity_of(support: Embedded, units: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    """Scores other images by their features and structure. Blanks and noise get 1."""
    scores = fit_unfamiliarity(support.features, support_classes(support.images)[1], units)
    own = support.structure
    return lambda rows, structure: scores(rows).masked_fill_(is_featureless(structure, own), 1)


def support_classes(support: ImageSet) -> tuple[list[str], Tensor]:
    """The classes that have an image, and each image's position among them."""
    with in_context("cannot use the support: "):
        present, labels = support.labeling.indices.unique(return_inverse=True)
    classes = [support.classes[label] for label in present.tolist()]
    if len(classes) < 2:
        raise InputError(f"the support needs two classes or more, but has only {classes}")
    return classes, labels


@torch.autocast("cpu", enabled=False)
def fit_calibrated(
    features: Tensor, labels: Tensor, progress: Progress, units: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The weight and bias of a logistic regression in which every class counts the same, scaled so
    that its probabilities suit images that it was not fitted to. Images of one of the
    `units` are held out together.
    """
    units = torch.arange(len(labels)) if units is None else units
    counts = labels.bincount()
    ranks = torch.empty_like(labels)  # of each image within its class
    ranks[labels.argsort(stable=True)] = torch.cat([torch.arange(n) for n in counts.tolist()])
    folds = ranks % FOLDS if are_single(units) else deal(labels, units, FOLDS)
    logits, _ = held_out_logits(features, labels, units, folds, progress)
    sharpness = sharpness_of(logits, labels, units)
    weight, bias = fit_linear(features, labels)
    return sharpness * weight, sharpness * bias


@torch.autocast("cpu", enabled=False)
def held_out_logits(
    features: Tensor, labels: Tensor, units: Tensor, folds: Tensor, progress: Progress
) -> tuple[Tensor, Tensor]:
    """(N, classes), each from a fit to the other folds, and (N,) whether that fit knew its class.

    If not, its logits are 0. A unit stays in every fit if no other has any of its classes.
    """
    shared = units_per_class(labels, units) > 1
    folds = folds.masked_fill(~torch.isin(units, units[shared[labels]]), -1)
    logits, numbers = torch.zeros(len(labels), len(shared)), folds[folds >= 0].unique()
    tested = torch.zeros(len(labels), dtype=torch.bool)
    with progress_bar("Fitting the classifier", len(numbers), progress) as advance:
        for held in (folds == number for number in numbers):
            known, positions = labels[~held].unique(return_inverse=True)
            if len(known) > 1:
                rows = (held & torch.isin(labels, known)).nonzero()[:, 0]
                layer = fit_linear(features[~held], positions)
                logits[rows], tested[rows] = -torch.inf, True
                logits[rows[:, None], known] = F.linear(features[rows], *layer)
            advance()
    return logits, tested


def sharpness_of(held_out: Tensor, labels: Tensor, units: Tensor) -> Tensor:
    """The most probable factor on the logits. A unit's images of one class count as one."""
    counts, cells = units_per_class(labels, units), cells_of(labels, units)
    total = int(counts.sum())
    shares = total / (len(counts) * counts[labels]).clamp(min=total) / cells.bincount()[cells]
    costs = (SHARPNESSES / USUAL_SHARPNESS).log().square() / (2 * SHARPNESS_SPREAD**2)
    for index, sharpness in enumerate(SHARPNESSES):
        costs[index] += F.cross_entropy(sharpness * held_out, labels, reduction="none") @ shares
    return SHARPNESSES[costs.argmin()]


def fit_linear(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """`fit_calibrated` without the scaling, which changes no image's class."""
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
