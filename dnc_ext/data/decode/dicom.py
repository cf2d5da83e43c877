"""DICOM, through pydicom. Only the elements that describe the pixels are read from a file, so no
message or output can hold a patient's.
"""

import re
from dataclasses import replace
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from dnc_ext.data.decode.frames import chosen
from dnc_ext.data.decode.raster import Raster, Request, from_extra, require_pixels
from dnc_ext.errors import InputError
from dnc_ext.models.input_spec import Range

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
ELEMENTS += [0x0008_0060, 0x3004_000E]  # the modality, and the scale of a dose
RESCALE = "PixelValueTransformationSequence"
# Values in Hounsfield units, becquerels or grays. Those of MR and X-rays have no unit.
MEASURING = "CT", "PT", "RTDOSE"
PHYSICAL_UNITS = "HU", "HU_MOD", "MGML", "Z_EFF", "ED", "EDW", "PCT"
FAR = 1e30  # outside any window


def read_dicom(file: BinaryIO, request: Request) -> Raster | None:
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
    frames = int(header.get("NumberOfFrames") or 1)
    if header.PhotometricInterpretation.startswith("MONOCHROME"):
        return _grey(pydicom.pixels, header, frames, request)
    return chosen(frames, partial(_colour, pydicom.pixels, header), request)


def _colour(pixels: Any, header: Any, index: int) -> Raster:
    stored = pixels.pixel_array(header, index=index)  # as RGB, or a palette's indices
    if header.PhotometricInterpretation != "PALETTE COLOR":
        return Raster(np.atleast_3d(stored))
    entries, first, _ = header.RedPaletteColorLookupTableDescriptor
    palette = pixels.apply_color_lut(first + np.arange(entries or 2**16), header)[:, :3]
    white = 255 if palette.max() <= 255 else 65535  # entries of 8 bits may be padded to 16
    colours = palette.take(stored.astype(np.int32) - first, axis=0, mode="clip")
    return Raster(colours / np.float32(white), windowed=True)


def _grey(pixels: Any, header: Any, frames: int, request: Request) -> Raster:
    shown = 0 if request.frames in (None, "first") else frames // 2  # whose window counts
    voi = header if request.units == "stored" else _of_frame(header, shown, "FrameVOILUTSequence")
    unit = _of_frame(header, shown, RESCALE).get("RescaleType")
    is_measured = header.get("Modality") in MEASURING or unit in PHYSICAL_UNITS
    # A window is then only one way to view them, and equal values must look alike in every file.
    is_absolute = request.physical and is_measured and header.BitsAllocated > 8
    has_own = voi.get("VOILUTSequence") or _window(voi) or header.get("ModalityLUTSequence")
    windows = bool(has_own) and not (request.raw or is_absolute)

    def frame(index: int) -> Raster:
        stored = pixels.pixel_array(header, index=index)
        rescale = _of_frame(header, index, RESCALE)
        for name in "RescaleSlope", "RescaleIntercept":
            if name in rescale and rescale.get(name) is None:  # present, but empty
                delattr(rescale, name)
        values = pixels.apply_modality_lut(stored, rescale)
        if is_absolute and (grays := header.get("DoseGridScaling")):
            values = values * float(grays)
        if not windows and values.dtype != np.uint8:
            padding = stored == header.get("PixelPaddingValue")
            values = np.where(padding, np.nan, values.astype(np.float32))
        return Raster(values[..., None], inverted=header.PhotometricInterpretation == "MONOCHROME1")

    raster = chosen(frames, frame, request)
    if not windows:
        return replace(raster, medical=raster.deep, window=_window(voi))
    if voi is not header:
        header.update(voi)
    samples = _windowed(pixels, np.asarray(raster.samples), header)
    return replace(raster, samples=samples.astype(np.float32), windowed=True)


def _of_frame(header: Any, index: int, sequence: str) -> Any:
    """An enhanced file keeps its transforms beside each frame, or beside them all."""
    groups = (header.get(name) for name in GROUPS)
    items = (group[min(index, len(group) - 1)].get(sequence) for group in groups if group)
    return next((found[0] for found in items if found), header)


def _window(voi: Any) -> Range | None:
    """The black and white of its first window."""
    if voi.get("WindowCenter") is None or not voi.get("WindowWidth"):
        return None
    centre, width = (float(np.ravel(each)[0]) for each in (voi.WindowCenter, voi.WindowWidth))
    black = centre - width / 2
    return (black, black + (width - 1 if width > 1 else width)) if width > 0 else None


def _windowed(pixels: Any, values: np.ndarray, header: Any) -> np.ndarray:
    """From 0 to 1, as the file's own table or window shows them."""
    if table := header.get("VOILUTSequence"):
        shown = pixels.apply_voi(np.rint(values).astype(np.int32), header)
        return shown / (2 ** table[0].LUTDescriptor[2] - 1)
    if _window(header):
        with np.errstate(over="ignore"):  # of a sigmoid
            black, white = pixels.apply_windowing(np.array([-FAR, FAR]), header)
            return (pixels.apply_windowing(values, header) - black) / (white - black)
    return values / (2 ** header.ModalityLUTSequence[0].LUTDescriptor[2] - 1)  # of no unit
