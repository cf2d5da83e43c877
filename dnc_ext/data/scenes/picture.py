"""An image with no place on the ground, such as a micrograph. It is decoded whole, as any other
command's images are, and needs no rasterio.
"""

import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from dnc_ext.data.decode import DICOM_SUFFIXES, pillow, read_file, tiff
from dnc_ext.data.decode.band_options import Reading
from dnc_ext.data.decode.raster import MAX_PIXELS, Raster, Request
from dnc_ext.data.decode.rendering import is_known, on_white
from dnc_ext.data.scenes.canvas import OVERVIEW_SIDE, Canvas
from dnc_ext.errors import InputError, first_line

# GeoTIFF's pixel scale, tie points and transform; RPCs; and GDAL's no-data.
GEO_TAGS = 33550, 33922, 34264, 50844, 42113
WHOLE_BYTES = 2**28  # a larger TIFF is read by windows
OURS_ALONE = ".npy", ".heic", ".heif", *DICOM_SUFFIXES


class Picture(Canvas):
    def __init__(self, path: Path, reading: Reading) -> None:
        super().__init__(path)
        self.reading = reading
        request = Request(
            as_bands=bool(reading.bands),
            raw=reading.scale == "given",
            frames=reading.frames,
            slices_as_bands=bool(reading.bands),
            units=reading.units or "physical",
            stretched=reading.scale == "image",
        )
        raster = decoded(path, request)
        samples, alpha = raster.samples, raster.alpha
        if isinstance(samples, Image.Image):
            if not (request.as_bands and samples.mode in ("RGBA", "CMYK")):
                if samples.has_transparency_data:
                    alpha = np.asarray(samples.convert("RGBA").getchannel("A"))
                samples = on_white(samples)
            samples = np.asarray(samples)
        known = np.asarray(is_known(samples, raster.nodata).any(2))
        if alpha is not None:
            known &= alpha > 0
        self._samples, self._known = (upright(a, raster.orientation) for a in (samples, known))
        self._raster = replace(raster, samples=self._samples, alpha=None, orientation=1)
        self.height, self.width, self.bands = self._samples.shape

    @property
    def overview(self) -> tuple[np.ndarray, np.ndarray]:
        every = slice(None, None, math.ceil(max(self.height, self.width) / OVERVIEW_SIDE))
        return self.at(every, every)

    def at(self, rows: slice, columns: slice) -> tuple[np.ndarray, np.ndarray]:
        return self._samples[rows, columns], self._known[rows, columns]

    def as_raster(self, samples: np.ndarray, request: Request) -> Raster:
        return replace(self._raster, samples=samples, size=(0, 0))


def is_picture(path: Path) -> bool:
    """Whether it is of a format and a size that we decode, and nothing puts it on the ground."""
    suffix = path.suffix.lower()
    world_files = ".wld", f"{suffix}w", f"{suffix[:2]}{suffix[-1:]}w", f"{path.suffix}.aux.xml"
    if suffix in OURS_ALONE:
        return True
    if suffix == ".jp2" or (suffix and any(path.with_suffix(s).exists() for s in world_files)):
        return False
    # What cannot be opened here is left to rasterio, which reads it or says why not.
    with suppress(OSError, SyntaxError, ValueError, IndexError), path.open("rb") as file:
        is_tiff = file.read(4) in tiff.SIGNATURES
        file.seek(0)
        if not is_tiff:
            return math.prod(pillow.opened(file).size) <= MAX_PIXELS
        with tifffile.TiffFile(file) as opened:
            page = opened.pages.first
            fits = page.nbytes <= WHOLE_BYTES and page.imagewidth * page.imagelength <= MAX_PIXELS
            return fits and not any(tag in page.tags for tag in GEO_TAGS)
    return False


def decoded(path: Path, request: Request) -> Raster:
    try:
        with request.held:
            raster = read_file(path, request)
    except MemoryError:
        raise
    except Exception as error:  # each decoder has its own types for a damaged file
        raise InputError(f"cannot read the image {path}: {first_line(error)}") from error
    assert raster
    return raster


def upright(values: np.ndarray, orientation: int) -> np.ndarray:
    """A view of (H, W, ...), by EXIF's number."""
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(0, 1)
    down = -1 if orientation in (3, 4, 7, 8) else 1
    across = -1 if orientation in (2, 3, 6, 7) else 1
    return values[::down, ::across]
