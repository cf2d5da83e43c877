"""The heads' job: split the classes, score, meta-train, score again, and save."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dnc_ext import models
from dnc_ext.adapt import check_method, prepare
from dnc_ext.adapt.origin import Origin, origin_of, record_origin, source_fingerprint
from dnc_ext.data import split_classes
from dnc_ext.experiments.meta_job import FROZEN, MetaFiles, MetaJob
from dnc_ext.fewshot import Score, evaluate_head, save_with_head
from dnc_ext.fewshot.heads import build_head, check_head
from dnc_ext.inference.embedding import map_shape
from dnc_ext.pipelines.job import Job
from dnc_ext.pipelines.models import load_model
from dnc_ext.pipelines.outputs import write_result
from dnc_ext.pipelines.scoring import episodes_by_shots
from dnc_ext.pipelines.scoring_job import HEAD_EPISODES
from dnc_ext.pipelines.stages import (
    SHOTS,
    choose_device,
    dropping_if_empty,
    gains,
    summaries,
    timed,
)
from dnc_ext.recipes import meta_train
from dnc_ext.recipes.episodic import OVERSIZE, Curriculum
from dnc_ext.recipes.meta import VALIDATE_EVERY, check_curriculum, validation_episodes_of
from dnc_ext.training import Training

RESULT_FORMAT = 1
TEST_WAYS = 5


@dataclass(frozen=True)
class MetaOutcome:
    untrained: dict[str, Score]
    trained: dict[str, Score]
    training: Training
    seconds: dict[str, float]


class MetaRun:
    """Building one refuses all that it can without long work."""

    def __init__(self, job: MetaJob) -> None:
        job.check()
        check_head(job.head)
        if job.method not in (None, FROZEN):
            check_method(str(job.method))
        self.job, self.device = job, choose_device(job.device)
        self.split = split_classes(job.data, job.split, seed=job.split_seed, layout=job.layout)
        self.model = _backbone(job)
        self.size = models.preprocessing_of(self.model, job.size).size
        cached = self.split if job.method == FROZEN else self.split[1:]
        channels = map_shape(self.model, self.size, images=max(map(len, cached)))[0]
        self.head = build_head(job.head, channels, job.seed)
        if self.head.tdm and not job.from_scratch:
            self.head.tdm.neutralize()
        ways, epochs, stages = job.budget(len(self.split.train.classes))
        self.curriculum = Curriculum(ways, job.shots, job.queries, epochs, stages, VALIDATE_EVERY)
        check_curriculum(self.curriculum, self.head, self.split.train, job.seed, job.learning_rate)
        self.train_size = self.size * (1 if job.method == FROZEN else OVERSIZE)
        self.split.train.require_room(self.train_size)
        validation_episodes_of(self.split.val, job.shots, 2)
        self.episodes = episodes_by_shots(
            self.split.test,
            SHOTS,
            ways=min(TEST_WAYS, max(2, len(self.split.test.classes))),
            queries=HEAD_EPISODES[1],
            episodes=job.episodes,
        )

    def run(self, checkpoint: Path, progress: bool = True) -> MetaOutcome:
        """Scores, trains or goes on from `checkpoint`, and scores again."""
        seconds: dict[str, float] = {}
        with timed(seconds, "decode"):  # first, so that a bad file is not found after a long score
            for images, size in zip(
                self.split, (self.train_size, self.size, self.size), strict=True
            ):
                images.pixels(size, progress=progress)
        with timed(seconds, "evaluate"):
            untrained = self.score(progress)
        with timed(seconds, "train"):
            training = self.train(checkpoint, progress)
        with timed(seconds, "evaluate"):
            trained = self.score(progress)
        return MetaOutcome(untrained, trained, training, seconds)

    def score(self, progress: bool = True) -> dict[str, Score]:
        model, head = self.model.to(self.device), self.head.to(self.device)
        return evaluate_head(
            model, head, self.split.test, self.episodes, size=self.size, progress=progress
        )

    def train(self, checkpoint: Path, progress: bool = True) -> Training:
        job, (train, val, _) = self.job, self.split
        _choose_what_trains(self.model.to(self.device), job)
        with dropping_if_empty(checkpoint):
            return meta_train(
                self.model,
                self.head,
                train,
                val,
                pretrained=not job.from_scratch,
                validation_episodes=max(2, job.episodes // 10),
                learning_rate=job.learning_rate,
                size=self.size,
                seed=job.seed,
                checkpoint=checkpoint,
                progress=progress,
                **asdict(self.curriculum),
            )

    def save(self, path: Path) -> None:
        seen = self.split.train.classes + self.split.val.classes
        save_with_head(self.model, self.head, path, seen=seen)


def run_meta_job(job: MetaJob, files: MetaFiles, say: Callable[[str], None]) -> dict[str, Any]:
    """Does the job, writes its two files, and returns the content of result.json."""
    run = MetaRun(job)
    plan, name = run.curriculum, models.architecture_of(run.model)
    counts = "/".join(str(len(images.classes)) for images in run.split)
    say(
        f"Training {job.head} on {name} for {plan.epochs} epochs of {plan.ways}-way "
        f"{plan.shots}-shot episodes, with {counts} classes, at size {run.size}, on {run.device}"
    )
    outcome = run.run(files.outputs.checkpoint)
    before, after = outcome.untrained, outcome.trained
    count, ways, queries = run.episodes["1-shot"].query.shape
    resolved = {"model": name, "size": run.size, "device": str(run.device)}
    result = {
        "format": RESULT_FORMAT,
        "settings": asdict(job) | asdict(plan) | resolved,
        "accuracy": {"untrained": summaries(before), "trained": summaries(after)},
        "gain": gains(before, after),
        "seconds": outcome.seconds,
        "classes": {part: images.classes for part, images in run.split._asdict().items()},
        "evaluation": {"episodes": count, "ways": ways, "queries": queries, "seed": 0},
        "training": asdict(outcome.training),
    }
    files.outputs.begin()
    run.save(files.model)
    write_result(files.result, result)
    files.outputs.finish()
    return result


def _backbone(job: MetaJob) -> nn.Module:
    if not job.from_scratch:
        return load_model(job.backbone, job.weights, job.adapter)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(job.seed)
        model = models.build(str(job.backbone), pretrained=False).eval()
    return model.to(memory_format=torch.channels_last)


def _choose_what_trains(model: nn.Module, job: MetaJob) -> None:
    if job.method == FROZEN:
        if not origin_of(model):  # so that it is saved as an adapter, without its weights
            record_origin(model, Origin(None, source_fingerprint(model)))
        model.requires_grad_(False)
    elif not (job.from_scratch or job.adapter):
        prepare(model, job.method or Job.method, seed=job.seed)
