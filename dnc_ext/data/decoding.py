"""One image file to an upright RGB picture. The content decides the format, never the name."""

import logging
import math
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import BinaryIO

import imagecodecs
import numpy as np
import tifffile
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from dnc_ext.data.pictures import MAX_PIXELS, from_pillow, from_samples, require_pixels, resized
from dnc_ext.errors import InputError, first_line

# Such a file must decode. The last three never will, and an error beats leaving them out unseen.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".tif", ".tiff", ".webp", ".gif", ".bmp", ".avif"),
    *(".jp2", ".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif", ".dcm"),
)
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# Not all that Pillow opens: it would run Ghostscript on EPS, and take HDF5 or MPEG for images.
PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "PPM", "JPEG2000", "AVIF")
TIFF_COLOURS = (
    *(PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.PALETTE),
    *(PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR, PHOTOMETRIC.SEPARATED),
)
DRAFT_MARGIN = 3  # a JPEG decoded at this many times the final size resizes as the whole one does
MAX_SAMPLE_BYTES = 2**30

# Any number of threads then need no more memory than one image of the largest size does.
SHARES = 64
_SHARES, _QUEUE = threading.Semaphore(SHARES), threading.Lock()
# imagecodecs reads interlaced PNG correctly, but passes on libpng's advice to programmers.
logging.getLogger("imagecodecs").addFilter(lambda line: "Interlace" not in line.getMessage())


def images_among(root: Path, names: Iterable[str]) -> list[str]:
    return [n for n in names if n.lower().endswith(IMAGE_SUFFIXES) or _looks_like_image(root / n)]


def _looks_like_image(path: Path) -> bool:
    try:
        if not path.is_file():  # opening a pipe would wait for ever
            return False
        with path.open("rb") as file:
            return _is_tiff(file) or bool(Image.open(file, formats=PILLOW_FORMATS))
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False


def decode(
    path: Path,
    size: int,
    crop: Callable[[Image.Image], Image.Image] = lambda picture: picture,
    full_scale: bool = False,
) -> Image.Image:
    """The file's first frame, cropped and then resized to size×size.

    A large JPEG reaches `crop` at a reduced scale, unless that needs it at `full_scale`.
    """
    least = MAX_PIXELS if full_scale else size
    try:
        if not path.is_file():
            raise InputError("it is not a file, or a link to one")
        with path.open("rb") as file, ExitStack() as held:
            read = _read_tiff if _is_tiff(file) else partial(_read_other, size=least)
            return resized(crop(_upright(*read(file, partial(_borrow, held)))), size)
    except UnidentifiedImageError as error:
        raise InputError(
            f"cannot read the image {path}: it is damaged, or in an unsupported format"
        ) from error
    except Exception as error:  # each decoder has its own types for a damaged file
        raise InputError(f"cannot read the image {path}: {first_line(error)}") from error


def _borrow(held: ExitStack, pixels: int) -> None:
    shares = math.ceil(SHARES * pixels / MAX_PIXELS)
    with _QUEUE:  # one waits at a time, or small images would starve a large one
        for _ in range(shares):
            held.enter_context(_SHARES)


def _upright(picture: Image.Image, orientation: int) -> Image.Image:
    if orientation == 1:
        return picture
    picture.getexif()[ExifTags.Base.Orientation] = orientation
    return ImageOps.exif_transpose(picture)


def _is_tiff(file: BinaryIO) -> bool:
    signature = file.read(4)
    file.seek(0)
    return signature in TIFF_SIGNATURES


def _read_other(
    file: BinaryIO, borrow: Callable[[int], None], size: int
) -> tuple[Image.Image, int]:
    image = Image.open(file, formats=PILLOW_FORMATS)
    require_pixels(*image.size)
    whole = image.width * image.height
    image.draft(None, (DRAFT_MARGIN * size, DRAFT_MARGIN * size))
    # A progressive JPEG's decoder holds the whole image, at whatever scale it is read.
    borrow(whole if image.info.get("progressive") else image.width * image.height)
    # Pillow drops the low byte of 16-bit colour, which is most of a 12-bit sensor's signal.
    deep_png = image.format == "PNG" and str(image.tile[0][3]).endswith(";16B")
    image.load()
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    if deep_png:
        del image
        file.seek(0)
        samples = np.atleast_3d(imagecodecs.png_decode(file.read()))
        picture = from_samples(*_without_alpha(samples, samples.shape[2] in (2, 4)))
    else:
        picture = from_pillow(image)
    return picture, orientation


def _read_tiff(file: BinaryIO, borrow: Callable[[int], None]) -> tuple[Image.Image, int]:
    with tifffile.TiffFile(file) as tiff:
        page, series = tiff.pages.first, tiff.series[0]
        require_pixels(page.imagewidth, page.imagelength)
        if page.photometric not in TIFF_COLOURS:
            raise InputError(f"its colour model {PHOTOMETRIC(page.photometric).name} is not read")
        premultiplied = page.extrasamples[-1:] == (EXTRASAMPLE.ASSOCALPHA,)
        has_alpha = premultiplied or page.extrasamples[-1:] == (EXTRASAMPLE.UNASSALPHA,)
        # Microscopes store each band as a grey page of its own.
        bands_from = series if page.samplesperpixel == 1 else page
        bands = bands_from.size // (page.imagewidth * page.imagelength) - has_alpha
        if bands > (4 if page.photometric == PHOTOMETRIC.SEPARATED else 3):
            raise InputError(f"it has {bands} bands or slices; save at most three, as RGB")
        if bands_from.nbytes > MAX_SAMPLE_BYTES:
            raise InputError(
                f"its samples take {bands_from.nbytes / 2**30:.1f} GiB, past the limit of "
                f"{MAX_SAMPLE_BYTES // 2**30} GiB"
            )
        by_depth = MAX_PIXELS * bands_from.nbytes // MAX_SAMPLE_BYTES
        borrow(max(page.imagewidth * page.imagelength, by_depth))
        axes = [bands_from.axes.index(axis) for axis in "YX"]
        samples = np.moveaxis(bands_from.asarray(), axes, (0, 1))
        samples = samples.reshape(page.imagelength, page.imagewidth, -1)
        colour, alpha = _without_alpha(samples, has_alpha)
        if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None:
            colour = (page.colormap.T >> 8).astype(np.uint8).take(colour[..., 0], axis=0)
        elif page.bitspersample < 8:
            colour = colour.astype(np.uint8) * (255 // (2**page.bitspersample - 1))
        picture = from_samples(colour, alpha, premultiplied)
        if page.photometric == PHOTOMETRIC.MINISWHITE:
            picture = ImageOps.invert(picture)
        return picture, int(page.tags.valueof("Orientation", 1))


def _without_alpha(samples: np.ndarray, has_alpha: bool) -> tuple[np.ndarray, np.ndarray | None]:
    return (samples[..., :-1], samples[..., -1]) if has_alpha else (samples, None)
