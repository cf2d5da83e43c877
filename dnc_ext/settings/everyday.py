"""The records of the commands that lead from a folder of images to a classifier."""

from pathlib import Path
from typing import Any

from dnc_ext.errors import InputError
from dnc_ext.settings import COUNT, FALSE_ALARMS, HELD_OUT, SEED, TILES, between, one_of
from dnc_ext.settings.groups import (
    ALGORITHM,
    NETWORK_TO_ADAPT,
    PLAIN_TABLES,
    SIZES,
    SKIP_BAD,
    UNGROUPED_TABLES,
    Adapting,
    Encoding,
    Network,
    Planning,
    Reading,
    Stepping,
    Tables,
)
from dnc_ext.settings.presets import PRESETS
from dnc_ext.settings.record import Job, argument, flag, flag_of, group, required

NOT_EXPORTED = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".json", ".tflite")
NOT_SUGGESTED = (".tsv", ".txt", ".xls", ".xlsx", ".json", ".html", ".png", ".pdf")
TABLES = (".csv", ".tsv", ".xlsx")
SUGGESTIONS = between(1, 1000)
TEST = flag(None, "Other labels to test on: class folders, or a table of IMAGES.", metavar="PATH")
CLASSIFIER = flag(None, "A file of dnc fit, in place of labels and an adapter.", metavar="FILE")


def kept_adapter(table: Path) -> Path:
    """Where `dnc label` keeps its adapter, for `dnc fit` and the next sitting."""
    return table.with_suffix(".adapter.safetensors")


def refuse_beside(classifier: Path | None, network: Network, **labels: object) -> None:
    """What a classifier's file brings itself."""
    if not classifier:
        return
    for name, value in {"adapter": network.adapter, "size": network.size, **labels}.items():
        if value:
            more = "; dnc fit --classifier adds labels to it" * (name in labels)
            raise InputError(f"--classifier brings its own {name}, so it takes no --{name}{more}")


class Adapt(Job):
    suffixes = (".safetensors",)

    data: Path = argument("Any tree of images, or one scene to cut into tiles.", metavar="IMAGES")
    out: Path = required("The .safetensors file to write.", "FILE")
    tile: int | None = flag(
        None, "The side of a scene's tiles in pixels. Default: the support's, or 64.", SIZES
    )
    support: Path | None = flag(
        None, "Labeled images, which choose how much of the change is kept.", metavar="DIR"
    )
    skip_bad: bool = SKIP_BAD
    algorithm: str = ALGORITHM
    planning: Planning = group(
        Planning,
        preset=flag(
            None, "quick, balanced or best. Default: balanced, without --model.", one_of(*PRESETS)
        ),
    )
    network: Network = NETWORK_TO_ADAPT
    reading: Reading = group(Reading)
    adapting: Adapting = group(Adapting)
    tables: Tables = PLAIN_TABLES

    def validate(self) -> None:
        self.adapting.check_source()
        if self.tile and self.data.expanduser().is_dir():
            raise InputError(f"--tile cuts one scene, but {self.data} is a folder")
        if self.tables.labels and not self.support:
            raise InputError("--labels needs --support, the folder of the images that it names")

    @property
    def checkpoint(self) -> Path:
        return self.out.with_suffix(".checkpoint")


class Embed(Job):
    suffixes = (".npz",)

    images: Path = argument("Any tree of images, or one image.")
    out: Path = required("The .npz file to write.", "FILE")
    network: Network = group(Network)
    reading: Reading = group(Reading)
    encoding: Encoding = group(Encoding)


class Label(Job):
    suffixes = (".csv",)

    images: Path = argument("Any tree of images.")
    out: Path = required("The .csv table of labels: a new one, or one to go on with.", "FILE")
    preset: str | None = flag(
        None, "How to adapt: quick, balanced (default) or best.", one_of(*PRESETS)
    )
    no_browser: bool = flag(False, "Only print the page's address.")
    port: int = flag(0, "The port on 127.0.0.1. Default: any free one.", between(0, 65535))
    file_column: str | None = flag_of(Tables, "file_column")
    class_column: str | None = flag_of(Tables, "class_column")
    group_column: str | None = flag_of(Tables, "group_column")
    multi_label: bool = flag_of(Tables, "multi_label")
    network: Network = group(Network)
    reading: Reading = group(Reading)
    encoding: Encoding = group(Encoding)

    def validate(self) -> None:
        if self.preset and self.network.adapter:
            raise InputError("--preset says how to adapt, but --adapter is adapted already")

    @property
    def files(self) -> tuple[Path, ...]:
        return ()  # it goes on with those that exist

    @property
    def adapter(self) -> Path:
        return kept_adapter(self.out)

    @property
    def checkpoint(self) -> Path:
        return self.adapter.with_suffix(".checkpoint")

    @property
    def test(self) -> Path:
        return self.out.with_suffix(".test.csv")

    @property
    def notes(self) -> Path:
        return self.out.with_suffix(".page.json")


class Supported(Job):
    """A command that takes images, and labels as class folders or as tables."""

    support: Path | None = flag(
        None, "Labeled images in class folders; or those of --labels, if not IMAGES.", metavar="DIR"
    )
    tables: Tables = UNGROUPED_TABLES
    network: Network = group(Network)
    reading: Reading = group(Reading)
    encoding: Encoding = group(Encoding)

    def __post_init__(self) -> None:
        if folder := next(filter(Path.is_dir, map(Path, self.tables.labels)), None):
            raise InputError(f"--labels takes a table; give class folders as --support {folder}")
        super().__post_init__()

    @property
    def has_labels(self) -> bool:
        return bool(self.support or self.tables.labels)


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


class Fit(Supported):
    suffixes = (".safetensors",)

    images: Path = argument("Any tree of images, labeled or not; or class folders.")
    out: Path = required("The .safetensors file to write.", "FILE")
    classifier: Path | None = flag(
        None, "An earlier file of dnc fit, whose labels are kept or corrected.", metavar="FILE"
    )
    test: Path | None = TEST
    preset: str | None = flag(
        None, "Adapt anew by quick, balanced or best. Default: balanced.", one_of(*PRESETS)
    )
    tables: Tables = group(Tables)

    def validate(self) -> None:
        refuse_beside(self.classifier, self.network)
        if self.preset and (self.classifier or self.network.adapter):
            given = "--classifier" if self.classifier else "--adapter"
            raise InputError(f"--preset says how to adapt, but {given} is adapted already")

    @property
    def kept_adapters(self) -> list[Path]:
        return [] if self.preset else [*map(kept_adapter, self.tables.labels)]


class Check(Supported):
    suffixes = (".html",)

    images: Path | None = argument(
        "Class folders; or with --labels or --support, all the images.", None
    )
    test: Path | None = TEST
    out: Path | None = flag(None, "A .html page to write.", metavar="FILE")
    classifier: Path | None = flag(
        None, "A file of dnc fit, to check. Any other labels are then a test.", metavar="FILE"
    )
    tables: Tables = group(Tables)

    def validate(self) -> None:
        refuse_beside(self.classifier, self.network)
        if not (self.images or self.support or (self.classifier and not self.has_labels)):
            raise InputError("give the labeled images, as IMAGES or with --support")


class Predict(Supported):
    suffixes = (".csv",)

    images: Path = argument("Any tree of images, or one image.")
    out: Path | None = flag(None, "The .csv file. Default: standard output.", metavar="FILE")
    reject: bool = flag(False, "Give no class to an image that resembles no labeled one.")
    sort_into: Path | None = flag(None, "A new folder, for a copy of each by class.", metavar="DIR")
    link: bool = flag(False, "Sort hard links: no room, but an edit changes the original.")
    copy: bool = flag(False, "Sort copies, as by default.")
    classifier: Path | None = CLASSIFIER

    def validate(self) -> None:
        refuse_beside(
            self.classifier, self.network, support=self.support, labels=self.tables.labels
        )
        if not (self.has_labels or self.classifier):
            raise InputError(
                "give the labels: class folders as --support, a table as --labels, or a file of "
                "dnc fit as --classifier"
            )
        if (self.copy or self.link) and not self.sort_into:
            raise InputError(f"--{'copy' if self.copy else 'link'} needs --sort-into")
        if self.copy and self.link:
            raise InputError("give --copy or --link, not both")

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(filter(None, (self.out, self.sort_into)))


class Map(Job):
    scene: Path = argument("A large image, such as a GeoTIFF; or a folder of them.")
    out: Path = required("The .tif file, with a .png beside it; or a folder's new folder.", "PATH")
    classes: str | None = flag(
        None,
        "Names a mask's values, as in 1=water,2=road. The others are unlabeled.",
        metavar="LIST",
    )
    colors: str | None = flag(None, "As in water=blue,road=#808080.", metavar="LIST")
    save: Path | None = flag(None, "A .safetensors file, for --classifier.", metavar="FILE")
    classifier: Path | None = flag(
        None, "A file of --save or of dnc fit, in place of labels and an adapter.", metavar="FILE"
    )
    support: Path | None = flag(
        None, "Labeled tiles, for a map by tiles: class folders, or see --labels.", metavar="DIR"
    )
    tile: int | None = flag(
        None,
        "The scene's pixels in a window's side. Default: 224, or a labeled tile's ground.",
        COUNT,
    )
    stride: int | None = flag(None, "Pixels from tile to tile. Default: a tile's side.", COUNT)
    reject: bool = flag(False, "Give no class to a tile that resembles no labeled one.")
    tables: Tables = group(
        Tables,
        without=["group_column", "multi_label"],
        labels=flag(
            (),
            "Points, lines or polygons; a mask or a folder of masks; or a table of --support.",
            recorded=Tables.settings()["labels"].metadata["recorded"],
            metavar="PATH",
        ),
    )
    network: Network = group(
        Network,
        size=flag(
            None, "Input size. Default: 2 × --tile, up to 448; by tiles, the model's.", SIZES
        ),
    )
    reading: Reading = group(Reading)
    encoding: Encoding = group(Encoding, without=["no_cache", "skip_bad"])

    def validate(self) -> None:
        labels = self.tables.labels
        refuse_beside(self.classifier, self.network, support=self.support, labels=labels)
        if not (labels or self.support or self.classifier):
            raise InputError(
                "give points, polygons or a mask as --labels, labeled tiles as --support, or a "
                "--classifier"
            )
        if not self.support and any(path.suffix.lower() in TABLES for path in labels):
            raise InputError("a table as --labels needs --support, the tiles that it names")
        if (self.out.suffix.lower() in (".tif", ".tiff")) == self.is_folder:
            wanted = "a new folder for the maps" if self.is_folder else "a .tif or .tiff file"
            raise InputError(f"--out must name {wanted}, not {self.out}")
        if self.save and self.save.suffix.lower() != ".safetensors":
            raise InputError(f"--save must name a .safetensors file, not {self.save}")
        _ = self.named_colors, self.named_values  # which refuse a bad list

    def check_kind(self, by_pixels: bool) -> None:
        """Refuses the flags of the other kind of map, and those that a stored classifier brings."""
        kind, barred = "a map by tiles", ["classes", "save"]
        if by_pixels and self.classifier:
            kind = "a stored classifier of pixels"
            barred += ["stride", "reject", "tile", "range", "window"]
        elif by_pixels:
            kind, barred = "a map by pixels", ["stride", "reject", "file_column"]
        elif self.is_folder:
            raise InputError(f"a map by tiles takes one scene, but {self.scene} is a folder")
        if given := next(filter(self.flat().get, barred), None):
            raise InputError(f"{kind} takes no --{given.replace('_', '-')}")

    @property
    def is_folder(self) -> bool:
        return self.scene.expanduser().is_dir()

    @property
    def named_colors(self) -> dict[str, str]:
        return _pairs(self.colors, "--colors", "water=blue,road=#808080")

    @property
    def named_values(self) -> dict[Any, str] | None:
        return _pairs(self.classes, "--classes", "1=water,2=road") or None

    @property
    def files(self) -> tuple[Path, ...]:
        picture = None if self.is_folder else self.out.with_suffix(".png")
        return tuple(filter(None, (self.out, picture, self.save)))


def _pairs(text: str | None, name: str, example: str) -> dict[str, str]:
    pairs = [[side.strip() for side in part.split("=")] for part in (text or "").split(",") if part]
    if not all(len(pair) == 2 and all(pair) for pair in pairs):
        raise InputError(f"{name} takes a list like {example}, not {text!r}")
    return dict(pairs)


class Unusual(Job):
    suffixes = (".csv",)

    images: Path = argument("Any tree of images, or one image.")
    good: Path | None = flag(
        None, "Images without a fault. Default: what is rare in IMAGES is unusual.", metavar="DIR"
    )
    out: Path | None = flag(
        None,
        "The .csv file, with a page of heat maps beside it. Default: standard output.",
        metavar="FILE",
    )
    false_alarms: float | None = flag(
        None, "The share of good images that may be flagged. Default: 0.05.", FALSE_ALARMS
    )
    tiles: int | None = flag(
        None, "About how many an image is cut into. Default: up to 16, by its size.", TILES
    )
    network: Network = group(
        Network,
        adapter=flag(None, "An adapter. It brings its model.", metavar="FILE"),
        size=flag(None, "A tile's input size. Default: 128 to 336 pixels.", between(8, 1024)),
    )
    reading: Reading = group(Reading)
    encoding: Encoding = group(Encoding, without=["no_cache"])

    def validate(self) -> None:
        if self.false_alarms and not self.good:
            raise InputError("--false-alarms needs --good, the images that set the limit")

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.out, self.out.with_suffix(".html")) if self.out else ()


class Finetune(Job):
    suffixes = (".safetensors",)

    labeled: Path = argument("The labeled images: class folders, or see --labels.")
    out: Path = required("The .safetensors file to write.", "FILE")
    method: str | None = flag(None, "What trains. Default: as in --adapter, or else atoms.")
    held_out: float | None = flag(
        None, "The share that only judges. Default: a fifth, or 150 images.", HELD_OUT
    )
    seed: int = flag(0, "Seeds the atoms and the training, but not what is held out.", SEED)
    skip_bad: bool = SKIP_BAD
    tables: Tables = group(Tables)
    network: Network = group(Network)
    reading: Reading = group(Reading)
    stepping: Stepping = group(
        Stepping, steps=flag(None, "Training steps. Default: about 30 epochs.", COUNT)
    )

    @property
    def checkpoint(self) -> Path:
        return self.out.with_suffix(".checkpoint")


class Export(Job):
    out: Path = required("A .onnx file, or else a new folder for timm.", "PATH")
    support: Path | None = flag(None, "Labeled images, to include their classifier.", metavar="DIR")
    classifier: Path | None = CLASSIFIER
    int8: bool = flag(False, "Quantise the layers that bear it, and verify the file.")
    verify: Path | None = flag(
        None, "Run the file on these, and compare it with predict.", metavar="IMAGES"
    )
    skip_bad: bool = SKIP_BAD
    tables: Tables = UNGROUPED_TABLES
    network: Network = group(Network)
    reading: Reading = group(Reading)

    def validate(self) -> None:
        refuse_beside(
            self.classifier, self.network, support=self.support, labels=self.tables.labels
        )
        if self.out.suffix.lower() in NOT_EXPORTED:
            raise InputError("--out must name a .onnx file, or a folder for timm")
        if (self.int8 or self.verify) and self.out.suffix.lower() != ".onnx":
            raise InputError("--int8 and --verify need --out to name a .onnx file")
        if self.int8 and not (self.support or self.verify):
            raise InputError("--int8 needs images to measure ranges on: give --support or --verify")
        if self.reading.given() and not self.support:
            raise InputError("--bands, --rgb, --range and --window are for the images of --support")
        if self.tables.labels and not self.support:
            raise InputError("--labels needs --support, the folder of the images that it names")
