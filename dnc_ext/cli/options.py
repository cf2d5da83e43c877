"""The arguments that several commands share."""

from collections.abc import Callable
from dataclasses import dataclass
from inspect import Signature, get_annotations, signature
from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import Argument, Option

from dnc_ext.pipelines.job import AdaptJob

T = TypeVar("T")

Data = Annotated[Path, Argument(help="A folder with one folder of images per class.")]
Images = Annotated[Path, Argument(help="Any tree of images, or one image.")]
Labels = Annotated[
    Path | None,
    Option(metavar="CSV", help="A table of file and class, in place of class folders."),
]
Model = Annotated[
    str | None,
    Option(help="A model's name, or a weights file. Default: the adapter's, or ResNet-18."),
]
Weights = Annotated[
    Path | None, Option(metavar="FILE", help="Local weights for the architecture --model.")
]
Layout = Annotated[
    str | None, Option(help="DATA is this data set, such as chestx or cub, as it is published.")
]
AllClasses = Annotated[
    bool, Option("--all-classes", help="Keep the classes that a head was trained on.")
]
Size = Annotated[int | None, Option(help="Input size in pixels. Default: the model's.")]
Seed = Annotated[int, Option(help="Seeds the episodes.")]
Device = Annotated[str, Option(help="cpu, cuda, cuda:N, or auto for a GPU if there is one.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON, and nothing else.")]
Algorithm = Annotated[str, Option(help="The convolution kernels: auto, fused or composed.")]


@dataclass
class OfModel:
    """The options that choose a model to use."""

    adapter: Annotated[
        Path | None, Option(metavar="FILE", help="An adapter. It brings its model and size.")
    ] = None
    model: Model = None
    weights: Weights = None
    size: Size = None
    device: Device = AdaptJob.device


@dataclass
class OfAdaptation:
    """The options of `dnc adapt` and `dnc run`."""

    model: Annotated[str, Option(help="A model's name, or a weights file.")] = AdaptJob.model
    weights: Weights = None
    size: Size = None
    flip: Annotated[
        bool | None,
        Option("--flip/--no-flip", help="Train on mirror images too, as by default. Not for text."),
    ] = None
    rotate: Annotated[
        bool, Option("--rotate", help="Train on quarter turns too, for images with no up.")
    ] = False
    method: Annotated[
        str, Option(help="What trains, such as atoms, dc-9 (the paper's), lora-3 or full.")
    ] = AdaptJob.method
    recipe: Annotated[
        str, Option(help="How it trains: neighbors, simclr, byol, startup or dynamic-distillation.")
    ] = AdaptJob.recipe
    protocol: Annotated[
        str, Option(help="Whose settings simclr and byol follow: paper or benchmark.")
    ] = AdaptJob.protocol
    source: Annotated[
        Path | None,
        Option(metavar="DIR", help="Labeled source images, for startup and dynamic-distillation."),
    ] = None
    source_per_class: Annotated[
        int | None, Option(help="Take at most so many of each source class.")
    ] = None
    steps: Annotated[int | None, Option(help="Training steps. Default: the recipe's.")] = None
    batch_size: Annotated[int | None, Option(help="Images in a step. Default: the recipe's.")] = (
        None
    )
    l1: Annotated[float, Option(help="The weight of the coefficients' sparsity.")] = AdaptJob.l1
    seed: Annotated[int, Option(help="Seeds the atoms and the training.")] = AdaptJob.seed
    device: Device = AdaptJob.device
    algorithm: Algorithm = AdaptJob.algorithm


def taking(group: type) -> Callable[[T], T]:
    """Gives a command the fields of `group` as further options, which arrive in its **shared."""

    def extend(command: Any) -> Any:
        *own, _shared = signature(command).parameters.values()
        command.__signature__ = Signature([*own, *signature(group).parameters.values()])
        command.__annotations__ |= get_annotations(group)
        return command

    return extend


def job_from(kind: Callable[..., T], arguments: dict[str, Any], **parsed: Any) -> T:
    """A job has a field for each of its command's arguments, but for --json."""
    given = arguments | arguments.get("shared", {}) | parsed
    return kind(**{name: given[name] for name in given if name not in ("as_json", "shared")})
