"""DICOM, through pydicom. Only the elements that describe the pixels are read from a file, so no
message or output can hold a patient's.
"""

import re
from typing import Any, BinaryIO

import numpy as np

from dnc_ext.data.decode.raster import Raster, Request, from_extra, require_pixels
from dnc_ext.errors import InputError

SIGNATURE, PREAMBLE = b"DICM", 128
# Without a preamble: a group's length, the character set or the image's type.
FIRST_TAGS = re.compile(
    rb"[\x02\x08]\0\0\0(UL|\x04\0\0\0)|\x08\0[\x05\x08]\0(CS.\0|.\0\0\0)[A-Z\\]{2}", re.DOTALL
)
PIXELS = "PixelData", "FloatPixelData", "DoubleFloatPixelData"
GROUPS = "PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"
# Group 0028 holds the image's layout, its transforms and its palette.
ELEMENTS = [*range(0x0028_0002, 0x0028_0122), *range(0x0028_1050, 0x0028_1225), 0x0028_3000]
ELEMENTS += [0x0028_3010, 0x7FE0_0001, 0x7FE0_0002]
FAR = 1e30  # outside any window


def read_dicom(file: BinaryIO, request: Request) -> Raster | None:
    """The first frame."""
    pydicom = from_extra("pydicom", "medical", "DICOM")
    header = pydicom.dcmread(file, force=True, specific_tags=[*ELEMENTS, *GROUPS, *PIXELS])
    if not any(name in header for name in PIXELS):
        raise InputError(
            "it is damaged, or a DICOM file without pixels, such as a plan or a report"
        )
    require_pixels(header.Columns, header.Rows)
    request.claim(header.Columns * header.Rows)
    # A bare data set, as old archives have it, is of the default syntax.
    header.file_meta.setdefault("TransferSyntaxUID", pydicom.uid.ImplicitVRLittleEndian)
    syntax = header.file_meta.TransferSyntaxUID
    if not pydicom.pixels.get_decoder(syntax).is_available:
        raise InputError(f"{syntax.name} needs an extra; run: pip install 'dnc_ext[medical]'")
    stored = pydicom.pixels.pixel_array(header, index=0)  # colour comes as RGB
    kind = header.PhotometricInterpretation
    if kind == "PALETTE COLOR":
        colours = pydicom.pixels.apply_color_lut(stored, header)[..., :3]
        raster = Raster(colours / np.float32(np.iinfo(colours.dtype).max), windowed=True)
    elif stored.ndim == 3:
        raster = Raster(stored)
    else:
        raster = _grey(pydicom.pixels, stored, header, not request.raw)
    raster.inverted, raster.frames = kind == "MONOCHROME1", int(header.get("NumberOfFrames") or 1)
    return raster


def _grey(pixels: Any, stored: np.ndarray, header: Any, windows: bool) -> Raster:
    # An enhanced file keeps its rescale beside each frame, or beside them all.
    groups = (header.get(name)[0] for name in GROUPS if header.get(name))
    rescales = (group.get("PixelValueTransformationSequence") for group in groups)
    rescale = next((found[0] for found in rescales if found), header)
    for name in "RescaleSlope", "RescaleIntercept":
        if name in rescale and rescale.get(name) is None:  # present, but empty
            delattr(rescale, name)
    values = pixels.apply_modality_lut(stored, rescale)
    if windows and (table := header.get("VOILUTSequence")):
        shown = pixels.apply_voi(np.rint(values).astype(np.int32), header)
        black, white = 0, 2 ** table[0].LUTDescriptor[2] - 1
    elif windows and header.get("WindowCenter") is not None and header.get("WindowWidth"):
        with np.errstate(over="ignore"):  # of a sigmoid
            shown = pixels.apply_windowing(values, header)
            black, white = pixels.apply_windowing(np.array([-FAR, FAR]), header)
    elif windows and (table := header.get("ModalityLUTSequence")):  # its output is of no unit
        shown, black, white = values, 0, 2 ** table[0].LUTDescriptor[2] - 1
    elif values.dtype == np.uint8:
        return Raster(values[..., None])
    else:
        padding = stored == header.get("PixelPaddingValue")
        return Raster(np.where(padding, np.nan, values.astype(np.float32))[..., None])
    return Raster(((shown - black) / (white - black)).astype(np.float32)[..., None], windowed=True)
