"""The paper's experiment: adapt on a data set's unlabeled part, and score on the rest."""

import math
from dataclasses import asdict, dataclass, fields, replace
from statistics import fmean
from typing import Any, ClassVar

import torch
from torch import nn

from dnc_ext import models
from dnc_ext.adapt import check_method, load_adapter, merge, prepare, save_adapter
from dnc_ext.adapt.methods import divides
from dnc_ext.data import ImageSet, normalize
from dnc_ext.errors import InputError
from dnc_ext.experiments.grid import paper
from dnc_ext.experiments.grid.cell import Cell, Outcome
from dnc_ext.experiments.grid.store import CellFiles
from dnc_ext.experiments.grid.workbench import Backbone, Task, Workbench
from dnc_ext.inference.classifiers import check_classifier
from dnc_ext.ops.lasso import check_l1
from dnc_ext.pipelines.job import Job
from dnc_ext.pipelines.stages import score_model, timed
from dnc_ext.recipes import conform, needs_source
from dnc_ext.recipes.unlabeled import check_protocol

MERGE_IMAGES = 16
MERGE_TOLERANCE = 1e-3


@dataclass(frozen=True, kw_only=True)
class Scoring(Cell):
    """The settings that decide the episodes and the source model."""

    headline: ClassVar = ("method", "recipe")

    dataset: str
    model: str = Job.model
    weights: str | None = None
    unlabeled: int | float = Job.unlabeled
    size: int | None = None
    labeled_per_class: int | None = None
    episodes: int = 600
    classifier: str = Job.classifier

    def check(self, bench: Workbench) -> dict[str, str]:
        check_classifier(self.classifier)
        images = bench.images_digest(self.dataset)
        self._task(bench)
        return {"images": images, "model": self._backbone(bench).digest}

    def _backbone(self, bench: Workbench) -> Backbone:
        return bench.backbone(self.model, self.weights, self.size)

    def _task(self, bench: Workbench) -> Task:
        size = self._backbone(bench).size
        return bench.task(self.dataset, self.unlabeled, self.labeled_per_class, self.episodes, size)

    def _scores(self, bench: Workbench, model: nn.Module) -> dict[str, list[float]]:
        task, size = self._task(bench), self._backbone(bench).size
        scores = score_model(
            model, task.labeled, size, task.episodes, self.classifier, bench.progress
        )
        return {name: list(score.accuracies) for name, score in scores.items()}

    def published(self, bench: Workbench) -> dict[str, float]:
        return paper.accuracies(self._backbone(bench).architecture, self.settings)


@dataclass(frozen=True, kw_only=True)
class Unadapted(Scoring):
    kind: ClassVar = "unadapted"

    method: str = "un-adapted"

    def run(self, bench: Workbench, files: CellFiles) -> Outcome:
        return Outcome(scores=self._scores(bench, bench.model(self.model, self.weights)))


@dataclass(frozen=True, kw_only=True)
class Adaptation(Scoring):
    kind: ClassVar = "adapt"
    conditional: ClassVar = ("l1", "source", "source_per_class")

    method: str = Job.method
    recipe: str = Job.recipe
    protocol: str | None = None
    l1: float | None = Job.l1
    steps: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    source: str | None = None
    source_per_class: int | None = None
    seed: int = Job.seed

    def essential(self) -> Cell:
        cell = self if divides(self.method) else replace(self, l1=None)
        if needs_source(self.recipe):
            return cell
        return replace(cell, source=None, source_per_class=None)

    def baseline(self) -> Cell:
        return Unadapted(**{field.name: getattr(self, field.name) for field in fields(Scoring)})

    def check(self, bench: Workbench) -> dict[str, str]:
        check_method(self.method, bench.algorithm)
        check_l1(self.l1 or 0)
        check_protocol(self.recipe, self.protocol or Job.protocol)
        if needs_source(self.recipe) and not self.source:
            raise InputError(f"the recipe {self.recipe} needs the key source: labeled images")
        if self.learning_rate is not None and not 0 < self.learning_rate < math.inf:
            raise InputError(f"learning_rate must be a positive number, not {self.learning_rate}")
        inputs = super().check(bench)
        if self.source:
            inputs["source"] = bench.images_digest(self.source)
            self._source(bench)
        return inputs

    def _source(self, bench: Workbench) -> dict[str, Any]:
        if not self.source:
            return {}
        size = self._backbone(bench).size
        return {"source": bench.source(self.source, self.source_per_class, size)}

    def run(self, bench: Workbench, files: CellFiles) -> Outcome:
        task, size = self._task(bench), self._backbone(bench).size
        seconds: dict[str, float] = {}
        with timed(seconds, "decode"):
            task.labeled.pixels(size, progress=bench.progress)
            task.unlabeled.pixels(size, progress=bench.progress)
        with timed(seconds, "divide"):
            model = bench.model(self.model, self.weights)
            report = prepare(
                model, self.method, seed=self.seed, algorithm=bench.algorithm, **self._given("l1")
            )
        with timed(seconds, "conform"):
            training = conform(
                model,
                task.unlabeled,
                self.recipe,
                size=size,
                checkpoint=files.checkpoint,
                progress=bench.progress,
                **self._given("protocol", "steps", "batch_size", "learning_rate", "seed"),
                **self._source(bench),
            )
        save_adapter(model, files.adapter)
        with timed(seconds, "evaluate"):
            scores = self._scores(bench, model)
        merged = load_adapter(bench.model(self.model, self.weights), files.adapter)
        merge(merged)
        error = _feature_error(merged, model, task.labeled)
        quarter = math.ceil(len(training.losses) / 4)
        first, last = fmean(training.losses[:quarter]), fmean(training.losses[-quarter:])
        return Outcome(
            scores=scores,
            facts={
                "trainable": report.trainable,
                "first_loss": first,
                "last_loss": last,
                "loss_falls": last < first,
                "merge_error": error,
                "merged_equals_adapter": error < MERGE_TOLERANCE,
                **({"notes": " ".join(training.notes)} if training.notes else {}),
            },
            details={"seconds": seconds, "division": asdict(report), "training": asdict(training)},
        )

    def _given(self, *names: str) -> dict[str, Any]:
        return {name: value for name, value in self.settings.items() if name in names}


@torch.no_grad()
def _feature_error(model: nn.Module, reference: nn.Module, images: ImageSet) -> float:
    """‖f − g‖ / ‖g‖ for the two models' features of a few of the images."""
    preprocessing = models.preprocessing_of(reference)
    pixels = images.pixels(preprocessing.size)[:: math.ceil(len(images) / MERGE_IMAGES)]
    x = normalize(pixels.to(models.device_of(reference)), preprocessing)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # TF32 alone errs by 1e-3
        found, wanted = (models.features(each.eval(), x) for each in (model, reference))
    return float((found - wanted).norm() / wanted.norm().clamp(min=1e-30))
