"""The records of the commands that score and compare."""

from pathlib import Path

from dnc_ext.errors import InputError
from dnc_ext.settings import (
    BATCH,
    COUNT,
    EPISODES,
    POSITIVE,
    RESNET18,
    SEED,
    SHARE,
    Rule,
    between,
)
from dnc_ext.settings.groups import (
    ALGORITHM,
    DEVICE,
    LAYOUT,
    NETWORK_TO_ADAPT,
    PLAIN_TABLES,
    SIZE,
    SKIP_BAD,
    TRAINING_PRECISION,
    Adapting,
    Encoding,
    Network,
    Planning,
    Reading,
    ResearchNetwork,
    Tables,
)
from dnc_ext.settings.record import Job, Record, argument, flag, group, required

CLASS_FOLDERS = "A folder of class folders."
FROZEN = "frozen"  # the method that trains a head alone
GRIDS = {
    path.stem: path for path in sorted(Path(__file__).parents[1].glob("experiments/*/*/*.toml"))
}


def _share(text: str) -> float:
    try:
        return int(text) if str(text).isdecimal() else float(text)
    except ValueError:
        raise InputError(f"'{text}' is neither a fraction, such as 0.2, nor a count") from None


def _three_counts(text: str) -> tuple[int, ...]:
    if len(parts := text.split("/")) != 3 or not all(map(str.isdecimal, parts)):
        raise InputError(f"'{text}' is not three counts, such as 12/5/5")
    return tuple(map(int, parts))


class Splitting(Record):
    """Which images adapt a model, and what classifies the others."""

    unlabeled: int | float = flag(
        0.2, "The images to adapt on: a fraction, or a count.", metavar="SHARE", parser=_share
    )
    classifier: str = flag("probe", "probe (the paper's), benchmark-probe, centroid or logistic.")


class Run(Job):
    data: Path | None = argument(f"{CLASS_FOLDERS} Default: built-in digits.", None)
    out: Path = required("Where to write the adapter, result.json and report.html.", "DIR")
    layout: str | None = LAYOUT
    skip_bad: bool = SKIP_BAD
    algorithm: str = ALGORITHM
    splitting: Splitting = group(Splitting)
    tables: Tables = group(Tables, without=["multi_label"])
    planning: Planning = group(Planning)
    network: Network = NETWORK_TO_ADAPT
    reading: Reading = group(Reading)
    adapting: Adapting = group(Adapting)

    def validate(self) -> None:
        self.adapting.check_source()
        if (self.layout or self.tables.labels) and not self.data:
            raise InputError(f"--{'layout' if self.layout else 'labels'} needs the folder DATA")
        if self.reading.given() and not self.data:
            raise InputError("--bands, --rgb, --range and --window need the folder DATA")

    @property
    def files(self) -> tuple[Path, ...]:
        return self.out / "adapter.safetensors", self.out / "result.json", self.out / "report.html"

    @property
    def checkpoint(self) -> Path:
        return self.out / "checkpoint.safetensors"


class Episodic(Job):
    """A command that shows a model episodes of labeled images."""

    data: Path = argument(CLASS_FOLDERS)
    head: str | None = flag(None, "A file from meta-train; or an untrained head, such as frn.")
    all_classes: bool = flag(False, "Keep the classes that a head was trained on.")
    ways: int = flag(5, "Classes in an episode.")
    seed: int = flag(0, "Seeds the episodes.", SEED)
    layout: str | None = LAYOUT
    tables: Tables = PLAIN_TABLES
    network: Network = group(ResearchNetwork)


class Eval(Episodic):
    classifier: str | None = flag(None, "Without a head: probe (default), or another, as in run.")
    shots: tuple[int, ...] = flag((1, 5), "Support images of each class. May be repeated.")
    queries: int | None = flag(None, "Query images of each class. Default: 15; with a head, 16.")
    episodes: int | None = flag(None, "How many. Default: 600; with a head, 10,000.", EPISODES)
    reading: Reading = group(Reading)
    encoding: Encoding = group(Encoding, without=["no_cache"])

    def validate(self) -> None:
        if self.head and self.classifier:
            raise InputError("give --head or --classifier, not both")


class Explain(Episodic):
    suffixes = ".png", ".svg", ".pdf"

    head: str = required("A head with TDM, from meta-train.", "FILE")
    out: Path = required("The picture: .png, .svg or .pdf.", "FILE")
    ways: int = flag(5, "Classes in the episode, up to 10.", between(2, 10))
    shots: int = flag(1, "Support images of each class, up to 5.", between(1, 5))
    skip_bad: bool = SKIP_BAD
    network: Network = group(ResearchNetwork, without=["adapter"])


class MetaTraining(Record):
    """Which head trains on episodes, and for how long. A grid's cell has these too."""

    precision: str | None = TRAINING_PRECISION
    method: str | None = flag(None, "What of a pretrained model trains, such as atoms; or frozen.")
    head: str = flag("protonet+tdm", "protonet, dsn, dsn-affine, ctx or frn. Add +tdm for TDM.")
    ways: int | None = flag(None, "Classes in a training episode. Default: the backbone's.")
    shots: int = flag(5, "Support images of each class.")
    queries: int = flag(15, "Query images of each class.")
    epochs: int | None = flag(None, "Default: 800 for conv4, 1200 for resnet12, 20 if pretrained.")
    learning_rate: float | None = flag(None, "Default: 0.1 from scratch, 0.001 if pretrained.")
    episodes: int = flag(10_000, "Test episodes. Validation takes a tenth as many.", EPISODES)
    seed: int = flag(0, "Seeds the weights and the training.", SEED)


class MetaTrain(Job):
    data: Path = argument("Class folders, or train, val and test with those.")
    out: Path = required("Where to write model.safetensors and result.json.", "DIR")
    layout: str | None = flag(None, "DATA is pets, dogs, cars, cub or cub-cropped, as published.")
    split: tuple[int, ...] | None = flag(
        None, "How many classes train, validate and test.", metavar="A/B/C", parser=_three_counts
    )
    split_seed: int = flag(0, "Seeds the draw of those classes.", SEED)
    training: MetaTraining = group(MetaTraining)
    network: Network = group(
        Network, model=flag(None, "conv4 (default) or resnet12, from scratch; or any pretrained.")
    )

    def validate(self) -> None:
        if self.network.adapter and self.training.method not in (None, FROZEN):
            raise InputError("--adapter brings its own method; only --method frozen can replace it")
        if self.from_scratch and self.training.method:
            raise InputError(
                f"{self.backbone} trains whole and from scratch, so it takes no --method"
            )

    @property
    def backbone(self) -> str | None:
        """The model's name, unless the adapter brings it."""
        if self.network.model or self.network.adapter:
            return self.network.model
        return RESNET18 if self.training.method or self.network.weights else "conv4"

    @property
    def from_scratch(self) -> bool:
        has_weights = self.network.weights or self.network.adapter
        return self.backbone in ("conv4", "resnet12") and not has_weights

    @property
    def files(self) -> tuple[Path, ...]:
        return self.out / "model.safetensors", self.out / "result.json"

    @property
    def checkpoint(self) -> Path:
        return self.out / "checkpoint.safetensors"


class Pretrain(Job):
    suffixes = (".safetensors",)

    data: Path = argument(CLASS_FOLDERS)
    out: Path = required("The .safetensors file to write.", "FILE")
    model: str = flag("resnet10", "The architecture.")
    epochs: int = flag(1000, "Passes over the images, in whole batches.", COUNT)
    batch_size: int = flag(64, "Images in a step.", BATCH)
    learning_rate: float = flag(0.1, "Falls tenfold after 40%, 60% and 80% of the steps.", POSITIVE)
    min_crop: float = flag(0.08, "The least share of an image's area in a view.", SHARE)
    held_out: float = flag(
        0.0, "The share to score on, untrained.", Rule("a fraction below 1", lambda v: 0 <= v < 1)
    )
    seed: int = flag(0, "Seeds the weights and the training.", SEED)
    layout: str | None = LAYOUT
    size: int | None = SIZE
    precision: str | None = TRAINING_PRECISION
    device: str = DEVICE

    @property
    def checkpoint(self) -> Path:
        return self.out.with_suffix(".checkpoint")


class Benchmark(Job):
    grid: str = argument(f"A TOML file, or one of: {', '.join(GRIDS)}.")
    out: Path | None = flag(None, "Where to keep the cells and write the tables.", metavar="DIR")
    data: Path = flag(Path(), "The folder that has a folder for each data set.", metavar="DIR")
    dataset: tuple[str, ...] = flag((), "Only this data set. May be repeated.", metavar="NAME")
    check: bool = flag(False, "Check the grid and count its cells, but run none.")
    show: bool = flag(False, "Print the grid, to copy and edit.")
    algorithm: str = ALGORITHM
    device: str = DEVICE

    def validate(self) -> None:
        if not (self.out or self.show):
            raise InputError("--out is needed: a folder for the results")

    @property
    def files(self) -> tuple[Path, ...]:
        return ()  # its tables are rewritten

    @property
    def checkpoint(self) -> Path | None:
        return self.out and self.out / "work"


class Compare(Job):
    table: Path = argument("A CSV file with a row per setting, or one column of differences.")
    baseline: str = flag("baseline", "The column to compare with.")
    candidate: str = flag("candidate", "The column that should be higher.")
    tests: int | None = flag(None, "How many tests share --alpha. Default: the number of pairs.")
    alpha: float = flag(0.05, "The level of significance.")
