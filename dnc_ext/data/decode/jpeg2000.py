"""JPEG 2000 of more bands or bits than Pillow keeps, as aerial surveys publish it."""

import struct
from typing import BinaryIO

import numpy as np

from dnc_ext.data.decode.raster import Raster, Request, require_pixels
from dnc_ext.data.decode.tiff import require_mask

SIGNATURE = b"\0\0\0\x0cjP  \r\n\x87\n"
HEADER_BYTES = 4096


def read(file: BinaryIO, request: Request) -> Raster | None:
    """None for grey or 8-bit RGB, which Pillow reads whole."""
    header = file.read(HEADER_BYTES).partition(b"ihdr")[2].ljust(11, b"\0")
    file.seek(0)
    height, width, bands, depth = struct.unpack_from(">IIHB", header)
    if bands < 3 or (bands == 3 and depth < 8):  # `depth` is one less than the bits
        return None
    import imagecodecs  # large, and few files need it

    require_pixels(width, height)
    request.claim(width * height, 4 * width * height * bands)  # the decoder works in int32
    samples = np.asarray(imagecodecs.jpeg2k_decode(file.read(), planar=False))
    if bands != 4 or request.as_bands:
        return Raster(samples)
    require_mask(samples, georeferenced=False)
    return Raster(samples[..., :3], samples[..., 3])
