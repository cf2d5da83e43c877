"""A cell without images: how many values a method trains, and how well its atoms fit."""

from dataclasses import asdict
from typing import ClassVar

import torch

from dnc_ext.adapt import check_method, prepare
from dnc_ext.experiments.grid import paper
from dnc_ext.experiments.grid.cell import MODEL, Cell, Outcome
from dnc_ext.experiments.grid.store import CellFiles
from dnc_ext.experiments.grid.workbench import Workbench
from dnc_ext.settings.groups import Network, Preparing
from dnc_ext.settings.record import group


class Division(Cell):
    kind: ClassVar = "divide"
    headline: ClassVar = ("method",)

    network: Network = group(Network, without=["adapter", "size", "device"], model=MODEL)
    preparing: Preparing = group(Preparing)

    def check(self, bench: Workbench) -> dict[str, str]:
        check_method(self.preparing.method)
        return {"model": bench.facts(self.network).digest}

    def run(self, bench: Workbench, files: CellFiles) -> Outcome:
        model = bench.model(self.network)
        source = dict(model.named_modules())
        report = prepare(model, **self.preparing.given())
        facts: dict[str, float | bool | str] = {"trainable": report.trainable}
        if divided := [layer for layer in report.divided if layer.error is not None]:
            kernels = [source[layer.name].weight.detach() for layer in divided]
            squares = torch.tensor([float(kernel.square().sum()) for kernel in kernels])
            lost = squares @ torch.tensor([layer.error for layer in divided]).square()
            facts["mean_squared_error"] = float(lost / sum(map(torch.numel, kernels)))
            facts["relative_error"] = float((lost / squares.sum()).sqrt())
        return Outcome(facts=facts, details={"division": asdict(report)})

    def published(self, bench: Workbench) -> dict[str, float]:
        architecture = bench.facts(self.network).architecture
        return paper.division(architecture, self.preparing.method, self.preparing.l1 or 0)
