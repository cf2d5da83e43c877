"""Pictures as data URIs, so that the page needs no other file."""

import base64
import io
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from dnc_ext.data import ImageSet
from dnc_ext.errors import InputError


@dataclass(frozen=True)
class Photo:
    name: str
    label: str
    uri: str | None  # None if the file has gone, or been damaged, since it was embedded


def photo_of(images: ImageSet, position: int, label: str = "", size: int = 128) -> Photo:
    try:
        uri = pixels_uri(images.read(position, size), "jpeg")
    except InputError:
        uri = None
    return Photo(images.names[position], label, uri)


def figure_uri(figure: Figure) -> str:
    figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return _uri("svg+xml", file)


def pixels_uri(pixels: np.ndarray, kind: str) -> str:
    """`pixels` is (H, W, 3) uint8, and `kind` is "png" or "jpeg"."""
    Image.fromarray(pixels).save(file := io.BytesIO(), kind, quality=85)
    return _uri(kind, file)


def _uri(kind: str, file: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
