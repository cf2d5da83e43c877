"""What several records share: groups of settings, and a few single flags."""

from pathlib import Path

from dnc_ext.errors import InputError
from dnc_ext.settings import (
    BATCH,
    COUNT,
    ENCODING_PRECISION,
    MOST_IMAGES,
    PENALTY,
    POSITIVE,
    PRECISION,
    RESNET18,
    SEED,
    SHARE,
    between,
    one_of,
)
from dnc_ext.settings.presets import DEFAULT_PRESET, PRESETS
from dnc_ext.settings.record import Record, flag, group

ALGORITHM = flag("auto", "The convolution kernels: auto, fused or composed.")
DEVICE = flag("auto", "cpu, cuda, cuda:N, or auto for a GPU if there is one.")
LAYOUT = flag(None, "DATA is this data set, such as chestx or cub, as published.")
SIZES = between(8, 1024)
SIZE = flag(None, "Input size in pixels. Default: the model's.", SIZES)
SKIP_BAD = flag(False, "Go on without the images that cannot be read, and list them.")
TRAINING_PRECISION = flag(None, "Of training: auto (default), float32, bfloat16.", PRECISION)


class Network(Record):
    """Which model runs, at what size, and where."""

    model: str | None = flag(None, "A name or a weights file. Default: an adapter's, or DINOv2.")
    weights: str | None = flag(None, "Local weights for the architecture --model.", metavar="FILE")
    adapter: Path | None = flag(None, "An adapter. It brings its model and size.", metavar="FILE")
    size: int | None = SIZE
    device: str = DEVICE

    @property
    def name(self) -> str:
        """The model, where no adapter brings one."""
        return self.model or (RESNET18 if self.weights else PRESETS[DEFAULT_PRESET].model)


class ResearchNetwork(Network):
    model: str | None = flag(None, "A name or a weights file. Default: an adapter's, or ResNet-18.")

    @property
    def name(self) -> str:
        return self.model or RESNET18


class Reading(Record):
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


class Tables(Record):
    """The arguments of `load_images` that say where the labels are."""

    labels: tuple[Path, ...] = flag(
        (),
        "A table of file and class, in place of class folders. Repeat for more.",
        recorded=lambda tables: tables[0] if len(tables) == 1 else tables or None,
        metavar="CSV",
    )
    file_column: str | None = flag(None, "The title of the table's files.", metavar="TITLE")
    class_column: str | None = flag(None, "The title of its classes.", metavar="TITLE")
    group_column: str | None = flag(
        None, "The title of its patients, sites or videos. Each is held out whole.", metavar="TITLE"
    )
    multi_label: bool = flag(
        False, "An image may have several labels: as a|b, in several rows, or in 0/1 columns."
    )

    def validate(self) -> None:
        if self.group_column and not self.labels:
            raise InputError("--group-column needs --labels, the table that has it")
        if (self.file_column or self.class_column) and not self.labels:
            raise InputError("--file-column and --class-column need --labels, the table")


UNGROUPED_TABLES = group(Tables, without=["group_column"])  # for a command that holds nothing out
PLAIN_TABLES = group(Tables, without=["group_column", "multi_label"])


class Encoding(Record):
    """How images become features."""

    precision: str = flag(
        "float32",
        "float32, bfloat16, auto (fast, within 1%) or int8 (about 5%).",
        ENCODING_PRECISION,
    )
    no_cache: bool = flag(False, "Neither use nor keep the images' features in the cache.")
    skip_bad: bool = SKIP_BAD


class Preparing(Record):
    """The arguments of `prepare`."""

    method: str = flag("atoms", "What trains, such as atoms, dc-9 (the paper's), lora-3 or full.")
    l1: float | None = flag(1e-6, "The weight of the coefficients' sparsity.", PENALTY)
    seed: int = flag(0, "Seeds the atoms and the training, but no split or episode.", SEED)


class Stepping(Record):
    """The arguments that `conform` and `finetune` share."""

    precision: str | None = TRAINING_PRECISION
    steps: int | None = flag(
        None, "Training steps; 0 fits the read-out alone. Default: the recipe's.", between(0, 10**9)
    )
    batch_size: int | None = flag(None, "Images in a step. Default: the recipe's.", BATCH)
    learning_rate: float | None = flag(None, "The peak rate. Default: the recipe's.", POSITIVE)
    flip: bool | None = flag(None, "Train on mirror images too, as by default. Not for text.")
    rotate: bool | None = flag(None, "Train on quarter turns too, for images with no up.")
    min_crop: float | None = flag(None, "The least share of an image's area in a view.", SHARE)


class Adapting(Record):
    """What trains on unlabeled images, and by which recipe. A grid's cell has these too."""

    preparing: Preparing = group(Preparing)
    stepping: Stepping = group(Stepping)
    recipe: str = flag(
        "neighbors", "How it trains: neighbors, simclr, byol, startup or dynamic-distillation."
    )
    protocol: str | None = flag(None, "What simclr and byol follow: paper (default) or benchmark.")
    source: str | None = flag(
        None, "Labeled source images, for startup and dynamic-distillation.", metavar="DIR"
    )
    source_per_class: int | None = flag(None, "Take at most so many of each source class.", COUNT)

    def check_source(self) -> None:
        """For a command. A grid may set `source_per_class` for all cells, and `source` for some."""
        if self.source_per_class and not self.source:
            raise InputError("--source-per-class needs --source")


class Planning(Record):
    """A preset, and what it picks besides the model and its size."""

    preset: str | None = flag(
        None, "quick, balanced or best: picks what no flag has set.", one_of(*PRESETS)
    )
    teacher: str | None = flag(
        None, "A model, or a .npz of its features, that helps to teach; or none.", metavar="MODEL"
    )
    teacher_size: int | None = flag(None, "Its input size. Default: up to 224.", between(8, 1024))
    max_images: int | None = flag(
        None,
        "Look at every image, and train on so many, well spread. Default: up to 4,096.",
        between(2, MOST_IMAGES),
    )


NETWORK_TO_ADAPT = group(
    Network,
    without=["adapter"],
    model=flag(None, "A name or a weights file. Default: the preset's, or ResNet-18."),
)
