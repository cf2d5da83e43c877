"""Pictures as data URIs, so that the page needs no other file."""

import base64
import io

import numpy as np
from matplotlib.figure import Figure
from PIL import Image


def figure_uri(figure: Figure) -> str:
    figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return _uri("svg+xml", file)


def pixels_uri(pixels: np.ndarray, kind: str) -> str:
    """`pixels` is (H, W, 3) uint8, and `kind` is "png" or "jpeg"."""
    Image.fromarray(pixels).save(file := io.BytesIO(), kind, quality=85)
    return _uri(kind, file)


def _uri(kind: str, file: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
