"""Photos and drawings: JPEG, PNG, HEIC and the like."""

import logging
from dataclasses import replace
from functools import partial
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image

from dnc_ext.data.decode.frames import chosen
from dnc_ext.data.decode.raster import Raster, Request, from_extra, require_pixels
from dnc_ext.data.decode.rendering import WHITE_16, on_white

# Not all that Pillow opens: it would run Ghostscript on EPS, and take HDF5 or MPEG for images.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "PPM", "JPEG2000", "AVIF")
ANIMATED = ("PNG", "WEBP", "GIF", "AVIF")  # a JPEG's or HEIC's other images are previews or maps
HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx")
DRAFT_MARGIN = 3  # a JPEG decoded at this many times the final size resizes as the whole one does

# imagecodecs reads interlaced PNG correctly, but passes on libpng's advice to programmers.
logging.getLogger("imagecodecs").addFilter(lambda line: "Interlace" not in line.getMessage())


def is_heic(start: bytes) -> bool:
    return start[4:8] == b"ftyp" and any(brand in start[8:32] for brand in HEIC_BRANDS)


def opened(file: BinaryIO) -> Image.Image:
    """As `Image.open`, which would put a limit of its own in the place of ours."""
    start = file.read(32)
    file.seek(0)
    if is_heic(start):
        return from_extra("pillow_heif", "heic", "HEIC").HeifImageFile(file)
    Image.init()
    for factory, accept in (Image.OPEN[name] for name in FORMATS if name in Image.OPEN):
        if accept and accept(start) is True:
            return factory(file, "")
    raise SyntaxError  # as Pillow's readers do for a file that is not theirs


def read_picture(file: BinaryIO, request: Request) -> Raster | None:
    image = opened(file)
    require_pixels(*(size := image.size))
    # Pillow drops the low byte of 16-bit colour, which is most of a 12-bit sensor's signal.
    deep_png = image.format == "PNG" and str(getattr(image, "tile")[0][3]).endswith(";16B")  # noqa: B009
    if request.deep_only and not (deep_png or _is_deep(image)):
        return None
    image.draft(None, (DRAFT_MARGIN * request.least,) * 2)
    # A progressive JPEG's decoder holds the whole image, at whatever scale it is read.
    request.claim(
        size[0] * size[1] if image.info.get("progressive") else image.width * image.height
    )
    frames = getattr(image, "n_frames", 1) if image.format in ANIMATED else 1
    maxval = _maxval(image) if request.physical else WHITE_16
    image.load()
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    if frames > 1 and request.frames not in (None, "first"):
        return replace(chosen(frames, partial(_frame, image), request), orientation=orientation)
    if maxval != WHITE_16:
        counts = np.rint(np.asarray(image) * (maxval / WHITE_16)).astype(np.uint16)
        return Raster(counts[..., None])
    if not deep_png:
        return Raster(samples_of(image), orientation=orientation, frames=frames, size=size)
    import imagecodecs  # large, and few files need it

    del image
    file.seek(0)
    samples = np.atleast_3d(imagecodecs.png_decode(file.read()))
    if samples.shape[2] in (2, 4) and not request.as_bands:
        return Raster(samples[..., :-1], samples[..., -1], orientation=orientation, frames=frames)
    return Raster(samples, orientation=orientation, frames=frames)


def samples_of(image: Image.Image) -> np.ndarray | Image.Image:
    return np.asarray(image)[..., None] if _is_deep(image) else image


def _frame(animation: Image.Image, index: int) -> Raster:
    animation.seek(index)
    return Raster(np.asarray(samples_of(animation) if _is_deep(animation) else on_white(animation)))


def _maxval(image: Image.Image) -> int:
    """The greatest value of a deep PGM file, which Pillow raises to that of 16 bits."""
    is_deep_pgm = image.format == "PPM" and image.mode.startswith("I")
    arguments = getattr(image, "tile")[0][3] if is_deep_pgm else None  # noqa: B009
    return arguments[-1] if isinstance(arguments, tuple) else WHITE_16


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))
