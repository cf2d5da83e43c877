"""TIFF and GeoTIFF, of any depth and any number of bands."""

from typing import BinaryIO

import numpy as np
import tifffile
from PIL import Image
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from dnc_ext.data.decode.raster import Raster, Request, require_pixels
from dnc_ext.data.decode.rendering import stretched_bytes
from dnc_ext.errors import InputError

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
COLOURS = (
    *(PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.PALETTE),
    *(PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR, PHOTOMETRIC.SEPARATED),
)


def read_tiff(file: BinaryIO, request: Request) -> Raster | None:
    with tifffile.TiffFile(file) as tiff:
        page = tiff.pages.first
        require_pixels(width := page.imagewidth, height := page.imagelength)
        if page.photometric not in COLOURS:
            raise InputError(f"its colour model {PHOTOMETRIC(page.photometric).name} is not read")
        if request.deep_only and page.bitspersample <= 8 and page.dtype != np.int8:
            return None
        # Microscopes store each band as a grey page of its own.
        whole = tiff.series[0] if page.samplesperpixel == 1 else page
        request.claim(width * height, whole.nbytes)
        axes = [whole.axes.index(axis) for axis in "YX"]
        samples = np.moveaxis(whole.asarray(), axes, (0, 1)).reshape(height, width, -1)
        nodata = page.tags.valueof("GDAL_NODATA")
        raster = Raster(
            samples,
            inverted=page.photometric == PHOTOMETRIC.MINISWHITE,
            nodata=float(nodata) if nodata else None,
            orientation=int(page.tags.valueof("Orientation", 1)),
            georeferenced=page.is_geotiff,
        )
        is_cmyk, last = page.photometric == PHOTOMETRIC.SEPARATED, page.extrasamples[-1:]
        raster.premultiplied = last == (EXTRASAMPLE.ASSOCALPHA,)
        if (raster.premultiplied or last == (EXTRASAMPLE.UNASSALPHA,)) and not request.as_bands:
            if not (raster.premultiplied or is_cmyk):
                require_mask(samples, raster.georeferenced)
            samples, raster.alpha = samples[..., :-1], samples[..., -1]
        stored = samples
        if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None:
            samples = (page.colormap.T >> 8).astype(np.uint8).take(samples[..., 0], axis=0)
        elif page.bitspersample < 8:
            samples = samples.astype(np.uint8) * (255 // (2**page.bitspersample - 1))
        elif is_cmyk and samples.shape[2] == 4 and not request.as_bands:
            inks = Image.frombytes("CMYK", (width, height), stretched_bytes(samples).tobytes())
            samples = np.asarray(inks.convert("RGB"))
        if raster.nodata is not None and samples.dtype == np.uint8:
            # In 8 bits, one band alone often has that value, as a saturated one has 255.
            gaps = (stored == raster.nodata).all(2, keepdims=True)
            samples = np.where(gaps, np.uint8(255 if raster.inverted else 0), samples)
        raster.samples = samples
        return raster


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
