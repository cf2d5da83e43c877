"""The fine-grained data sets, as they are shipped, and their published splits by class."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from dnc_ext.data.benchmarks.class_trees import matching
from dnc_ext.data.benchmarks.cross_domain import BENCHMARKS, Benchmark
from dnc_ext.data.listing.entries import Entry, ListedSource
from dnc_ext.data.listing.folder import image_names
from dnc_ext.errors import InputError, failing_as

Box = tuple[float, ...]  # left, top, width, height

PETS_VAL = """great_pyrenees keeshond Maine_Coon newfoundland Russian_Blue shiba_inu
    yorkshire_terrier"""
PETS_TEST = """Abyssinian basset_hound Bombay boxer chihuahua Egyptian_Mau havanese japanese_chin
    Ragdoll scottish_terrier"""
DOGS_VAL = "3 4 8 9 10 19 24 36 53 64 79 84 88 94 96 109 112 115 117 118"
DOGS_TEST = """16 21 22 25 27 34 35 37 39 43 45 47 54 57 67 70 71 77 78 81 90 92 100 101 103 106 107
    111 113 116"""
CARS_VAL = "20 53 58 59 83 89 99 103 139 148 153 156 169 172 176 181 188"
CARS_TEST = """2 3 4 6 10 18 21 29 30 32 38 42 46 56 60 61 63 65 69 72 81 90 91 92 98 108 109 112
    114 117 118 124 126 133 135 136 154 158 159 160 161 163 164 178 186 189 191 193 194"""


@dataclass(frozen=True)
class FineGrained:
    data: Benchmark
    classes: int
    part: Callable[[int, str], str]  # of a class, from its rank (from 1) and its name
    boxes: Callable[[ListedSource], Mapping[str, Box]] | None = None  # by image name


def pets(root: Path) -> ListedSource:
    """The images of the two official lists. The folder holds a few more, without annotations."""
    lists = (root / "annotations" / name for name in ("trainval.txt", "test.txt"))
    files = {f"{row[0]}.jpg" for path in lists for row in _words(path)}
    if missing := files - set(image_names(root / "images")):
        raise InputError(f"{len(missing):,} listed images are missing, such as '{min(missing)}'")
    labels = {file: file.rpartition("_")[0] for file in files}
    return ListedSource(
        Entry(f"{label}/{file}", root / "images" / file, label) for file, label in labels.items()
    )


def cub_boxes(source: ListedSource) -> dict[str, Box]:
    root = source.path(0).parents[2]
    what = f"images.txt and bounding_boxes.txt in {root} do not give each image a box"
    with failing_as(what, KeyError, ValueError):
        names = {row[0]: " ".join(row[1:]) for row in _words(root / "images.txt")}
        boxes = {
            names[number]: tuple(map(float, (x, y, width, height)))
            for number, x, y, width, height in _words(root / "bounding_boxes.txt")
        }
        return {name: boxes[name] for name in source.names}


def _words(path: Path) -> list[list[str]]:
    with failing_as(f"cannot read {path}", OSError, UnicodeError):
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    return [line.split() for line in lines if line.strip() and not line.startswith("#")]


def _listed(val: str, test: str, *, by_rank: bool = False) -> Callable[[int, str], str]:
    parts = dict.fromkeys(val.split(), "val") | dict.fromkeys(test.split(), "test")
    return lambda rank, name: parts.get(str(rank) if by_rank else name, "train")


def _cub_part(rank: int, name: str) -> str:
    return ("train", "val", "train", "test")[rank % 4]


FINE_GRAINED = {
    "pets": FineGrained(
        Benchmark(
            "Oxford Pets",
            pets,
            7349,
            "images/Abyssinian_1.jpg and so on, annotations/trainval.txt and annotations/test.txt",
        ),
        37,
        _listed(PETS_VAL, PETS_TEST),
    ),
    "dogs": FineGrained(
        Benchmark(
            "Stanford Dogs",
            matching("n[0-9]*-*", "Images", "images/Images"),
            20_580,
            "Images/n02085620-Chihuahua/*.jpg and so on, for 120 classes",
        ),
        120,
        _listed(DOGS_VAL, DOGS_TEST, by_rank=True),
    ),
    "cars": FineGrained(BENCHMARKS["cars"], 196, _listed(CARS_VAL, CARS_TEST)),
    "cub": FineGrained(BENCHMARKS["cub"], 200, _cub_part),
    "cub-cropped": FineGrained(BENCHMARKS["cub"], 200, _cub_part, cub_boxes),
}
