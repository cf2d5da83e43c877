"""The accuracy tables of docs/results.md.

    python -m bench.accuracy DATA RUNS [PATTERN ...]

DATA holds the class folders eurosat/, plantvillage/ and caltech101/. Each run whose name matches a
pattern (default: all) is done unless RUNS holds it already. Then the tables are printed, from all
that RUNS holds. Several processes can share one RUNS.
"""

import argparse
import json
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from filelock import FileLock, Timeout
from torch import nn
from torch.utils.data import TensorDataset

from dnc_ext import conform, embed, load_images, prepare
from dnc_ext.data import ImageSet, as_image_set
from dnc_ext.fewshot.episodes import sample_episodes
from dnc_ext.fewshot.evaluation import classify
from dnc_ext.files import write_atomically
from dnc_ext.models import input_spec_of, load_backbone
from dnc_ext.recipes.neighbors import recipe as neighbors
from dnc_ext.recipes.neighbors.describe import describe
from dnc_ext.recipes.neighbors.guard import SHARES, Guard
from dnc_ext.training import reusing_memory
from dnc_ext.training.student import Student

SEEDS = (0, 1, 2)
UNLABELED = {"eurosat": 1350, "plantvillage": 1350, "caltech101": 330}
PASTED_SIZE, TILE_SIZE = 104, 128
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass(frozen=True)
class Run:
    table: str
    row: str
    data: str
    seed: int = 0
    size: int = 64
    unlabeled: int = 1350
    model: str = "resnet18.a1_in1k"
    method: str | None = "atoms"  # None: the un-adapted model; "inner": its inner description
    options: dict[str, Any] = field(default_factory=dict)
    skewed: bool = False  # whether one class makes up 80% of the unlabeled images
    far: float | None = None  # overrules the judge
    anchored: bool = True
    elsewhere: bool = False  # whether to score the model on the other sets too
    traced: bool = False  # whether to score each share of the change that the guard could keep

    @property
    def name(self) -> str:
        return f"{self.table}/{self.row}/{self.data}/{self.seed}"

    @property
    def baseline(self) -> "Run":
        row = f"{self.model} {self.size} {self.unlabeled}"
        return Run("source", row, self.data, 0, self.size, self.unlabeled, self.model, None)

    @property
    def others(self) -> list["Run"]:
        """The same model on each set that it was not adapted to."""
        sets = UNLABELED.items() if self.elsewhere else ()
        return [replace(self, data=data, unlabeled=n) for data, n in sets if data != self.data]


def runs() -> Iterator[Run]:
    simclr = {"recipe": "simclr", "steps": neighbors.FAR_STEPS // 2}  # as many views as ours
    for seed in SEEDS:
        for data in "eurosat", "plantvillage":
            yield Run("methods", "atoms", data, seed, elsewhere=seed == 0)
            yield Run("methods", "norm", data, seed, method="norm")
            yield Run("methods", "full", data, seed, method="full")
            yield Run("methods", "dc-9 with simclr", data, seed, method="dc-9", options=simclr)
            yield Run("methods", "atoms on ResNet-50", data, seed, model="resnet50.a1_in1k")
    for data in "eurosat", "plantvillage":
        yield Run("methods", "inner description", data, method="inner")
        for method in "atoms", "norm":
            for rate in 0.04, 0.12:
                options = {"learning_rate": rate}
                yield Run("rates", f"{method} at {rate}", data, method=method, options=options)
            free = Run("variants", f"{method} without anchors", data, method=method, anchored=False)
            yield replace(free, elsewhere=method == "atoms")
        yield Run("variants", "rotate", data, options={"rotate": True})
    photos = {"size": 128, "unlabeled": 330}
    yield Run("harm", "near photos", "caltech101", **photos)
    yield Run("harm", "pasted photos", "pasted", **photos)
    yield Run("harm", "pasted photos, misjudged", "pasted", far=1.0, traced=True, **photos)
    reckless = {"learning_rate": 0.1}
    yield Run(
        "harm", "near photos, rate 0.1", "caltech101", options=reckless, traced=True, **photos
    )
    yield Run("harm", "small photos", "caltech101", unlabeled=330, elsewhere=True)
    yield Run("harm", "60 images", "eurosat", unlabeled=60)
    yield Run("harm", "80% one class", "eurosat", skewed=True, unlabeled=5000)
    yield Run("harm", "ten times the steps", "caltech101", unlabeled=330, options={"steps": 600})
    yield Run("harm", "ten times the steps", "eurosat", options={"steps": 3000})
    if DEVICE == "cuda":
        for seed in SEEDS:
            for count in 270, 1350:
                yield Run("size 224", f"{count} images", "eurosat", seed, 224, count)


def from_pixels(pixels: torch.Tensor, labels: torch.Tensor) -> ImageSet:
    return as_image_set(TensorDataset(pixels.permute(0, 3, 1, 2), labels))


def pasted(root: Path) -> ImageSet:
    """Each photo on a random satellite tile, which inner layers take for its class."""
    photos = load_images(root / "caltech101")
    tiles = load_images(root / "eurosat").split(len(photos))[0].pixels(TILE_SIZE).clone()
    corners = np.random.default_rng(0).integers(TILE_SIZE - PASTED_SIZE + 1, size=(len(tiles), 2))
    for tile, photo, (top, left) in zip(tiles, photos.pixels(PASTED_SIZE), corners, strict=True):
        tile[top : top + PASTED_SIZE, left : left + PASTED_SIZE] = photo
    return from_pixels(tiles, photos.require_labels())


@cache
def split(root: Path, data: str, count: int) -> tuple[ImageSet, ImageSet]:
    return (pasted(root) if data == "pasted" else load_images(root / data)).split(count)


def skewed(root: Path, run: Run) -> ImageSet:
    """Unlabeled images of the first class, and a quarter as many of all the others."""
    unlabeled = split(root, run.data, run.unlabeled)[0]
    folders = [name.split("/")[0] for name in unlabeled.names]
    first = torch.from_numpy(np.array(folders) == min(folders))
    rows = torch.cat([first.nonzero(), (~first).nonzero()[: first.sum() // 4]])[:, 0]
    return from_pixels(unlabeled.pixels(run.size)[rows], torch.zeros_like(rows))


def adapt(root: Path, run: Run, model: nn.Module) -> dict[str, Any]:
    unlabeled = skewed(root, run) if run.skewed else split(root, run.data, run.unlabeled)[0]
    unlabeled.pixels(run.size)
    record: dict[str, Any] = {}
    step_back = Guard.step_back

    def traced(guard: Guard) -> tuple[float, float]:
        trained = [weight.detach().clone() for weight in guard.weights]
        for share in sorted(SHARES):  # ends on the trained weights
            guard.blend(trained, share)
            found = {"share": share, "agreement": guard.agreement(), **score(root, run, model)}
            record.setdefault("trace", []).append(found)
        return step_back(guard)

    started = time.process_time(), time.perf_counter()
    record["trainable"] = prepare(model, run.method, seed=run.seed).trainable
    with (
        reusing_memory(),
        mock.patch.object(neighbors, "ANCHOR_WEIGHT", neighbors.ANCHOR_WEIGHT * run.anchored),
        mock.patch.object(Guard, "step_back", traced if run.traced else step_back),
    ):
        options = {"size": run.size, "seed": run.seed, "progress": False, **run.options}
        options |= {} if run.far is None else {"far": run.far}
        training = conform(model, unlabeled, **options)
    # Processor time, so that other work on the machine does not count.
    seconds = time.process_time() - started[0], time.perf_counter() - started[1]
    record |= {"seconds": seconds[DEVICE == "cuda"], "steps": len(training.losses)}
    return record | training.findings


def score(root: Path, run: Run, model: nn.Module) -> dict[str, float]:
    labeled, record = split(root, run.data, run.unlabeled)[1], {}
    if run.method == "inner":
        pixels, preprocessing = labeled.pixels(run.size), input_spec_of(model, run.size)
        features = describe(Student(model.eval(), pixels, preprocessing)).inner()
    else:
        features = embed(model, labeled, size=run.size, progress=False)
    for shots in 1, 5:
        episodes = sample_episodes(labeled.require_labels(), labeled.classes, shots)
        for classifier in "probe", "centroid":
            record[f"{classifier} {shots}"] = classify(features, episodes, classifier).mean
    return record


def measure(root: Path, run: Run) -> dict[str, Any]:
    model = load_backbone(run.model).to(DEVICE)
    record = {} if run.method in (None, "inner") else adapt(root, run, model)
    record |= {other.data: score(root, other, model) for other in run.others}
    return record | score(root, run, model)


def path_of(folder: Path, run: Run) -> Path:
    return folder / f"{run.name}.json"


def do(root: Path, folder: Path, run: Run) -> None:
    path = path_of(folder, run)
    try:
        with FileLock(path.with_suffix(".lock"), timeout=0):
            if not path.exists():
                record = measure(root, run)
                write_atomically(path, json.dumps(record).encode())
                print(run.name, accuracy([record], "probe"), flush=True)
    except Timeout:
        pass  # another process has it


def accuracy(records: list[dict[str, float]], classifier: str) -> str:
    """1-shot / 5-shot: the mean over seeds and, with several, their standard deviation."""
    columns = [[record[f"{classifier} {shots}"] for record in records] for shots in (1, 5)]
    return " / ".join(
        f"{statistics.fmean(values):.1f}"
        + (f" ± {statistics.stdev(values):.1f}" if values[1:] else "")
        for values in columns
    )


def print_table(name: str, titles: list[str], rows: list[list[str]]) -> None:
    print(f"\n{name}\n\n| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    for cells in rows:
        print(f"| {' | '.join(cells)} |")


def print_tables(folder: Path) -> None:
    def read(run: Run) -> dict[str, Any]:
        return json.loads(path_of(folder, run).read_text())

    done = [run for run in runs() if path_of(folder, run).exists()]
    tables: dict[str, dict[tuple[str, str], list[Run]]] = defaultdict(lambda: defaultdict(list))
    for run in done:
        tables[run.table][run.data, run.row].append(run)
    details = "trainable", "steps", "seconds", "far", "kept"
    titles = ["Images", "Run", "Seeds", "Un-adapted", "Probe", "Centroid", *map(str.title, details)]
    for table, rows in tables.items():
        lines = []
        for (data, row), members in sorted(rows.items(), key=lambda item: item[0][0]):
            source, *records = map(read, (members[0].baseline, *members))
            cells = [data, row, str(len(records)), accuracy([source], "probe")]
            cells += [accuracy(records, classifier) for classifier in ("probe", "centroid")]
            for key in details:
                mean = statistics.fmean(r[key] for r in records) if key in records[0] else None
                cells.append("" if mean is None else f"{mean:,.{2 * (key in details[3:])}f}")
            lines.append(cells)
        print_table(table, titles, lines)
    lines = [
        [run.row, run.data, other.data]
        + [accuracy([record], "probe") for record in (read(other.baseline), read(run)[other.data])]
        for run in done
        for other in run.others
    ]
    print_table("wrong domain", ["Run", "Adapted on", "Scored on", "Un-adapted", "Probe"], lines)
    lines = [
        [
            run.row,
            *(f"{point[key]:.2f}" for key in ("share", "agreement")),
            accuracy([point], "probe"),
        ]
        for run in done
        for point in read(run).get("trace", ())
    ]
    print_table("guard", ["Run", "Share of the change", "Agreement", "Probe"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'methods/atoms/*/0'")
    arguments = parser.parse_args()
    for pattern in arguments.patterns:
        for run in runs():
            if fnmatch(run.name, pattern):
                for scored in run, *run.others:
                    do(arguments.data, arguments.runs, scored.baseline)
                do(arguments.data, arguments.runs, run)
    print_tables(arguments.runs)


if __name__ == "__main__":
    main()
