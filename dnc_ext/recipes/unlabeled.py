"""`conform`: checks its arguments, and trains with one of the recipes for unlabeled images."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from dnc_ext import distributed
from dnc_ext.adapt.bands import taking
from dnc_ext.data import Images, ImageSet, PixelStore, as_image_set
from dnc_ext.data.screening import Screened, only, screen
from dnc_ext.errors import InputError, in_context, require_one_of, warn
from dnc_ext.files import StrPath
from dnc_ext.inference.embedding import embed
from dnc_ext.inference.feature_rows import require_finite
from dnc_ext.models import device_of, unwrapped
from dnc_ext.progress import Progress
from dnc_ext.recipes.arguments import check_training
from dnc_ext.recipes.byol import BYOL
from dnc_ext.recipes.distillation import DynamicDistillation
from dnc_ext.recipes.neighbors.advice import Advice, check_support
from dnc_ext.recipes.neighbors.density import well_spread
from dnc_ext.recipes.neighbors.outside import Outside, TeacherLike
from dnc_ext.recipes.neighbors.recipe import Neighbors
from dnc_ext.recipes.paper import PROTOCOLS, PaperRecipe
from dnc_ext.recipes.simclr import SimCLR
from dnc_ext.recipes.source_domain import Source, SourceRecipe
from dnc_ext.recipes.startup import Startup
from dnc_ext.settings import MOST_IMAGES, PRECISION, between
from dnc_ext.training.checkpoint import earlier_findings
from dnc_ext.training.loop import OnStep, Training, train
from dnc_ext.training.recipe import Recipe, Settings
from dnc_ext.training.student import Student, Views

RECIPES: dict[str, type[Recipe]] = {
    "neighbors": Neighbors,
    "simclr": SimCLR,
    "byol": BYOL,
    "startup": Startup,
    "dynamic-distillation": DynamicDistillation,
}


def conform(
    model: nn.Module,
    images: Images,
    recipe: str = "neighbors",
    *,
    steps: int | None = None,
    size: int | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    flip: bool = True,
    rotate: bool = False,
    min_crop: float | None = None,
    protocol: str = "paper",
    precision: str = "auto",
    far: float | None = None,
    teacher: TeacherLike | Outside | None = None,
    teacher_size: int | None = None,
    support: Images | None = None,
    max_images: int | None = None,
    source: Images | None = None,
    source_classifier: nn.Linear | None = None,
    checkpoint: StrPath | None = None,
    capture: bool = True,
    progress: Progress = True,
    on_step: OnStep | None = None,
) -> Training:
    """Trains, in place and on its own device, whatever requires grad in `model`.

    If torch.distributed is initialised, the ranks share each batch.

    Args:
        model: Maps images (N, C, size, size) to features (N, d) or (N, d, h, w). See `prepare`.
        images: At least two. No label of theirs is read. Blank ones and copies are left out.
        steps, batch_size, learning_rate: Default to the recipe's, and `size` to the model's.
        recipe: "neighbors", "simclr", "byol", "startup" or "dynamic-distillation".
        seed: Of every draw. The same call gives the same weights.
        protocol: What "simclr" and "byol" follow: the "paper", or the code of its "benchmark".
        flip, rotate: Whether a mirror, and a quarter turn, keep an image in its class.
        min_crop: The smallest share of an image's area in a view.
        precision: Of the products: "float32", "bfloat16", or "auto" for the device's fastest.
        far: For "neighbors": 0 to 1, in place of its judgement of how far the domain is.
        teacher: For "neighbors": another model that describes the images once, by name or itself;
            or its features, as (N, d) in the order of `images` or as a file from `dnc embed`.
        teacher_size: Its input's side. By default its own, but at most 224 if it is given by name.
        support: For "neighbors": labeled images, which choose how much of the change is kept.
        max_images: For "neighbors": look at every image, and train on a well-spread choice of so
            many, up to 8,192. By default it takes a random 4,096.
        source, source_classifier: For "startup" and "dynamic-distillation": labeled images of the
            model's own domain, and optionally its classifier for them.
        checkpoint: A file to save to now and then. The same call resumes from it.
        capture: On a GPU, replay the step as a CUDA graph, unless the model has hooks.
        progress: Whether to show it, or a function to call with (title, done, total).
        on_step: Called with (steps taken, loss) for each step. A GPU reports 25 at a time.

    Returns:
        The resolved settings, each step's loss, and the recipe's findings and notes.

    Raises:
        InputError: An argument cannot be used, or the checkpoint is another run's.
        DncError: The loss stopped being finite. After any error, the model is as it was.

    Example:
        >>> prepare(model)
        >>> training = conform(model, load_images("tiles"), size=64)
    """
    kind = _kind(recipe)
    check_protocol(recipe, protocol)
    if far is not None and not (recipe == "neighbors" and 0 <= far <= 1):
        raise InputError(f"far must be from 0 to 1, and is for the recipe neighbors; got {far}")
    PRECISION.require("precision", precision)
    check_training(model := unwrapped(model), steps, seed, batch_size, learning_rate, min_crop)
    check_advice(recipe, teacher, teacher_size, support, max_images)
    source = _checked_source(recipe, source, source_classifier)
    progress, earlier = distributed.leads() and progress, earlier_findings(checkpoint)
    images, support = as_image_set(images), None if support is None else as_image_set(support)
    if not (teacher is None or isinstance(teacher, Outside)):
        teacher = Outside(teacher, teacher_size, images)
    if support is not None:
        check_support(support)
    if max_images:
        images = surveyed(images, model, size, max_images, progress)
    images = bank_of(images, recipe, max_images)
    spec = images.input_spec(model, size, widen=True)
    between(3).require("size", spec.size)
    theirs = source.input_spec(model, size) if source else spec  # which keeps its own range
    if theirs.channels != spec.channels:
        raise InputError(f"the recipe {recipe} takes three bands, as in --bands 4,3,2")
    if support is not None:
        support.store(spec, progress=progress)  # so that a bad file is refused now
    pixels = images.store(spec, progress=progress)
    screened = _screened(pixels, checkpoint, earlier)
    pixels = only(pixels, screened.kept)
    batch_size = min(batch_size or kind.batch_size, len(pixels))
    min_crop = min_crop or kind.augmentation.min_crop
    epoch = source if source and kind.epochs_of_source else pixels
    settings = Settings(
        steps=steps or kind.default_steps(len(epoch), batch_size),
        batch_size=batch_size,
        seed=seed,
        augmentation=replace(kind.augmentation, flip=flip, rotate=rotate, min_crop=min_crop),
        learning_rate=learning_rate,
        progress=progress,
        steps_given=steps is not None,
        protocol=protocol,
        far=far,
        earlier=earlier,
    )
    advice = Advice(support=support)
    if teacher is not None:
        found = teacher.features(images, device_of(model), progress)
        features = [each[screened.kept] for each in found]
        advice = Advice(features, teacher.identity or features[0], support)
    with taking(model, spec):
        student = Student(model, pixels, spec, precision)
        extra: list[Any] = [advice] if issubclass(kind, Neighbors) else []
        if source:
            labels, store = source.labeling.indices, source.store(theirs, progress=progress)
            views = Views(store, spec, student.device, student.dtype)
            extra.append(Source(views, labels, len(source.classes), source_classifier))
        with student.modes(live_statistics=False):
            chosen = kind(student, settings, *extra)
        chosen.findings.update(screened.counts())
        chosen.notes[:0] = screened.notes()
        return train(recipe, chosen, checkpoint=checkpoint, capture=capture, on_step=on_step)


def needs_source(recipe: str) -> bool:
    """Whether the recipe also trains on labeled source images."""
    return issubclass(_kind(recipe), SourceRecipe)


def _screened(
    pixels: PixelStore, checkpoint: StrPath | None, earlier: dict[str, float]
) -> Screened:
    found = screen(pixels)
    # A checkpoint of version 0.1 has no counts, and trained on every image.
    resumes = checkpoint is not None and Path(checkpoint).expanduser().exists()
    keeps_all = distributed.shared(resumes and not found.counts().keys() & earlier.keys())
    if len(found.kept) < 2:
        warn("all or all but one of the images are blank or the same; training on them anyway")
    return Screened(list(range(len(pixels))), [], {}) if keeps_all or len(found.kept) < 2 else found


def _kind(recipe: str) -> type[Recipe]:
    require_one_of("recipe", recipe, RECIPES)
    return RECIPES[recipe]


def _checked_source(
    recipe: str, source: Images | None, classifier: nn.Linear | None
) -> ImageSet | None:
    if not needs_source(recipe):
        if source is not None or classifier is not None:
            raise InputError(f"the recipe {recipe} takes no source and no source_classifier")
        return None
    if source is None:
        raise InputError(f"the recipe {recipe} needs source=: labeled images of the model's domain")
    source = as_image_set(source)
    with in_context("cannot use the source: "):
        if len(source.labeling.indices.unique()) < 2:
            raise InputError("the images are all of one class")
    classes = len(source.classes)
    if classifier is not None and not (
        isinstance(classifier, nn.Linear) and classifier.out_features == classes
    ):
        raise InputError(
            f"source_classifier must be an nn.Linear to the source's {classes} classes"
        )
    return source


def check_protocol(recipe: str, protocol: str) -> None:
    require_one_of("protocol", protocol, PROTOCOLS)
    if protocol != "paper" and not issubclass(_kind(recipe), PaperRecipe):
        raise InputError(f"only simclr and byol have the protocol {protocol!r}, not {recipe}")


def check_advice(
    recipe: str, teacher: object, teacher_size: int | None, support: object, max_images: int | None
) -> None:
    between(3).check("teacher_size", teacher_size)
    between(2, MOST_IMAGES).check("max_images", max_images)
    if teacher_size and teacher is None:
        raise InputError("the teacher's size is given, but no teacher")
    given = {"teacher": teacher, "support": support, "max_images": max_images}
    for name, value in given.items():
        if value is not None and not issubclass(_kind(recipe), Neighbors):
            raise InputError(f"only the recipe neighbors takes {name}, not {recipe}")


def surveyed(
    images: ImageSet, model: nn.Module, size: int | None, count: int, progress: Progress
) -> ImageSet:
    """A well-spread choice of `count` images, after one pass of the model over all of them."""
    if len(images) <= count:
        return images
    features = require_finite(embed(model, images, size=size, precision="auto", progress=progress))
    return images.subset(distributed.shared(well_spread(features, count)))


def bank_of(images: ImageSet, recipe: str, max_images: int | None = None) -> ImageSet:
    """The images that the recipe trains on: all, or a fixed random choice."""
    limit = max_images or _kind(recipe).max_images
    if len(images) < 2:
        raise InputError(f"conform needs at least 2 images, but got {len(images)}")
    return images.split(limit)[0] if limit and len(images) > limit else images
