"""`finetune`: trains on the user's labels, and keeps the result only if held-out images gain."""

import math
from contextlib import closing
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dnc_ext import distributed
from dnc_ext.adapt.bands import taking
from dnc_ext.data import Images, ImageSet, Labels, as_labeled
from dnc_ext.data.screening import Screened, only, screen
from dnc_ext.errors import InputError, listed, warn
from dnc_ext.files import StrPath
from dnc_ext.inference.encoder import Encoder
from dnc_ext.inference.exposure import has_trained, record_trained
from dnc_ext.inference.feature_rows import join_features, require_finite
from dnc_ext.inference.folds import hold_out
from dnc_ext.inference.logistic import fit_logistic
from dnc_ext.inference.multi_label_check import average_precision
from dnc_ext.inference.near_copies import units_in
from dnc_ext.models import evaluating, read_out_of, unwrapped
from dnc_ext.progress import Progress
from dnc_ext.recipes.arguments import check_training
from dnc_ext.recipes.learning_rates import ScaledRecipe, scaled_rate
from dnc_ext.recipes.losses import length_loss
from dnc_ext.settings import HELD_OUT, PRECISION
from dnc_ext.training.augmentation import Augmentation
from dnc_ext.training.loop import OnStep, Training, train
from dnc_ext.training.recipe import Batch, Settings, changing
from dnc_ext.training.step import snapshot
from dnc_ext.training.student import Student

RATE = 0.04  # for scales of size 1
LOGIT_SCALE, SMOOTHING = 10.0, 0.1
EPOCHS, LEAST_STEPS, MOST_STEPS = 30, 60, 3000
HELD_SHARE, ENOUGH_HELD = 0.2, 150  # past so many, a label does more good in the training
FEW_HELD = 30
TURNED_IMAGES, TURNED_LIKENESS = 400, 0.93


class Finetune(ScaledRecipe):
    """A cosine classifier that starts at the class centroids, on batches of balanced classes."""

    augmentation = Augmentation(min_crop=0.7, jitter=0.1)
    title = "Fine-tuning"
    decay_share = 0.6

    def __init__(self, student: Student, settings: Settings, labels: Labels, held: Tensor) -> None:
        """The mask `held` (N,) lies on the CPU."""
        super().__init__(student, settings)
        self.labels, self.held = labels.matrix if labels.multi_label else labels.indices, held
        self.inputs = {"labels": self.labels, "held-out images": held}
        self.learning_rate = scaled_rate(student.model, RATE)
        self.undo = snapshot(changing(student.model).values())
        features = student.embed(settings.progress).cpu()
        self.earlier_read_out = read_out_of(student.model)
        self.findings["before"] = self.accuracy(
            self._read_out() if self.earlier_read_out else features
        )
        features, strata = features[~held], labels.strata[~held]
        self.length = features.norm(dim=1).mean().item()
        self.rows, weights = (~held).nonzero()[:, 0], 1 / strata.bincount().double()[strata]
        self.chances = weights / weights.sum()
        directions = F.normalize(features - self.chances.float() @ features)
        rows, classes = labels.matrix[~held].nonzero().unbind(1)
        sums = torch.zeros(len(labels.classes), features.shape[1])
        sums.index_add_(0, classes, directions[rows])
        self.centroids = nn.Parameter(F.normalize(sums).to(student.device))
        self.heads.append(nn.ParameterList([self.centroids]))

    @staticmethod
    def default_steps(images: int, batch_size: int) -> int:
        return min(max(EPOCHS * images // batch_size, LEAST_STEPS), MOST_STEPS)

    def draw(self, step: int) -> Batch:
        rng = self.settings.generator("batch", step)
        drawn = rng.choice(len(self.rows), self.settings.batch_size, p=self.chances.numpy())
        return {"index": self.rows[drawn], "labels": self.labels[self.rows[drawn]]}

    def loss(self, views: Tensor, batch: Batch) -> Tensor:
        features = self.student.features(views)
        cosines = F.normalize(features - features.mean(0)) @ F.normalize(self.centroids).T
        loss = self.label_loss(LOGIT_SCALE * cosines, batch["labels"])
        return loss + length_loss(features, self.length)

    def label_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits, labels, label_smoothing=SMOOTHING)

    def finish(self) -> None:
        self.findings["after"] = self.accuracy(self.student.embed(self.settings.progress).cpu())
        if self.findings["after"] < self.findings["before"]:
            self.undo()
            self.read_out = self.earlier_read_out
            self.notes.append("Kept the earlier weights: they were better on the held-out images.")

    def _read_out(self) -> Tensor:
        """The features that `predict` would take if nothing trained. The training has to beat
        those with the model's plain output, since a read-out holds only for its own weights."""
        student = self.student
        encoder = Encoder(student.model, student.spec, student.precision)
        pixels, progress = student.images.store.split(encoder.batch_size), self.settings.progress
        with closing(encoder.run(pixels, encoder.features, len(student), progress)) as batches:
            return join_features(batches, len(student)).cpu()

    def accuracy(self, features: Tensor) -> float:
        """In percent, over the held-out images' classes, of the classifier of `predict`."""
        known = self.labels.masked_fill(self.held, -1)[None]
        (weight,), (bias,) = fit_logistic(require_finite(features), known, int(known.max()) + 1)
        truth = self.labels[self.held]
        right = F.linear(features[self.held], weight, bias).argmax(1) == truth
        return distributed.shared(100 * (truth.bincount(right) / truth.bincount()).nanmean().item())


class MultiLabelFinetune(Finetune):
    """Each label has a yes or no of its own. Batches are balanced by each image's rarest label."""

    def __init__(self, student: Student, settings: Settings, labels: Labels, held: Tensor) -> None:
        super().__init__(student, settings, labels, held)
        shares = self.chances.float() @ self.labels[~held].float()  # of a batch, for each label
        self.odds = shares.logit(eps=1e-3).to(student.device)

    def label_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        losses = F.binary_cross_entropy_with_logits(
            logits + self.odds, labels.float(), reduction="none"
        )
        return losses.sum(1).mean() / math.sqrt(len(self.odds))

    def accuracy(self, features: Tensor) -> float:
        """The mean average precision in percent, over the held-out images' labels."""
        known = self.labels.T.long().masked_fill(self.held, -1)
        weights, _ = fit_logistic(require_finite(features), known, 2)
        scores = (weights[:, 1] - weights[:, 0]) @ features[self.held].T
        each = torch.stack([*map(average_precision, scores, self.labels[self.held].T)])
        return distributed.shared(100 * each.nanmean().item())


@dataclass(frozen=True)
class Finetuning:
    # The held-out accuracy in percent, in which every class counts the same. If multi-label, the
    # mean average precision.
    before: float
    after: float
    kept: bool  # whether the model has the new weights
    held_out: list[str]  # the names of the images that judged, and never trained
    training: Training


def finetune(
    model: nn.Module,
    images: Images,
    *,
    held_out: float | None = None,
    steps: int | None = None,
    size: int | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    flip: bool = True,
    rotate: bool | None = None,
    min_crop: float | None = None,
    precision: str = "auto",
    checkpoint: StrPath | None = None,
    progress: Progress = True,
    on_step: OnStep | None = None,
) -> Finetuning:
    """Trains, in place and on labels, whatever requires grad in `model`. If held-out images were
    classified better before, the model gets its earlier weights back.

    Args:
        model: After `prepare`, `conform` or `load_adapter`.
        images: Labeled, and best some hundreds. Blank ones and copies are left out.
        held_out: The share of each class that only judges. By default a fifth, or about 150 images.
            Near copies stay together, as do the groups of `load_images(group_column=...)`.
        steps: By default 30 epochs, within 60 to 3,000 steps.
        rotate: By default, with `flip`, if turned images resemble their class as upright ones do.
        size, seed, batch_size, learning_rate, flip, min_crop: As in `conform`.
        precision, checkpoint, progress, on_step: Likewise.

    Returns:
        The held-out accuracy `before` and `after`, whether the new weights were `kept`, the names
        of the `held_out` images, and the record of the `training`.

    Raises:
        InputError: An argument cannot be used, or there are too few labels or classes.
        DncError: The loss stopped being finite. After any error, the model is as it was.

    Example:
        >>> result = finetune(model, load_images("labeled"))
        >>> result.before, result.after
    """
    check_training(model := unwrapped(model), steps, seed, batch_size, learning_rate, min_crop)
    PRECISION.require("precision", precision)
    HELD_OUT.check("held_out", held_out)
    images = as_labeled(images)
    spec, progress = images.input_spec(model, size, widen=True), distributed.leads() and progress
    screened = screen(pixels := images.store(spec, progress=progress))
    labels, notes = _labels(images, screened), screened.notes()
    units = units_in(images.read_as(spec))
    trained = torch.isin(units, units[has_trained(model, images)])
    held = _held(labels.strata, units[screened.kept], held_out, trained[screened.kept])
    count = int((~held).sum())
    batch_size = min(batch_size or Finetune.batch_size, count)
    min_crop = min_crop or Finetune.augmentation.min_crop
    with taking(model, spec):
        student = Student(model, only(pixels, screened.kept), spec, precision)
        if rotate is None:
            rotate = flip and turned_likeness(student, labels.strata, ~held) > TURNED_LIKENESS
            notes += ["The images seem to have no up, so they also trained turned."] * rotate
        views = replace(Finetune.augmentation, flip=flip, rotate=rotate, min_crop=min_crop)
        steps = steps or Finetune.default_steps(count, batch_size)
        settings = Settings(steps, batch_size, seed, views, learning_rate, progress)
        kind = MultiLabelFinetune if labels.multi_label else Finetune
        recipe = kind(student, settings, labels, held)
        recipe.findings.update(screened.counts())
        recipe.notes += notes
        training = train("finetune", recipe, checkpoint=checkpoint, on_step=on_step)
    before, after = training.findings["before"], training.findings["after"]
    positions = torch.tensor(screened.kept)
    if after >= before:
        record_trained(model, images.subset(positions[~held].tolist()))
    names = [images.names[position] for position in positions[held].tolist()]
    return Finetuning(before, after, after >= before, names, replace(training, images=count))


def turned_likeness(student: Student, labels: Tensor, among: Tensor) -> float:
    """How much images resemble the others of their class after a quarter turn, as a share of how
    much they do upright. It is near 1 if the images have no up.
    """
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    rows = order[among[order]][:TURNED_IMAGES]
    with evaluating(student.model):
        passes = (student.images.store[part] for part in rows.split(student.images.pass_size))
        pairs = [student.outputs(torch.cat([x, x.rot90(1, (1, 2))])).chunk(2) for x in passes]
    features = torch.stack([torch.cat(side) for side in zip(*pairs, strict=True)]).cpu()
    upright, turned = F.normalize(features - features[0].mean(0), dim=2)
    mates = (labels[rows, None] == labels[rows]).fill_diagonal_(False)
    plain, alike = ((each @ upright.T)[mates].sum().item() for each in (upright, turned))
    return distributed.shared(alike / plain if plain > 0 else 0.0)


def _labels(images: ImageSet, screened: Screened) -> Labels:
    """Of the kept images, with the classes that they have."""
    labels, names = images.labeling.entries, images.names
    pairs = [(a, b) for b, a in screened.duplicates.items() if labels[a] != labels[b]]
    if clashes := [f"{names[a]} (not {names[b]})" for a, b in pairs]:
        warn(f"equal images have different classes; taking that of {listed(clashes)}")
    kept = images.labeling.take(screened.kept).used()
    if len(set(kept.entries)) < 2:
        raise InputError("fine-tuning needs two classes or more, blank frames and copies aside")
    return kept


def _held(labels: Tensor, units: Tensor, share: float | None, trained: Tensor) -> Tensor:
    """A fixed random part of each class, of those that have not `trained` the model before: one
    of its `units` at least, unless it is the only one.
    """
    counts = labels.bincount()
    wanted = share * counts if share else (HELD_SHARE * counts).clamp(max=ENOUGH_HELD / len(counts))
    held = hold_out(labels, units, wanted.round().int().clamp(min=1), trained)
    if (judged := len(labels[held].unique())) < 2:
        fresh = ", leaving out those that trained this adapter" * bool(trained.any())
        joined = "; near copies or a group count as one" * (len(units.unique()) < len(units))
        raise InputError(
            f"fine-tuning needs two classes of two images or more, but has {judged}{fresh}{joined}"
        )
    if (count := len(units[held].unique())) < FEW_HELD:
        what = "images" if count == held.sum() else "groups or sets of near copies"
        warn(f"only {count} {what} are held out, so their accuracy is rough; label more")
    return held
