"""Adapts and scores one case of the study."""

import time
from ast import literal_eval
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from bench.study.scoring import all_class, five_way
from bench.study.sets import Split, description_of, images_of, split_of
from dnc_ext import conform, prepare
from dnc_ext.inference.encoder import Encoder
from dnc_ext.models import Description, ReadOut, load_backbone
from dnc_ext.recipes.neighbors.enlarged import enlarged_size
from dnc_ext.recipes.neighbors.plan import plan_for
from dnc_ext.recipes.neighbors.regression import fit_read_out
from dnc_ext.recipes.neighbors.teacher import views_of
from dnc_ext.training import reusing_memory

Record = dict[str, Any]


@dataclass(frozen=True)
class Case:
    model: str
    size: int
    pool: int  # the most unlabeled images
    variant: str
    data: str
    seed: int  # of the split

    def path(self, runs: Path) -> Path:
        parts = Path(self.model).name, self.size, self.pool, self.variant, self.data, self.seed
        return runs / f"{'/'.join(map(str, parts))}.json"

    @property
    def options(self) -> dict[str, Any]:
        """Those of a variant such as "steps=100,method=norm"."""
        pairs = (part.split("=") for part in self.variant.split(",") if "=" in part)
        return {key: _value(text) for key, text in pairs}


def measure(case: Case, data: Path, runs: Path) -> Record:
    """Scores of the model's plain "output" and of its "features", which have the read-out."""
    labels, options = images_of(data, case.data).labeling.indices, case.options
    split = split_of(labels, case.seed, case.pool, options.pop("skew", None))
    if other := options.pop("adapted_on", None):
        own, theirs = (
            description_of(data, runs, n, case.model, case.size) for n in (case.data, other)
        )
        pool = split_of(images_of(data, other).labeling.indices, case.seed, case.pool).pool
        record, output, features = {}, own.output, read_out(pool, theirs)(own)
    elif options == {"steps": 0}:  # which needs no model, once the set is described
        sizes = filter(None, (case.size, enlarged_size(case.size)))
        own, *larger = (description_of(data, runs, case.data, case.model, size) for size in sizes)
        record, output, features = {}, own.output, read_out(split.pool, own, *larger)(own)
    else:
        record, output, features = _trained(case, data, split, options)
    for name, rows in ("output", output), ("features", features):
        record[name] = all_class(rows, labels, split) + five_way(rows, labels, split)
    return record


def read_out(pool: Tensor, own: Description, enlarged: Description | None = None) -> ReadOut:
    """That of `conform(..., steps=0)` on the images of the `pool`."""

    def of_pool(whole: Description) -> Description:
        return Description(whole.output[pool], [part[pool] for part in whole.statistics])

    views = views_of(seen := of_pool(own))
    plan = plan_for(views, views_of(of_pool(enlarged)) if enlarged else [])
    return fit_read_out(seen, [], plan.inner_weight, plan.teacher(views))


def _trained(
    case: Case, data: Path, split: Split, options: dict[str, Any]
) -> tuple[Record, Tensor, Tensor]:
    images, model = images_of(data, case.data), load_backbone(case.model)
    started = time.process_time()  # so that other work on the machine does not count
    prepare(model, options.pop("method", "atoms"))
    with reusing_memory():
        pool = images.subset(split.pool.tolist())
        training = conform(model, pool, size=case.size, progress=False, **options)
    record = {"steps": training.steps, "seconds": time.process_time() - started}
    output, features = Encoder(model, precision="auto").plain_and_read_out(images)
    assert features is not None
    return record | training.findings, output, features


def _value(text: str) -> Any:
    with suppress(ValueError, SyntaxError):
        return literal_eval(text)
    return text
