"""`meta_train`: checks its arguments, and trains a head and its backbone on episodes."""

import math
import os
from numbers import Integral

from torch import nn
from torch.utils.data import Dataset

from dnc_ext.data import ImageSet, as_image_set
from dnc_ext.errors import InputError
from dnc_ext.fewshot import Episodes, Head, sample_episodes
from dnc_ext.inference.embedding import map_shape
from dnc_ext.models import device_of, evaluating, preprocessing_of, record_preprocessing
from dnc_ext.recipes.episodic import (
    Curriculum,
    Episodic,
    Epochs,
    FrozenStudent,
    MapStudent,
    PretrainedEpisodic,
)
from dnc_ext.training.loop import Training, train
from dnc_ext.training.recipe import Settings

VALIDATION_WAYS, VALIDATION_QUERIES = 5, 16
VALIDATE_EVERY = 20  # epochs
MAX_COUNT = 100_000


def meta_train(
    model: nn.Module,
    head: Head,
    images: ImageSet | Dataset,
    validation: ImageSet | Dataset,
    *,
    pretrained: bool = False,
    ways: int = 20,
    shots: int = 5,
    queries: int = 15,
    epochs: int = 800,
    stages: int = 2,
    validate_every: int = VALIDATE_EVERY,
    validation_episodes: int = 1000,
    learning_rate: float | None = None,
    size: int | None = None,
    seed: int = 0,
    precision: str = "auto",
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Training:
    """Trains, in place, the head and whatever requires grad in `model`, on labeled `images`.

    The defaults are the published ones for Conv-4. `pretrained` takes Adam at a low rate, and
    freezes BatchNorm's statistics. The weights that did best on `validation`, whose classes should
    be others, are kept. `checkpoint` is as in `conform`.
    """
    images, validation = as_image_set(images), as_image_set(validation)
    curriculum = Curriculum(ways, shots, queries, epochs, stages, validate_every)
    check_curriculum(curriculum, head, images, seed, learning_rate)
    episodes = validation_episodes_of(validation, shots, validation_episodes)
    preprocessing = preprocessing_of(model, size)
    channels = map_shape(model, preprocessing.size, images=len(validation))[0]
    if channels != head.channels:
        raise InputError(f"the head takes {head.channels} channels, but the model gives {channels}")
    trains = any(weight.requires_grad for weight in model.parameters())
    if not trains and not any(weight.requires_grad for weight in head.parameters()):
        raise InputError("neither the model nor the head has anything to train")

    kind = PretrainedEpisodic if pretrained else Episodic
    drawn = Epochs(images.require_labels(), curriculum, seed)
    settings = Settings(
        steps=drawn.ends[-1],
        batch_size=ways * (shots + queries),
        seed=seed,
        augmentation=kind.augmentation,
        learning_rate=learning_rate,
        progress=progress,
    )
    student = (MapStudent if trains else FrozenStudent)(
        model, images, preprocessing, precision, progress
    )
    recipe = kind(student, settings, head.to(device_of(model)), drawn, (validation, episodes))
    with evaluating(head):
        if isinstance(recipe, PretrainedEpisodic):
            with student.modes(live_statistics=False):
                recipe.set_temperature()
        head.train()
        training = train("episodic", recipe, checkpoint=checkpoint)
    record_preprocessing(model, preprocessing)
    return training


def validation_episodes_of(images: ImageSet, shots: int, count: int) -> Episodes:
    labels, ways = images.require_labels(), min(VALIDATION_WAYS, max(2, len(images.classes)))
    return sample_episodes(
        labels, images.classes, shots, ways=ways, queries=VALIDATION_QUERIES, episodes=count
    )


def check_curriculum(
    curriculum: Curriculum, head: Head, images: ImageSet, seed: int, learning_rate: float | None
) -> None:
    for name, value in vars(curriculum).items():
        least = {"ways": 2, "shots": head.least_shots}.get(name, 1)
        if not isinstance(value, Integral) or not least <= int(value) <= MAX_COUNT:
            raise InputError(f"{name} must be from {least} to {MAX_COUNT:,}, not {value!r}")
    if learning_rate is not None and not 0 < learning_rate < math.inf:
        raise InputError(f"learning_rate must be a positive number, not {learning_rate}")
    # What an evaluation would refuse: too few classes, or one that no episode could use.
    sample_episodes(
        images.require_labels(),
        images.classes,
        curriculum.shots,
        ways=curriculum.ways,
        queries=curriculum.queries,
        episodes=2,
        seed=seed,
    )
