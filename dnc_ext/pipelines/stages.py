"""The steps that the commands and a grid's cells share."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from dnc_ext import models
from dnc_ext.checkpoint_file import summary_of
from dnc_ext.data import ImageSet
from dnc_ext.devices import choose_device as choose_device
from dnc_ext.errors import InputError
from dnc_ext.fewshot import Episodes, Score, sample_episodes
from dnc_ext.fewshot.evaluation import classify
from dnc_ext.inference import embed
from dnc_ext.ops import native

SHOTS = (5, 1)  # the most first, so that a class too small is told all that it needs

Say = Callable[[str], None]  # tells the user a line
Summaries = dict[str, dict[str, float]]  # "mean" and "ci95", for "1-shot" and so on


def ready_backend(device: torch.device, algorithm: str) -> str:
    """Whose kernels will run. Builds ours now, so that no stage's time includes that."""
    if algorithm == "fused":
        native.library(native.backend(device))  # raises, with the remedy
    return native.backend(device) if native.available(device) else "torch"


def split_images(images: ImageSet, share: float) -> tuple[ImageSet, ImageSet]:
    unlabeled, labeled = images.split(share)
    if len(unlabeled) < 2:
        raise InputError(f"an unlabeled share of {share} gives one image, but training needs two")
    return unlabeled, labeled


def check_size(model: nn.Module, size: int) -> None:
    with torch.no_grad(), models.trying_size(size):
        models.features(model, torch.zeros(1, 3, size, size))


def draw_episodes(labeled: ImageSet, count: int = 600) -> dict[str, Episodes]:
    labels = labeled.require_labels()
    return {f"{k}-shot": sample_episodes(labels, labeled.classes, k, episodes=count) for k in SHOTS}


def score_model(
    model: nn.Module,
    images: ImageSet,
    size: int,
    episodes: dict[str, Episodes],
    classifier: str,
    progress: bool,
) -> dict[str, Score]:
    return score_features(embed(model, images, size=size, progress=progress), episodes, classifier)


def score_features(
    features: Tensor, episodes: dict[str, Episodes], classifier: str
) -> dict[str, Score]:
    return {name: classify(features, episodes[name], classifier) for name in sorted(episodes)}


def summaries(scores: Mapping[str, Score]) -> Summaries:
    return {name: {"mean": score.mean, "ci95": score.ci95} for name, score in scores.items()}


def gains(before: Mapping[str, Score], after: Mapping[str, Score]) -> Summaries:
    return summaries({name: after[name].gain_over(before[name]) for name in after})


@contextmanager
def dropping_if_empty(checkpoint: Path) -> Iterator[None]:
    """After an error, removes a new checkpoint without a step: it would refuse other settings."""
    is_new = not checkpoint.exists()
    try:
        yield
    except Exception:
        if is_new and (saved := summary_of(checkpoint)) and not saved.steps:
            checkpoint.unlink(missing_ok=True)
        raise


@contextmanager
def timed(seconds: dict[str, float], stage: str) -> Iterator[None]:
    """Adds to the stage's time. Each stage ends by reading a result, so a GPU has finished."""
    start = time.perf_counter()
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise InputError(f"out of memory in the {stage} stage; try a smaller size") from error
    seconds[stage] = seconds.get(stage, 0) + time.perf_counter() - start
