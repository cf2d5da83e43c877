"""One validated record for each job, without torch. A field is a flag, a key of a grid file and a
line of result.json at once. Here is what several jobs share; their own records lie beside it.
"""

import math
from collections.abc import Callable
from dataclasses import MISSING, asdict, dataclass, field, fields
from numbers import Integral
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, dataclass_transform

from dnc_ext.errors import InputError

RESULT_FORMAT = 1
DEFAULT_MODEL = "resnet18.a1_in1k"
MOST_IMAGES = 8192  # that `neighbors` can describe in 4 GB


class Rule(NamedTuple):
    wanted: str
    accepts: Callable[[Any], bool]

    def check(self, name: str, value: Any) -> None:
        """None passes, since it leaves the value to the job."""
        if value is not None:
            self.require(name, value)

    def require(self, name: str, value: Any) -> None:
        if not self.accepts(value):
            raise InputError(f"{name} must be {self.wanted}, not {value}")


def between(least: int, most: float = math.inf) -> Rule:
    span = f"of at least {least}" if most == math.inf else f"from {least} to {most:,}"
    return Rule(
        f"a whole number {span}", lambda n: isinstance(n, Integral) and least <= int(n) <= most
    )


def one_of(*names: str) -> Rule:
    return Rule(f"{', '.join(names[:-1])} or {names[-1]}", names.__contains__)


ANY = Rule("anything", lambda value: True)
COUNT, SEED, EPISODES = between(1, 10**9), between(0, 2**32 - 1), between(2, 10**5)
BATCH, PRECISION = between(2, 2**16), one_of("auto", "float32", "bfloat16")
POSITIVE = Rule("a positive number", lambda value: 0 < value < math.inf)
PENALTY = Rule("a finite number, 0 or more", lambda value: 0 <= value < math.inf)
SHARE = Rule("above 0 and at most 1", lambda value: 0 < value <= 1)
HELD_OUT = Rule("above 0 and at most 0.5", lambda value: 0 < value <= 0.5)


def flag(default: Any, help: str, rule: Rule = ANY, **shown: Any) -> Any:
    """Declares a setting. `shown` may give typer a `metavar`, or a `parser` for the flag's text."""
    return field(default=default, metadata={"help": help, "rule": rule, "shown": shown})


def required(help: str, metavar: str) -> Any:
    return flag(MISSING, help, metavar=metavar)


def argument(help: str, default: Any = MISSING, **shown: Any) -> Any:
    """A setting that the command takes by its position."""
    return field(default=default, metadata={"help": help, "argument": True, "shown": shown})


@dataclass_transform(kw_only_default=True, frozen_default=True)
@dataclass(frozen=True)
class JobSettings:
    """Each subclass is a frozen dataclass, which refuses a bad value as it is built."""

    suffixes: ClassVar[tuple[str, ...]] = ()  # that `out` may have

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True)(cls)

    def __post_init__(self) -> None:
        for each in fields(self):
            name = f"--{each.name.replace('_', '-')}"
            each.metadata.get("rule", ANY).check(name, getattr(self, each.name))
        out = getattr(self, "out", None)
        if self.suffixes and out and out.suffix.lower() not in self.suffixes:
            raise InputError(f"--out must name a {' or '.join(self.suffixes)} file, not {out}")
        self.validate()

    def validate(self) -> None:
        """Refuses settings that do not go together."""

    @property
    def files(self) -> tuple[Path, ...]:
        """What the job writes. None of them may exist."""
        return (out,) if (out := getattr(self, "out", None)) else ()

    @property
    def checkpoint(self) -> Path | None:
        """What an interrupted job resumes from."""
        return None

    def given(self, *groups: type["JobSettings"]) -> dict[str, Any]:
        """These groups' settings, as keyword arguments. None leaves one to the function."""
        names = [each.name for group in groups or [type(self)] for each in fields(group)]
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def result(self, **resolved: Any) -> dict[str, Any]:
        """How every job's result begins: with its settings, and the values that it chose."""
        return {"format": RESULT_FORMAT, "settings": asdict(self) | resolved}


class WritingWeights(JobSettings):
    """A training whose `out` is one file of tensors, with its checkpoint beside it."""

    suffixes: ClassVar[tuple[str, ...]] = (".safetensors",)

    @property
    def checkpoint(self) -> Path:
        return self.files[0].with_suffix(".checkpoint")


class OnDevice(JobSettings):
    device: str = flag("auto", "cpu, cuda, cuda:N, or auto for a GPU if there is one.")


class Kernels(OnDevice):
    algorithm: str = flag("auto", "The convolution kernels: auto, fused or composed.")


class Sized(JobSettings):
    size: int | None = flag(None, "Input size in pixels. Default: the model's.", between(8, 1024))


class Labeled(JobSettings):
    """The arguments of `load_images` that say where the labels are."""

    labels: tuple[Path, ...] = flag(
        (), "A table of file and class, in place of class folders. Repeat for more.", metavar="CSV"
    )
    file_column: str | None = flag(None, "The title of the table's files.", metavar="TITLE")
    class_column: str | None = flag(None, "The title of its classes.", metavar="TITLE")

    def __post_init__(self) -> None:
        if (self.file_column or self.class_column) and not self.labels:
            raise InputError("--file-column and --class-column need --labels, the table")
        super().__post_init__()

    def result(self, **resolved: Any) -> dict[str, Any]:
        tables = self.labels  # a list only if there are several, as readers of format 1 expect
        return super().result(labels=tables[0] if len(tables) == 1 else tables or None, **resolved)


class Grouped(Labeled):
    """For the commands that hold labeled images out."""

    group_column: str | None = flag(
        None, "The title of its patients, sites or videos. Each is held out whole.", metavar="TITLE"
    )

    def __post_init__(self) -> None:
        if self.group_column and not self.labels:
            raise InputError("--group-column needs --labels, the table that has it")
        super().__post_init__()


class Tolerant(JobSettings):
    skip_bad: bool = flag(False, "Go on without the images that cannot be read, and list them.")


class Bands(JobSettings):
    """The arguments of `load_images` that say how values are read. An adapter brings its own."""

    bands: str | None = flag(
        None, "The bands to read, from 1, as in 4,3,2; or all.", metavar="LIST"
    )
    rgb: str | None = flag(None, "Which of them are red, green and blue.", metavar="LIST")
    range: str | None = flag(
        None,
        "The values of black and white; or image, to stretch each. Default: fitted to the set.",
        metavar="LOW:HIGH",
    )
    window: str | None = flag(None, "A range, as DICOM gives it.", metavar="CENTRE:WIDTH")
    frames: str | None = flag(
        None,
        "What to read of a stack or a video: first (default), middle, max or mean.",
        one_of("first", "middle", "max", "mean"),
    )


class Published(JobSettings):
    layout: str | None = flag(None, "DATA is this data set, such as chestx or cub, as published.")


class Backbone(JobSettings):
    model: str | None = flag(None, "A name or a weights file. Default: an adapter's, or ResNet-18.")
    weights: str | None = flag(None, "Local weights for the architecture --model.", metavar="FILE")


class Adapted(Sized, Backbone, OnDevice):
    adapter: Path | None = flag(None, "An adapter. It brings its model and size.", metavar="FILE")


class Embedding(Bands, Adapted):
    precision: str = flag("float32", "float32, bfloat16, or auto for the fastest.", PRECISION)


class Pretrained(Backbone):
    model: str = flag(DEFAULT_MODEL, "A model's name, or a weights file.")


class Preparing(JobSettings):
    """The arguments of `prepare`."""

    method: str = flag("atoms", "What trains, such as atoms, dc-9 (the paper's), lora-3 or full.")
    l1: float | None = flag(1e-6, "The weight of the coefficients' sparsity.", PENALTY)
    seed: int = flag(0, "Seeds the atoms and the training, but no split or episode.", SEED)


class Precise(JobSettings):
    precision: str | None = flag(None, "Of training: auto (default), float32, bfloat16.", PRECISION)


class Stepping(Precise):
    """The arguments that `conform` and `finetune` share."""

    steps: int | None = flag(None, "Training steps. Default: the recipe's.", COUNT)
    batch_size: int | None = flag(None, "Images in a step. Default: the recipe's.", BATCH)
    learning_rate: float | None = flag(None, "The peak rate. Default: the recipe's.", POSITIVE)
    flip: bool | None = flag(None, "Train on mirror images too, as by default. Not for text.")
    rotate: bool | None = flag(None, "Train on quarter turns too, for images with no up.")
    min_crop: float | None = flag(None, "The least share of an image's area in a view.", SHARE)


class Conforming(Stepping):
    """The arguments of `conform`. With the images and the model, they identify a checkpoint."""

    recipe: str = flag(
        "neighbors", "How it trains: neighbors, simclr, byol, startup or dynamic-distillation."
    )
    protocol: str | None = flag(None, "What simclr and byol follow: paper (default) or benchmark.")


class Adapting(Conforming, Preparing, Sized, Pretrained):
    source: str | None = flag(
        None, "Labeled source images, for startup and dynamic-distillation.", metavar="DIR"
    )
    source_per_class: int | None = flag(None, "Take at most so many of each source class.", COUNT)
