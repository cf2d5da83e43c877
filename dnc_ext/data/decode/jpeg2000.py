"""JPEG 2000 of more bands or bits than Pillow keeps, as aerial surveys publish it."""

import struct
from typing import BinaryIO

import numpy as np

from dnc_ext.data.decode.raster import Raster, Request, require_pixels
from dnc_ext.data.decode.tiff import is_mask, require_mask

CODESTREAM = b"\xff\x4f\xff\x51"  # without a container, as a .j2k file has it
SIGNATURES = b"\0\0\0\x0cjP  \r\n\x87\n", CODESTREAM
HEADER_BYTES = 4096


def read(file: BinaryIO, request: Request) -> Raster | None:
    """None for what is left to Pillow, which shifts grey of 12 bits so that it fills 16."""
    start = file.read(HEADER_BYTES).ljust(HEADER_BYTES, b"\0")
    file.seek(0)
    if is_bare := start.startswith(CODESTREAM):
        width, height, bands, depth = struct.unpack_from(">II24xHB", start, 8)
    else:
        header = start.partition(b"ihdr")[2].ljust(11, b"\0")
        height, width, bands, depth = struct.unpack_from(">IIHB", header)
    is_picture = bands <= 3 and depth < 8  # `depth` is one less than the bits
    if is_picture or ((bands < 3 or is_bare) and not request.physical):
        return None
    import imagecodecs  # large, and few files need it

    require_pixels(width, height)
    request.claim(width * height, 4 * width * height * bands)  # the decoder works in int32
    samples = np.atleast_3d(imagecodecs.jpeg2k_decode(file.read(), planar=False))
    if bands == 2 and not request.as_bands and is_mask(samples[..., 1], georeferenced=False):
        return Raster(samples[..., :1], samples[..., 1])
    if bands != 4 or request.as_bands:
        return Raster(samples)
    require_mask(samples, georeferenced=False)
    return Raster(samples[..., :3], samples[..., 3])
