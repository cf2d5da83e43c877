"""Trains and scores a case, unless its result is there already."""

import json
import time
from functools import partial
from hashlib import sha256

import torch
from filelock import FileLock, Timeout
from safetensors.torch import load_file, save
from torch import Tensor

from bench.study.cases import Case, Folders, Record
from bench.study.teachers import described
from dnc_ext import conform, embed, prepare
from dnc_ext.data import ImageSet
from dnc_ext.fewshot.episodes import sample_episodes
from dnc_ext.fewshot.evaluation import classify
from dnc_ext.files import write_atomically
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
    side, spent = options.pop("teacher_size", None), 0.0
    if peer := options.get("peer"):
        features, spent = outside_features(peer, side, test, folders, device)
        return score(features, test) | {"seconds": spent}
    if teacher := options.get("teacher"):
        options["teacher"], spent = outside_features(teacher, side, pool, folders, device)
    trains = case.variant not in ("source", "inner")
    (pool if trains else test).store(case.size, progress=False)
    started = clock(device) - spent
    if not trains:
        inner = case.variant == "inner"
        features = described(model, test, case.size).inner() if inner else embedded()
        return {"seconds": clock(device) - started} | score(features, test)
    prepare(model, options.pop("method", "atoms"), seed=case.seed)
    with reusing_memory():
        training = conform(model, pool, **options)
    record = {"seconds": clock(device) - started, "steps": len(training.losses)}
    return record | training.findings | score(embedded(), test)


def clock(device: str) -> float:
    """Processor time on a CPU, so that other work on the machine does not count."""
    return time.process_time() if device == "cpu" else time.perf_counter()


def outside_features(
    name: str, size: int | None, images: ImageSet, folders: Folders, device: str
) -> tuple[Tensor, float]:
    """Another model's features, and the seconds that they took when they were first made."""
    key = sha256("\n".join(images.names).encode()).hexdigest()[:16]
    if not (path := folders.runs / "features" / f"{name}-{size}-{key}.safetensors").exists():
        outside, started = Outside(folders.located(name), size, images), clock(device)
        features = outside.features(images, torch.device(device), False).cpu()
        seconds = torch.tensor(clock(device) - started)
        write_atomically(path, save({"features": features, "seconds": seconds}))
    stored = load_file(path)
    return stored["features"], stored["seconds"].item()


def score(features: Tensor, test: ImageSet) -> Record:
    """Five-way accuracy at each of SHOTS, by two classifiers."""
    labels = test.require_labels()
    queries = min(QUERIES, int(torch.bincount(labels).min()) - max(SHOTS))
    drawn = [sample_episodes(labels, test.classes, shots, queries=queries) for shots in SHOTS]
    return {
        classifier: [classify(features, episodes, classifier).mean for episodes in drawn]
        for classifier in ("centroid", "probe")
    }
