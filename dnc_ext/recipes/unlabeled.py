"""`conform`: checks its arguments, and trains with one of the recipes for unlabeled images."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from torch import nn

from dnc_ext import distributed
from dnc_ext.adapt.bands import taking
from dnc_ext.data import Images, ImageSet, PixelStore, as_image_set
from dnc_ext.data.screening import Screened, only, screen
from dnc_ext.errors import InputError, require_one_of, warn
from dnc_ext.files import StrPath
from dnc_ext.models import unwrapped
from dnc_ext.progress import Progress
from dnc_ext.recipes.arguments import check_training
from dnc_ext.recipes.byol import BYOL
from dnc_ext.recipes.distillation import DynamicDistillation
from dnc_ext.recipes.neighbors.recipe import Neighbors
from dnc_ext.recipes.neighbors.second_teacher import TeacherLike
from dnc_ext.recipes.options import Options, UnlabeledRecipe
from dnc_ext.recipes.simclr import SimCLR
from dnc_ext.recipes.startup import Startup
from dnc_ext.settings import PRECISION, between
from dnc_ext.training.checkpoint import earlier_findings
from dnc_ext.training.loop import OnStep, Training, train
from dnc_ext.training.recipe import Settings
from dnc_ext.training.student import Student

RECIPES: dict[str, type[UnlabeledRecipe]] = {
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
    teacher: TeacherLike | None = None,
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

    "neighbors" also leaves a read-out beside the model, which `embed` and all that builds on it
    use. With `steps=0` it does only that.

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
        far: For "neighbors": over 0.5 trains as for an unfamiliar domain, and else gently.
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
    options = options_for(
        recipe,
        protocol=protocol,
        far=far,
        teacher=teacher,
        teacher_size=teacher_size,
        support=support,
        max_images=max_images,
        source=source,
        source_classifier=source_classifier,
    )
    return conform_with(
        model,
        as_image_set(images),
        recipe,
        options,
        steps=steps,
        size=size,
        seed=seed,
        batch_size=batch_size,
        learning_rate=learning_rate,
        flip=flip,
        rotate=rotate,
        min_crop=min_crop,
        precision=precision,
        checkpoint=checkpoint,
        capture=capture,
        progress=progress,
        on_step=on_step,
    )


def takes(recipe: str, option: str) -> bool:
    require_one_of("recipe", recipe, RECIPES)
    return option in (each.name for each in fields(RECIPES[recipe].options))


def options_for(recipe: str, **arguments: Any) -> Options:
    """The recipe's own, from those arguments of `conform`. Any that it does not take is refused."""
    require_one_of("recipe", recipe, RECIPES)
    if arguments.get("protocol") == "paper":  # the default, which every recipe follows
        del arguments["protocol"]
    given = {name: value for name, value in arguments.items() if value is not None}
    for name in given:
        if not takes(recipe, name):
            others = " and ".join(other for other in RECIPES if takes(other, name))
            raise InputError(f"the recipe {recipe} takes no {name}, which is for {others}")
    return RECIPES[recipe].options(**given)


def conform_with(
    model: nn.Module,
    images: ImageSet,
    recipe: str,
    options: Options,
    *,
    steps: int | None = None,
    size: int | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    flip: bool = True,
    rotate: bool = False,
    min_crop: float | None = None,
    precision: str = "auto",
    checkpoint: StrPath | None = None,
    capture: bool = True,
    progress: Progress = True,
    on_step: OnStep | None = None,
) -> Training:
    """`conform`, for a caller that has made the `options_for` the recipe beforehand."""
    kind, model = RECIPES[recipe], unwrapped(model)
    PRECISION.require("precision", precision)
    check_training(model, steps, seed, batch_size, learning_rate, min_crop, options.least_steps)
    if len(images) < 2:
        raise InputError(f"conform needs at least 2 images, but got {len(images)}")
    if steps == 0:  # which saves no checkpoint
        _refuse_unfinished(checkpoint)
        checkpoint = None
    progress, earlier = distributed.leads() and progress, earlier_findings(checkpoint)
    options.load(images)
    images = options.chosen(model, options.candidates(images), size, progress)
    spec = images.input_spec(model, size, widen=True)
    between(3).require("size", spec.size)
    for others, theirs in options.other_images(model, spec):
        others.store(theirs, progress=progress)  # so that a bad file is refused now
    screened = _screened(pixels := images.store(spec, progress=progress), checkpoint, earlier)
    pixels = only(pixels, screened.kept)
    batch_size = min(batch_size or kind.batch_size, len(pixels))
    min_crop = min_crop or kind.augmentation.min_crop
    settings = Settings(
        steps=kind.default_steps(options.epoch(len(pixels)), batch_size)
        if steps is None
        else steps,
        batch_size=batch_size,
        seed=seed,
        augmentation=replace(kind.augmentation, flip=flip, rotate=rotate, min_crop=min_crop),
        learning_rate=learning_rate,
        progress=progress,
        steps_given=steps is not None,
        earlier=earlier,
    )
    with taking(model, spec):
        student = Student(model, pixels, spec, precision)
        arguments = options.arguments(student, images.subset(screened.kept), progress)
        with student.modes(live_statistics=False):
            chosen = kind(student, settings, *arguments)
        chosen.findings.update(screened.counts())
        chosen.notes[:0] = screened.notes()
        return train(recipe, chosen, checkpoint=checkpoint, capture=capture, on_step=on_step)


def _has_begun(checkpoint: StrPath | None) -> bool:
    return distributed.shared(checkpoint is not None and Path(checkpoint).expanduser().exists())


def _refuse_unfinished(checkpoint: StrPath | None) -> None:
    """A command removes its checkpoint as it ends, which would lose another run's work."""
    if _has_begun(checkpoint):
        raise InputError(
            f"{checkpoint} is the checkpoint of a training, but this run only fits a read-out; "
            "to resume it, give its model and settings again, or else delete it"
        )


def _screened(
    pixels: PixelStore, checkpoint: StrPath | None, earlier: dict[str, float]
) -> Screened:
    found = screen(pixels)
    # A checkpoint of the first release has no counts, and trained on every image.
    keeps_all = distributed.shared(
        _has_begun(checkpoint) and not found.counts().keys() & earlier.keys()
    )
    if len(found.kept) < 2:
        warn("all or all but one of the images are blank or the same; using them anyway")
    return Screened(list(range(len(pixels))), [], {}) if keeps_all or len(found.kept) < 2 else found
