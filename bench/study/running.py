"""Trains and scores a case, unless its result is there already."""

import json
import time
from functools import partial
from hashlib import sha256
from io import BytesIO
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from bench.study.cases import Case, Folders, Record
from bench.study.teachers import student_of
from dnc_ext import conform, embed, prepare
from dnc_ext.data import ImageSet
from dnc_ext.fewshot.episodes import sample_episodes
from dnc_ext.fewshot.evaluation import classify
from dnc_ext.files import write_atomically
from dnc_ext.progress import Progress
from dnc_ext.recipes.neighbors.describe import describe
from dnc_ext.recipes.neighbors.outside import Outside
from dnc_ext.training import reusing_memory

SHOTS, QUERIES = (1, 5), 15


def run(case: Case, folders: Folders, device: str) -> None:
    """Leaves the case to any other process that has begun it."""
    path = case.path(folders)
    try:
        with FileLock(path.with_suffix(".lock"), timeout=0):
            if not path.exists():
                record = measure(case, folders, device)
                write_atomically(path, json.dumps(record).encode())
                print(case.name, *(f"{x:.1f}" for x in record["centroid"]), flush=True)
    except Timeout:
        pass


def measure(case: Case, folders: Folders, device: str) -> Record:
    model, (pool, test) = folders.model(case.model).to(device), case.images(folders)
    options = {"size": case.size, "seed": case.seed, "progress": False} | case.options
    options.pop("skew", None)
    embedded = partial(embed, model, test, size=case.size, precision="auto", progress=False)
    trains = case.variant not in ("source", "inner") and "peer" not in options
    images, outside = pool if trains else test, None
    if name := options.get("peer") or options.get("teacher"):
        options["teacher"] = outside = Cached(
            name, options.pop("teacher_size", None), images, folders
        )
    images.store(case.size, progress=False)
    started, record, features = clock(device), {}, None
    if trains:
        prepare(model, options.pop("method", "atoms"), seed=case.seed)
        with reusing_memory():
            training = conform(model, pool, **options)
        record = {"steps": len(training.losses), **training.findings}
    elif outside:
        features = outside.features(test, torch.device(device), False)[0]
    elif case.variant == "inner":
        features = describe(student_of(model, test, case.size)).inner()
    else:
        features = embedded()
    record["seconds"] = clock(device) - started + (outside.saved if outside else 0)
    return record | score(embedded() if features is None else features, test)


def clock(device: str) -> float:
    """Processor time on a CPU, so that other work on the machine does not count."""
    return time.process_time() if device == "cpu" else time.perf_counter()


class Cached(Outside):
    """Keeps its features in RUNS. `saved` is what they would have cost again, in seconds."""

    def __init__(self, name: str, size: int | None, images: ImageSet, folders: Folders) -> None:
        super().__init__(folders.located(name), size, images)
        self.stem, self.saved = folders.runs / "features" / f"{name}-{self.size}", 0.0

    def features(self, images: ImageSet, device: torch.device, progress: Progress) -> list[Tensor]:
        key = sha256("\n".join(images.names).encode()).hexdigest()[:16]
        if (path := Path(f"{self.stem}-{key}.pt")).exists():
            found, self.saved = torch.load(path, device, weights_only=True)
            return found
        started = clock(device.type)
        found = super().features(images, device, progress)
        torch.save((found, clock(device.type) - started), stored := BytesIO())
        write_atomically(path, stored.getvalue())
        return found


def score(features: Tensor, test: ImageSet) -> Record:
    """Five-way accuracy at each of SHOTS, by two classifiers."""
    labels = test.labeling.indices
    queries = min(QUERIES, int(torch.bincount(labels).min()) - max(SHOTS))
    drawn = [sample_episodes(labels, test.classes, shots, queries=queries) for shots in SHOTS]
    return {
        classifier: [classify(features, episodes, classifier).mean for episodes in drawn]
        for classifier in ("centroid", "probe")
    }
