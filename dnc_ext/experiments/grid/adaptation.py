"""The paper's experiment: adapt on a data set's unlabeled part, and score on the rest."""

import math
from statistics import fmean
from typing import ClassVar

import torch
from torch import nn

from dnc_ext import models
from dnc_ext.adapt import load_adapter, merge, save_adapter
from dnc_ext.adapt.methods import divides
from dnc_ext.commands.adapt import adapt, check_names
from dnc_ext.commands.shared.scores import score
from dnc_ext.commands.shared.stages import timed
from dnc_ext.data import ImageSet
from dnc_ext.experiments.grid import paper
from dnc_ext.experiments.grid.cell import MODEL, Cell, Outcome
from dnc_ext.experiments.grid.store import CellFiles
from dnc_ext.experiments.grid.workbench import Task, Workbench
from dnc_ext.inference import embed
from dnc_ext.inference.episode_classifiers import check_classifier
from dnc_ext.recipes.unlabeled import options_for, takes
from dnc_ext.settings import COUNT, EPISODES
from dnc_ext.settings.groups import Adapting, Network
from dnc_ext.settings.record import flag, group
from dnc_ext.settings.research import Splitting

MERGE_IMAGES = 16
MERGE_TOLERANCE = 1e-3


class Scoring(Cell):
    """The settings that decide the episodes and the source model."""

    headline: ClassVar = ("method", "recipe")

    dataset: str
    network: Network = group(Network, without=["adapter", "device"], model=MODEL)
    splitting: Splitting = group(Splitting)
    labeled_per_class: int | None = flag(None, "At most so many of a class in the episodes.", COUNT)
    episodes: int = flag(600, "How many episodes score a model.", EPISODES)

    def check(self, bench: Workbench) -> dict[str, str]:
        check_classifier(self.splitting.classifier)
        images = bench.images_digest(self.dataset)
        self._task(bench)
        return {
            "images": images,
            "model": bench.facts(self.network).digest,
        }

    def _task(self, bench: Workbench) -> Task:
        size = bench.facts(self.network).size
        return bench.task(
            self.dataset, self.splitting.unlabeled, self.labeled_per_class, self.episodes, size
        )

    def _scores(self, bench: Workbench, model: nn.Module) -> dict[str, list[float]]:
        task = self._task(bench)
        features = embed(model, task.labeled, size=task.size, progress=bench.leads)
        scores = score(features, task.episodes, self.splitting.classifier)
        return {name: list(each.accuracies) for name, each in scores.items()}

    def published(self, bench: Workbench) -> dict[str, float]:
        architecture = bench.facts(self.network).architecture
        return paper.accuracies(architecture, self.given())


class Unadapted(Scoring):
    kind: ClassVar = "unadapted"

    method: str = "un-adapted"

    def run(self, bench: Workbench, files: CellFiles) -> Outcome:
        return Outcome(scores=self._scores(bench, bench.model(self.network)))


class Adaptation(Scoring):
    kind: ClassVar = "adapt"
    conditional: ClassVar = ("l1", "source", "source_per_class")

    adapting: Adapting = group(Adapting)

    def essential(self) -> Cell:
        cell = self if divides(self.adapting.preparing.method) else self.changed(l1=None)
        if takes(self.adapting.recipe, "source"):
            return cell
        return cell.changed(source=None, source_per_class=None)

    def baseline(self) -> Cell:
        values = self.flat()
        return Unadapted.of(**{name: values[name] for name in Scoring.settings()})

    def check(self, bench: Workbench) -> dict[str, str]:
        how = self.adapting
        check_names(how, bench.algorithm)
        inputs = super().check(bench)
        if how.source:
            inputs["source"] = bench.images_digest(how.source)
            bench.source(how.source, how.source_per_class, self._task(bench).size)
        return inputs

    def run(self, bench: Workbench, files: CellFiles) -> Outcome:
        how, (unlabeled, labeled, _, size) = self.adapting, self._task(bench)
        source = bench.source(how.source, how.source_per_class, size) if how.source else None
        model = bench.model(self.network)
        result, *_ = adapt(
            how,
            self.network,
            model,
            unlabeled,
            options_for(how.recipe, protocol=how.protocol, source=source),
            files.checkpoint,
            bench.algorithm,
            labeled,
            bench.leads,
        )
        save_adapter(model, files.adapter)
        with timed(result["seconds"], "evaluate"):
            scores = self._scores(bench, model)
        merged = merge(load_adapter(bench.model(self.network), files.adapter))
        error = _feature_error(merged, model, labeled)
        losses, notes = result["training"]["losses"], result["training"]["notes"]
        facts = {
            "trainable": result["division"]["trainable"],
            **_course_of(losses),
            "merge_error": error,
            "merged_equals_adapter": error < MERGE_TOLERANCE,
            **({"notes": " ".join(notes)} if notes else {}),
        }
        details = {key: result[key] for key in ("seconds", "division", "training")}
        return Outcome(scores=scores, facts=facts, details=details)


def _course_of(losses: list[float]) -> dict[str, float | bool]:
    if not (quarter := math.ceil(len(losses) / 4)):
        return {}
    first, last = fmean(losses[:quarter]), fmean(losses[-quarter:])
    return {"first_loss": first, "last_loss": last, "loss_falls": last < first}


@torch.no_grad()
def _feature_error(model: nn.Module, reference: nn.Module, images: ImageSet) -> float:
    """‖f − g‖ / ‖g‖ for the two models' features of a few of the images."""
    spec = images.input_spec(reference)
    pixels = images.store(spec)[:: math.ceil(len(images) / MERGE_IMAGES)]
    x = spec.normalize(pixels.to(models.device_of(reference)))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # TF32 alone errs by 1e-3
        found, wanted = (models.features(each.eval(), x) for each in (model, reference))
    return float((found - wanted).norm() / wanted.norm().clamp(min=1e-30))
