"""One image file to its values. The content decides the format, never the name."""

from collections.abc import Iterable
from pathlib import Path

from dnc_ext.data.decode import arrays, dicom, jpeg2000, pillow, tiff
from dnc_ext.data.decode.raster import Raster, Request
from dnc_ext.errors import InputError, listed, warn

DICOM_SUFFIXES = ".dcm", ".dicom"
# Such a file must decode: an error beats leaving it out unseen.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".tif", ".tiff", ".webp", ".gif", ".bmp", ".avif"),
    *(".jp2", ".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif", *DICOM_SUFFIXES),
)
START = dicom.PREAMBLE + len(dicom.SIGNATURE)


def images_among(root: Path, names: Iterable[str]) -> list[str]:
    """Beside other images, a .npy file is more likely their labels or features than one more."""
    names = list(names)
    found = [n for n in names if n.lower().endswith(IMAGE_SUFFIXES) or _looks_like_image(root / n)]
    npy = [name for name in names if name.lower().endswith(".npy")]
    if 0 < 2 * len(found) < len(npy):
        warn(f"left out {len(npy):,} .npy files, since {root} has other images: {listed(found)}")
    return found or npy


def read_file(path: Path, request: Request) -> Raster | None:
    """Each decoder raises types of its own for a damaged file."""
    if not path.is_file():
        raise InputError("it is not a file, or a link to one")
    with path.open("rb") as file:
        start = file.read(START)
        file.seek(0)
        if start[dicom.PREAMBLE :] == dicom.SIGNATURE:  # first: its preamble may be TIFF's
            return dicom.read_dicom(file, request)
        if start.startswith(tiff.SIGNATURES):
            return tiff.read_tiff(file, request)
        if start.startswith(arrays.SIGNATURE):
            return arrays.read_npy(path, request)
        named = start.startswith((b"\2\0", b"\x08\0")) and path.suffix.lower() in DICOM_SUFFIXES
        if named or dicom.FIRST_TAGS.match(start):  # without a preamble
            return dicom.read_dicom(file, request)
        if start.startswith(jpeg2000.SIGNATURES) and (raster := jpeg2000.read(file, request)):
            return raster
        try:
            return pillow.read_picture(file, request)
        except SyntaxError as error:
            raise InputError("it is damaged, or in an unsupported format") from error


def _looks_like_image(path: Path) -> bool:
    try:
        if not path.is_file() or path.name == "DICOMDIR":  # opening a pipe would wait for ever
            return False
        with path.open("rb") as file:
            start = file.read(START)
            file.seek(0)
            signed = start[dicom.PREAMBLE :] == dicom.SIGNATURE or start.startswith(tiff.SIGNATURES)
            known = signed or dicom.FIRST_TAGS.match(start) or pillow.is_heic(start)
            return bool(known or pillow.opened(file))
    except (OSError, SyntaxError, ValueError):
        return False
