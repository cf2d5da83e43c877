"""TIFF and GeoTIFF, of any depth and any number of bands."""

from collections.abc import Sequence
from dataclasses import replace
from typing import BinaryIO
from xml.etree import ElementTree

import numpy as np
import tifffile
from PIL import Image
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from dnc_ext.data.decode.frames import chosen
from dnc_ext.data.decode.raster import Raster, Request, require_pixels
from dnc_ext.data.decode.rendering import stretched_bytes
from dnc_ext.data.decode.tiff_stack import OWN_PAGES, stack_of
from dnc_ext.errors import InputError

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
COLOURS = (
    *(PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.PALETTE),
    *(PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR, PHOTOMETRIC.SEPARATED),
)
IMAGEJ_LINEAR = 0  # the calibration c0 + c1 · value, by which ImageJ also stores signed values


def read_tiff(file: BinaryIO, request: Request) -> Raster | None:
    with tifffile.TiffFile(file, **OWN_PAGES) as tiff:
        stack = stack_of(tiff, request)
        page = stack.page
        require_pixels(page.imagewidth, page.imagelength)
        if page.photometric not in COLOURS:
            raise InputError(f"its colour model {PHOTOMETRIC(page.photometric).name} is not read")
        scales, offsets = _scaling(tiff, page, stack.bands) if request.physical else ((), ())
        if request.deep_only and page.bitspersample <= 8 and page.dtype != np.int8 and not scales:
            return None
        request.claim(page.imagewidth * page.imagelength, stack.nbytes)

        def frame(index: int) -> Raster:
            raster = Raster(stack.read(index), scales=scales, offsets=offsets)
            return _as_tagged(raster, page, request)

        return replace(chosen(stack.frames, frame, request), frames=stack.frames + stack.others)


def _as_tagged(raster: Raster, page: tifffile.TiffPage, request: Request) -> Raster:
    """One frame, with the colours, transparency and no-data that the tags give its samples."""
    samples, nodata = np.asarray(raster.samples), page.tags.valueof("GDAL_NODATA")
    raster.inverted = page.photometric == PHOTOMETRIC.MINISWHITE
    raster.nodata = float(nodata) if nodata else None
    raster.orientation = int(page.tags.valueof("Orientation", 1))
    raster.georeferenced = page.is_geotiff
    is_cmyk, last = page.photometric == PHOTOMETRIC.SEPARATED, page.extrasamples[-1:]
    raster.premultiplied = last == (EXTRASAMPLE.ASSOCALPHA,)
    has_alpha = raster.premultiplied or last == (EXTRASAMPLE.UNASSALPHA,)
    if has_alpha and samples.shape[2] > 1 and not request.as_bands:
        if not (raster.premultiplied or is_cmyk):
            require_mask(samples, raster.georeferenced)
        samples, raster.alpha = samples[..., :-1], samples[..., -1]
    stored = samples
    if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None:
        shift = 8 if page.colormap.max() > 255 else 0  # entries of 8 bits may be padded to 16
        samples = (page.colormap.T >> shift).astype(np.uint8).take(samples[..., 0], axis=0)
    elif page.bitspersample < 8:
        samples = samples.astype(np.uint8) * (255 // (2**page.bitspersample - 1))
    elif is_cmyk and samples.shape[2] == 4 and not request.as_bands:
        inks = Image.frombytes("CMYK", raster.size, stretched_bytes(samples).tobytes())
        samples = np.asarray(inks.convert("RGB"))
    if raster.nodata is not None and samples.dtype == np.uint8 and not raster.scaled:
        # In 8 bits, one band alone often has that value, as a saturated one has 255.
        gaps = (stored == raster.nodata).all(2, keepdims=True)
        samples = np.where(gaps, np.uint8(255 if raster.inverted else 0), samples)
    raster.samples = samples
    return raster


def _scaling(
    tiff: tifffile.TiffFile, page: tifffile.TiffPage, bands: int
) -> tuple[Sequence[float], Sequence[float]]:
    """Each band's scale and offset, as GDAL or ImageJ records them. Empty if they do nothing."""
    found = {"scale": [1.0] * bands, "offset": [0.0] * bands}
    if text := page.tags.valueof("GDAL_METADATA"):
        for role, values in found.items():
            for item in ElementTree.fromstring(text).iterfind(f"Item[@role='{role}']"):
                # A page describes its own samples, and a stack's first page stands for the others.
                for band in range(int(item.get("sample", 0)), bands, page.samplesperpixel):
                    values[band] = float(item.text or "")
    elif (imagej := tiff.imagej_metadata or {}).get("cf") == IMAGEJ_LINEAR:
        found = {"scale": [float(imagej["c1"])] * bands, "offset": [float(imagej["c0"])] * bands}
    is_identity = set(found["scale"]) == {1} and set(found["offset"]) == {0}
    if is_identity or page.photometric == PHOTOMETRIC.PALETTE or page.bitspersample < 8:
        return (), ()
    return found["scale"], found["offset"]


def is_mask(alpha: np.ndarray, georeferenced: bool) -> bool:
    """GDAL tags the fourth band of bytes as alpha, whatever it holds. Real alpha is mostly
    clear or opaque, and in a map wholly so.
    """
    opaque = alpha == (1 if alpha.dtype.kind == "f" else np.iinfo(alpha.dtype).max)
    share = 0.95 if georeferenced else 0.5
    return bool(np.count_nonzero(opaque) >= share * np.count_nonzero(alpha))


def require_mask(samples: np.ndarray, georeferenced: bool) -> None:
    if not is_mask(samples[..., -1], georeferenced):
        others = ",".join(map(str, range(1, count := samples.shape[2])))
        raise InputError(
            f"its band {count} is tagged as alpha, but looks like a measurement, such as infrared; "
            f"give --bands all to use it, or --bands {others} to leave it out"
        )
