"""The heads' job: split the classes, score, meta-train, score again, and save."""

import logging
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import nn

from dnc_ext import models
from dnc_ext.adapt import check_method, prepare
from dnc_ext.adapt.fingerprint import source_fingerprint
from dnc_ext.commands.eval import HEAD_PROTOCOL
from dnc_ext.commands.shared.outputs import Outputs, dropping_if_empty, write_result
from dnc_ext.commands.shared.scores import compared, described, draw_episodes
from dnc_ext.commands.shared.stages import ready_model, result_of, timed, untrained
from dnc_ext.data import split_classes
from dnc_ext.devices import choose_device
from dnc_ext.errors import InputError
from dnc_ext.fewshot import Score, evaluate_head, save_with_head
from dnc_ext.fewshot.heads import build_head, check_head
from dnc_ext.inference.embedding import map_shape
from dnc_ext.models.info import Origin, note, origin_of
from dnc_ext.recipes import meta_train
from dnc_ext.recipes.episodic import (
    OVERSIZE,
    VALIDATE_EVERY,
    Curriculum,
    check_curriculum,
    validation_episodes_of,
)
from dnc_ext.settings.groups import Preparing
from dnc_ext.settings.research import FROZEN, MetaTrain
from dnc_ext.training import Training, reusing_memory

Scores = dict[str, Score]

TEST_WAYS, PETS_WAYS = 5, 10
# The published (ways, epochs, stages), from scratch or else pretrained.
FROM_SCRATCH, PRETRAINED = {"conv4": (20, 800, 2), "resnet12": (10, 1200, 3)}, (10, 20, 2)


def curriculum_of(job: MetaTrain, classes: int) -> Curriculum:
    """The published one, with no more ways than there are training `classes`."""
    ways, epochs, stages = FROM_SCRATCH[str(job.backbone)] if job.from_scratch else PRETRAINED
    ways = PETS_WAYS if job.layout == "pets" else ways
    ways = min(classes, ways * 3 // 2 if job.training.shots == 1 else ways)
    ways, epochs = job.given().get("ways", ways), job.given().get("epochs", epochs)
    return Curriculum(
        ways, job.training.shots, job.training.queries, epochs, stages, VALIDATE_EVERY
    )


class MetaRun:
    """Building one refuses all that it can without long work."""

    def __init__(self, job: MetaTrain) -> None:
        how = job.training
        check_head(how.head)
        if how.method not in (None, FROZEN):
            check_method(str(how.method))
        self.job, self.device = job, choose_device(job.network.device)
        self.split = split_classes(job.data, job.split, seed=job.split_seed, layout=job.layout)
        self.seconds: dict[str, float] = {}
        if job.from_scratch:
            self.model = untrained(str(job.backbone), how.seed)
        else:
            self.model = ready_model(job.network.changed(model=job.backbone))
        spec = self.split.train.input_spec(self.model, job.network.size)
        models.record_input_spec(self.model, spec)
        self.size = spec.size
        cached = self.split if how.method == FROZEN else self.split[1:]
        channels = map_shape(self.model, self.size, images=max(map(len, cached)))[0]
        self.head = build_head(how.head, channels, how.seed)
        if self.head.tdm and not job.from_scratch:
            self.head.tdm.neutralize()
        self.curriculum = curriculum_of(job, len(self.split.train.classes))
        check_curriculum(self.curriculum, self.head, self.split.train, how.seed, how.learning_rate)
        self.train_size = self.size * (1 if how.method == FROZEN else OVERSIZE)
        self.split.train.require_room(self.train_size)
        validation_episodes_of(self.split.val, how.shots, 2)
        ways = min(TEST_WAYS, max(2, len(self.split.test.classes)))
        protocol = HEAD_PROTOCOL | {"ways": ways, "episodes": how.episodes}
        self.episodes = draw_episodes(self.split.test, (1, 5), **protocol)

    def run(self, checkpoint: Path, progress: bool = True) -> tuple[Scores, Training, Scores]:
        """Scores, trains or goes on from `checkpoint`, and scores again."""
        sizes = self.train_size, self.size, self.size
        with timed(self.seconds, "decode"):  # first, so that no bad file follows a long score
            for images, size in zip(self.split, sizes, strict=True):
                images.store(images.input_spec(self.model, size), progress=progress)
        return self.score(progress), self.train(checkpoint, progress), self.score(progress)

    def score(self, progress: bool = True) -> Scores:
        model, head = self.model.to(self.device), self.head.to(self.device)
        with timed(self.seconds, "evaluate"):
            return evaluate_head(model, head, self.split.test, self.episodes, progress=progress)

    def train(self, checkpoint: Path, progress: bool = True) -> Training:
        job, how, (train, val, _) = self.job, self.job.training, self.split
        _choose_what_trains(self.model.to(self.device), job)
        with timed(self.seconds, "train"), dropping_if_empty(checkpoint), reusing_memory():
            return meta_train(
                self.model,
                self.head,
                train,
                val,
                pretrained=not job.from_scratch,
                validation_episodes=max(2, how.episodes // 10),
                learning_rate=how.learning_rate,
                seed=how.seed,
                precision=how.precision or "auto",
                checkpoint=checkpoint,
                progress=progress,
                **asdict(self.curriculum),
            )

    def save(self, path: Path) -> None:
        seen = self.split.train.classes + self.split.val.classes
        save_with_head(self.model, self.head, path, seen=seen)


def execute(job: MetaTrain) -> dict[str, Any]:
    """Does the job, writes its two files, and returns the content of result.json."""
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise InputError(
            "meta-train runs on one device; start it without torchrun, "
            "or share out several trainings with dnc benchmark"
        )
    outputs, run = Outputs(job), MetaRun(job)
    plan, counts = run.curriculum, "/".join(str(len(images.classes)) for images in run.split)
    logging.getLogger(__name__).info(
        f"Training {job.training.head} on {models.architecture_of(run.model)} for {plan.epochs} "
        f"epochs of {plan.ways}-way {plan.shots}-shot episodes, with {counts} classes, "
        f"at size {run.size}, on {run.device}"
    )
    before, training, after = run.run(job.checkpoint)
    result = result_of(job, run.model, device=str(run.device), **asdict(plan)) | {
        **compared(untrained=before, trained=after),
        "seconds": run.seconds,
        "classes": {part: images.classes for part, images in run.split._asdict().items()},
        "evaluation": described(run.episodes),
        "training": asdict(training),
    }
    with outputs.writing():
        run.save(job.files[0])
        write_result(job.files[1], result)
    return result


def _choose_what_trains(model: nn.Module, job: MetaTrain) -> None:
    if job.training.method == FROZEN:
        if not origin_of(model):  # so that it is saved as an adapter, without its weights
            note(model, origin=Origin(None, source_fingerprint(model)))
        model.requires_grad_(False)
    elif not (job.from_scratch or job.network.adapter):
        prepare(model, job.training.method or Preparing.method, seed=job.training.seed)
