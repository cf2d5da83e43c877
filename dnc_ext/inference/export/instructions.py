"""What an export tells the program that feeds it, since that program decodes the files itself."""

from typing import Any

from dnc_ext.models import InputSpec

PICTURE = (
    "Turn the image upright and convert it to 8-bit RGB. Resize all of it to {0}x{0}, without a "
    "crop, by antialiased bilinear interpolation: Pillow's image.resize(({0}, {0}), "
    "Image.BILINEAR). Divide by 255, and give float32 of shape (batch, 3, {0}, {0})."
)
RAW = (
    "Give the values of `bands` (of a grey image, three copies), with NaN for no-data, as float32 "
    "of shape (batch, {1}, {0}, {0}). An image of another size must be clipped to `range` and "
    "resized whole, each band as by Pillow's image.resize(({0}, {0}), Image.BILINEAR)."
)
UNITS = {
    "physical": "Values are in physical units: apply a TIFF's scale and offset, and DICOM's "
    "modality transform.",
    "stored": "Ignore a TIFF's scale and offset, but apply DICOM's modality transform.",
}
WINDOWS = {
    "physical": "Ignore the window of a DICOM file of CT, PET or doses, and make that of any other "
    "span `range`.",
    "stored": "Make a DICOM file's own window span `range`.",
}
INVERTED = "Mirror the values of MONOCHROME1 within `range`."
STRETCHED = (
    "First bring an image of more than 8 bits to 0 to 255: from its DICOM window; or from 0 to 1 "
    "if it has floats within that; or from 0 to 65535 if it has integers within that, and one "
    "above 16383; or else from its own least and greatest value."
)
FRAMES = {
    "first": "Of a file with several frames, take the first.",
    "middle": "Of a file with n frames, take frame n // 2, counted from 0.",
    "max": "Of a file with several frames, take each value's greatest over them.",
    "mean": "Of a file with several frames, take each value's mean over them.",
}


def instructions(spec: InputSpec) -> dict[str, Any]:
    """As JSON values: `resize` in words, and those of `bands`, `range`, `units` and `frames` that
    say something. docs/formats.md specifies them.
    """
    words = [FRAMES[spec.frames]] if spec.frames else []
    fields: dict[str, Any] = {"frames": spec.frames} if spec.frames else {}
    if spec.scale == "image":
        words.append(STRETCHED)
    words.append((RAW if spec.format > 1 else PICTURE).format(spec.size, spec.channels))
    if spec.format > 1:
        fields |= {"bands": spec.file_bands, "range": spec.file_range}
    if spec.range:
        fields["units"] = spec.units
        window = WINDOWS[spec.units] if spec.scale == "fitted" else "Ignore any DICOM window."
        words += [UNITS[spec.units], window, INVERTED]
    return {"resize": " ".join(words), **fields}
