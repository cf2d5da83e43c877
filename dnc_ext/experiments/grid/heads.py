"""TDM's experiment: meta-train a head on some classes, and score it on others."""

from dataclasses import asdict
from typing import ClassVar

from dnc_ext.data.benchmarks.fine_grained import FINE_GRAINED
from dnc_ext.data.class_split import is_split
from dnc_ext.experiments.grid.cell import Cell, Outcome
from dnc_ext.experiments.grid.store import CellFiles
from dnc_ext.experiments.grid.workbench import Workbench
from dnc_ext.experiments.meta_train import MetaRun
from dnc_ext.settings.groups import SIZE
from dnc_ext.settings.record import group
from dnc_ext.settings.research import MetaTrain, MetaTraining

# Table 2 of the supplement to TDM's paper, for Conv-4: 1 and 5 shots on each data set in turn.
DATASETS = ("cars", "dogs", "pets")
PUBLISHED = {
    "protonet": (47.60, 72.81, 45.92, 67.50, 42.53, 65.66),
    "protonet+tdm": (55.29, 78.48, 53.47, 72.23, 48.38, 69.64),
    "dsn": (61.51, 80.21, 54.74, 69.63, 49.51, 64.63),
    "dsn+tdm": (64.31, 81.29, 56.51, 71.61, 55.80, 70.95),
    "ctx": (65.67, 84.48, 55.66, 73.78, 49.36, 66.33),
    "ctx+tdm": (68.36, 86.14, 57.50, 75.77, 54.54, 73.52),
    "frn": (62.07, 83.18, 55.49, 74.54, 50.78, 70.07),
    "frn+tdm": (67.10, 86.05, 57.64, 75.03, 55.23, 71.34),
}


class HeadTraining(Cell):
    kind: ClassVar = "meta-train"
    headline: ClassVar = ("head",)

    dataset: str
    size: int | None = SIZE
    model: str = "conv4"
    training: MetaTraining = group(MetaTraining)

    def baseline(self) -> Cell | None:
        plain, plus, _ = self.training.head.partition("+")
        return self.changed(head=plain) if plus else None

    def published(self, bench: Workbench) -> dict[str, float]:
        head = self.training.head
        if self.model != "conv4" or head not in PUBLISHED or self.dataset not in DATASETS:
            return {}
        figures = PUBLISHED[head][2 * DATASETS.index(self.dataset) :]
        # ProtoNet's figures are each of a training at that many shots; the others', at five.
        return {
            f"{shots}-shot": figure
            for shots, figure in zip((1, 5), figures, strict=False)
            if self.training.shots == (shots if head.startswith("protonet") else 5)
        }

    def check(self, bench: Workbench) -> dict[str, str]:
        run = MetaRun(self._job(bench).changed(episodes=2))
        digests = {part: images.digest() for part, images in run.split._asdict().items()}
        if run.job.from_scratch:
            return digests
        return digests | {"model": bench.facts(run.job.network).digest}

    def run(self, bench: Workbench, files: CellFiles) -> Outcome:
        run = MetaRun(self._job(bench))
        before, training, after = run.run(files.checkpoint, bench.leads)
        run.save(files.adapter)
        untrained = {f"untrained_{name}": score.mean for name, score in before.items()}
        return Outcome(
            scores={name: list(score.accuracies) for name, score in after.items()},
            facts={**untrained, **training.findings},
            details={"seconds": run.seconds, "training": asdict(training)},
        )

    def _job(self, bench: Workbench) -> MetaTrain:
        settings = self.given()
        data = bench.data / settings.pop("dataset")
        layout = self.dataset if self.dataset in FINE_GRAINED and not is_split(data) else None
        return MetaTrain.of(
            data=data, out=bench.out, layout=layout, device=str(bench.device), **settings
        )
