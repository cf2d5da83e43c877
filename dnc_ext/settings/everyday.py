"""The records of the commands that lead from a folder of images to a classifier."""

from pathlib import Path
from typing import ClassVar

from dnc_ext.errors import InputError
from dnc_ext.settings import (
    COUNT,
    Adapted,
    Adapting,
    Bands,
    Embedding,
    Kernels,
    Labeled,
    Tolerant,
    argument,
    flag,
    required,
)

NOT_EXPORTED = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".json", ".tflite")


class Adapt(Tolerant, Bands, Adapting, Kernels):
    suffixes: ClassVar[tuple[str, ...]] = (".safetensors",)

    data: Path | None = argument("Any tree of images.", metavar="IMAGES")
    out: Path = required("The .safetensors file to write.", "FILE")

    def validate(self) -> None:
        if self.source_per_class and not self.source:
            raise InputError("--source-per-class needs --source")

    @property
    def checkpoint(self) -> Path:
        return self.out.with_suffix(".checkpoint")


class Embed(Embedding):
    suffixes = (".npz",)

    images: Path = argument("Any tree of images, or one image.")
    out: Path = required("The .npz file to write.", "FILE")


class Predict(Labeled, Embedding):
    suffixes = (".csv",)

    images: Path = argument("Any tree of images, or one image.")
    support: Path = required("The labeled images: class folders, or see --labels.", "DIR")
    out: Path | None = flag(None, "The .csv file. Default: standard output.", metavar="FILE")


class Map(Labeled, Embedding):
    suffixes = (".tif", ".tiff")

    scene: Path = argument("One large image, such as a GeoTIFF.")
    support: Path = required("The labeled tiles: class folders, or see --labels.", "DIR")
    out: Path = required("The .tif file to write. A .png is drawn beside it.", "FILE")
    tile: int | None = flag(None, "A tile's side in pixels. Default: the support's.", COUNT)
    stride: int | None = flag(None, "Pixels from tile to tile. Default: a tile's side.", COUNT)

    @property
    def files(self) -> tuple[Path, ...]:
        return self.out, self.out.with_suffix(".png")


class Export(Labeled, Bands, Adapted):
    out: Path = required("A .onnx file, or else a new folder for timm.", "PATH")
    support: Path | None = flag(None, "Labeled images, to include their classifier.", metavar="DIR")

    def validate(self) -> None:
        if self.out.suffix.lower() in NOT_EXPORTED:
            raise InputError("--out must name a .onnx file, or a folder for timm")
        if self.given(Bands) and not self.support:
            raise InputError("--bands, --rgb, --range and --window are for the images of --support")
        if self.labels and not self.support:
            raise InputError("--labels needs --support, the folder of the images that it names")
