"""`meta_train`: checks its arguments, and trains a head and its backbone on episodes."""

from torch import nn

from dnc_ext.data import Images, ImageSet, as_image_set
from dnc_ext.errors import InputError
from dnc_ext.fewshot import Episodes, Head, sample_episodes
from dnc_ext.files import StrPath
from dnc_ext.inference.embedding import map_shape
from dnc_ext.models import device_of, evaluating, record_input_spec, unwrapped
from dnc_ext.progress import Progress
from dnc_ext.recipes.episodic import Curriculum, Episodic, Epochs, PretrainedEpisodic
from dnc_ext.settings import POSITIVE, between
from dnc_ext.training.loop import OnStep, Training, train
from dnc_ext.training.recipe import Settings

VALIDATION_WAYS, VALIDATION_QUERIES = 5, 16
VALIDATE_EVERY = 20  # epochs
MAX_COUNT = 100_000


def meta_train(
    model: nn.Module,
    head: Head,
    images: Images,
    validation: Images,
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
    checkpoint: StrPath | None = None,
    progress: Progress = True,
    on_step: OnStep | None = None,
) -> Training:
    """Trains, in place, the head and whatever requires grad in `model`, on labeled `images`.

    Args:
        model: Gives feature maps (N, d, h, w), with d = `head.channels`.
        validation: Labeled images of other classes. The weights that did best on them are kept.
        pretrained: Take Adam at a low rate, and freeze BatchNorm's statistics.
        ways, shots, queries: An episode's classes, and the support and query images of each.
        epochs, stages: The rate falls tenfold after each stage. The defaults suit Conv-4.
        validate_every, validation_episodes: After how many epochs, and on how many episodes.
        learning_rate, size, seed, precision, checkpoint, progress, on_step: As in `conform`.

    Returns:
        What `conform` does. Its findings are the best `validation` accuracy and its `best_epoch`.

    Raises:
        InputError: A number is out of range, or there are too few classes or images for it.

    Example:
        >>> train, val, test = split_classes("birds")
        >>> meta_train(model, FRN(640), train, val, pretrained=True, ways=5, epochs=40)
    """
    images, validation = as_image_set(images), as_image_set(validation)
    curriculum = Curriculum(ways, shots, queries, epochs, stages, validate_every)
    check_curriculum(curriculum, head, images, seed, learning_rate)
    episodes = validation_episodes_of(validation, shots, validation_episodes)
    model = unwrapped(model)
    validation = validation.read_as(spec := images.input_spec(model, size))
    channels = map_shape(model, spec.size, images=len(validation))[0]
    if channels != head.channels:
        raise InputError(f"the head takes {head.channels} channels, but the model gives {channels}")
    if not any(weight.requires_grad for weight in (*model.parameters(), *head.parameters())):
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
    head.to(device_of(model))
    recipe = kind(model, images, spec, precision, settings, head, drawn, (validation, episodes))
    with evaluating(head):
        if isinstance(recipe, PretrainedEpisodic):
            with recipe.student.modes(live_statistics=False):
                recipe.set_temperature()
        head.train()
        training = train("episodic", recipe, checkpoint=checkpoint, on_step=on_step)
    record_input_spec(model, spec)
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
        between(least, MAX_COUNT).require(name, value)
    POSITIVE.check("learning_rate", learning_rate)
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
