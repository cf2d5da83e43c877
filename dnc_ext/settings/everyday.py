"""The records of the commands that lead from a folder of images to a classifier."""

from pathlib import Path

from dnc_ext.errors import InputError
from dnc_ext.settings import (
    COUNT,
    DEFAULT_MODEL,
    HELD_OUT,
    MOST_IMAGES,
    SEED,
    Adapted,
    Adapting,
    Bands,
    Embedding,
    Grouped,
    Kernels,
    Labeled,
    Stepping,
    Tolerant,
    WritingWeights,
    argument,
    between,
    flag,
    one_of,
    required,
)
from dnc_ext.settings.presets import PRESETS

NOT_EXPORTED = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".json", ".tflite")
NOT_SUGGESTED = (".tsv", ".txt", ".xls", ".xlsx", ".json", ".html", ".png", ".pdf")
SUGGESTIONS = between(1, 1000)


class MakingAdapter(Tolerant, Bands, Adapting, Kernels, WritingWeights):
    """What `dnc adapt` and `dnc run` share."""

    data: Path | None = argument("Any tree of images.", metavar="IMAGES")
    out: Path = required("The .safetensors file to write.", "FILE")
    preset: str | None = flag(
        None, "quick, balanced or best: picks what no flag has set.", one_of(*PRESETS)
    )
    model: str = flag(None, "A name or a weights file. Default: the preset's, or ResNet-18.")
    teacher: str | None = flag(
        None, "A model, or a .npz of its features, that helps to teach; or none.", metavar="MODEL"
    )
    teacher_size: int | None = flag(None, "Its input size. Default: up to 224.", between(8, 1024))
    max_images: int | None = flag(
        None,
        "Look at every image, and train on so many, well spread. Default: a random 4,096.",
        between(2, MOST_IMAGES),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        preset = PRESETS[self.preset] if self.preset and not self.weights else None
        object.__setattr__(self, "model", self.model or (preset.model if preset else DEFAULT_MODEL))

    def validate(self) -> None:
        if self.source_per_class and not self.source:
            raise InputError("--source-per-class needs --source")


class Adapt(MakingAdapter, Labeled):
    support: Path | None = flag(
        None, "Labeled images, which choose how much of the change is kept.", metavar="DIR"
    )

    def validate(self) -> None:
        super().validate()
        if self.labels and not self.support:
            raise InputError("--labels needs --support, the folder of the images that it names")


class Cached(Tolerant, Embedding):
    no_cache: bool = flag(False, "Neither use nor keep the images' features in the cache.")


class Embed(Cached):
    suffixes = (".npz",)

    images: Path = argument("Any tree of images, or one image.")
    out: Path = required("The .npz file to write.", "FILE")


class Supported(Labeled, Cached):
    support: Path | None = flag(
        None, "Labeled images in class folders; or those of --labels, if not IMAGES.", metavar="DIR"
    )

    def __post_init__(self) -> None:
        if folder := next(filter(Path.is_dir, map(Path, self.labels)), None):
            raise InputError(f"--labels takes a table; give class folders as --support {folder}")
        super().__post_init__()

    @property
    def has_labels(self) -> bool:
        return bool(self.support or self.labels)


class Suggest(Supported):
    images: Path = argument("Any tree of images.")
    count: int = flag(20, "How many to label.", SUGGESTIONS)
    out: Path | None = flag(
        None,
        "A .csv file, with a contact sheet beside it; or a new folder, for pictures. "
        "Default: standard output.",
        metavar="PATH",
    )
    random: bool = flag(False, "Draw them at random, as a fair test for dnc check.")

    def validate(self) -> None:
        if self.out and self.out.suffix.lower() in NOT_SUGGESTED:
            raise InputError(f"--out must name a .csv file or a folder, not {self.out}")

    @property
    def as_table(self) -> bool:
        return not self.out or self.out.suffix.lower() == ".csv"

    @property
    def files(self) -> tuple[Path, ...]:
        if self.out and self.as_table:
            return self.out, self.out.with_suffix(".html")
        return super().files


class Check(Supported, Grouped):
    suffixes = (".html",)

    images: Path | None = argument(
        "Class folders; or with --labels or --support, all the images.", None
    )
    test: Path | None = flag(
        None, "Other labels to test on: class folders, or a table of IMAGES.", metavar="PATH"
    )
    out: Path | None = flag(None, "A .html page to write.", metavar="FILE")

    def validate(self) -> None:
        if not (self.images or self.support):
            raise InputError("give the labeled images, as IMAGES or with --support")


class Predict(Supported):
    suffixes = (".csv",)

    images: Path = argument("Any tree of images, or one image.")
    out: Path | None = flag(None, "The .csv file. Default: standard output.", metavar="FILE")
    reject: bool = flag(False, "Give no class to an image that resembles no labeled one.")
    sort_into: Path | None = flag(None, "A new folder, for a copy of each by class.", metavar="DIR")
    link: bool = flag(False, "Sort hard links: no room, but an edit changes the original.")
    copy: bool = flag(False, "Sort copies, as by default.")

    def validate(self) -> None:
        if not self.has_labels:
            raise InputError("give the labels: class folders as --support, or a table as --labels")
        if (self.copy or self.link) and not self.sort_into:
            raise InputError(f"--{'copy' if self.copy else 'link'} needs --sort-into")
        if self.copy and self.link:
            raise InputError("give --copy or --link, not both")

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(filter(None, (self.out, self.sort_into)))


class Map(Labeled, Embedding):
    suffixes = (".tif", ".tiff")

    scene: Path = argument("One large image, such as a GeoTIFF.")
    support: Path = required("The labeled tiles: class folders, or see --labels.", "DIR")
    out: Path = required("The .tif file to write. A .png is drawn beside it.", "FILE")
    tile: int | None = flag(
        None, "A tile's side in pixels. Default: the support's size on the ground.", COUNT
    )
    stride: int | None = flag(None, "Pixels from tile to tile. Default: a tile's side.", COUNT)
    reject: bool = flag(False, "Give no class to a tile that resembles no labeled one.")

    @property
    def files(self) -> tuple[Path, ...]:
        return self.out, self.out.with_suffix(".png")


class Finetune(Grouped, Tolerant, Bands, Stepping, Adapted, WritingWeights):
    labeled: Path = argument("The labeled images: class folders, or see --labels.")
    out: Path = required("The .safetensors file to write.", "FILE")
    method: str | None = flag(None, "What trains. Default: as in --adapter, or else atoms.")
    held_out: float | None = flag(
        None, "The share that only judges. Default: a fifth, or 150 images.", HELD_OUT
    )
    seed: int = flag(0, "Seeds the atoms and the training, but not what is held out.", SEED)


class Export(Labeled, Tolerant, Bands, Adapted):
    out: Path = required("A .onnx file, or else a new folder for timm.", "PATH")
    support: Path | None = flag(None, "Labeled images, to include their classifier.", metavar="DIR")
    int8: bool = flag(False, "Quantise the layers that bear it, and verify the file.")
    verify: Path | None = flag(
        None, "Run the file on these, and compare it with predict.", metavar="IMAGES"
    )

    def validate(self) -> None:
        if self.out.suffix.lower() in NOT_EXPORTED:
            raise InputError("--out must name a .onnx file, or a folder for timm")
        if (self.int8 or self.verify) and self.out.suffix.lower() != ".onnx":
            raise InputError("--int8 and --verify need --out to name a .onnx file")
        if self.int8 and not (self.support or self.verify):
            raise InputError("--int8 needs images to measure ranges on: give --support or --verify")
        if self.given(Bands) and not self.support:
            raise InputError("--bands, --rgb, --range and --window are for the images of --support")
        if self.labels and not self.support:
            raise InputError("--labels needs --support, the folder of the images that it names")
