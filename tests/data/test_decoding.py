"""Files as people have them give the picture that a clean PNG gives."""

import struct
import sys
import threading
import time

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import ExifTags, Image

from dnc_ext import load_images
from dnc_ext.data.decode import raster
from dnc_ext.data.listing import source
from dnc_ext.errors import InputError
from tests.pictures import noise, save

SIZE = 16
RGB = noise(SIZE, SIZE, 3)
RGB[0, 0], RGB[0, 1] = 0, 255
GREY = RGB[..., 0]
GREY_RGB = np.dstack([GREY] * 3)
ALPHA = noise(SIZE, SIZE, seed=1)
MASK = np.where(ALPHA > 80, 255, ALPHA)  # mostly opaque, as real alpha is
RGBA = np.dstack([RGB, ALPHA])
CMYK = np.dstack([255 - RGB, np.zeros_like(GREY)])
PALETTE = noise(256, 3, seed=2)


def on_white(colour, alpha):
    return 255 - (255 - colour) * (alpha[..., None] / 255)


def deep(samples, white=65535):
    return np.round(samples * (white / 255)).astype(np.uint16)


def pillow(pixels, format, mode=None, **options):
    def write(path):
        image = Image.frombytes(mode, (SIZE, SIZE), pixels) if mode else Image.fromarray(pixels)
        if mode == "P":
            image.putpalette(PALETTE.tobytes())
        image.save(path, format, **options)

    return write


def png(samples):
    return lambda path: path.write_bytes(imagecodecs.png_encode(np.ascontiguousarray(samples)))


def tiff(samples, photometric="minisblack", **options):
    return lambda path: tifffile.imwrite(path, samples, photometric=photometric, **options)


def decoded(folder, write, name="image.jpg", **options):  # mostly the wrong extension
    write(folder / name)
    return load_images(folder, **options).pixels(SIZE)[0].numpy().astype(float)


FILES = {
    "bmp": (pillow(RGB, "BMP"), RGB),
    "webp": (pillow(RGB, "WEBP", lossless=True), RGB),
    "grey": (pillow(GREY, "PNG"), GREY_RGB),
    "one bit": (pillow(GREY > 127, "PNG"), 255 * (GREY_RGB > 127)),
    "palette": (pillow(GREY.tobytes(), "GIF", "P"), PALETTE[GREY]),
    "palette with a clear colour": (
        pillow(GREY.tobytes(), "PNG", "P", transparency=0),
        on_white(PALETTE[GREY], 255 * (GREY != 0)),
    ),
    "tiff with alpha": (
        tiff(np.dstack([RGB, MASK]), "rgb", extrasamples=["unassalpha"]),
        on_white(RGB, MASK),
    ),
    "alpha": (pillow(RGBA, "PNG"), on_white(RGB, ALPHA)),
    "grey with alpha": (pillow(np.dstack([GREY, ALPHA]), "PNG"), on_white(GREY_RGB, ALPHA)),
    "cmyk jpeg": (pillow(CMYK.tobytes(), "JPEG", "CMYK", quality=100), RGB),
    "16-bit grey png": (png(deep(GREY)), GREY_RGB),
    "16-bit png with alpha": (png(deep(RGBA)), on_white(RGB, ALPHA)),
    "16-bit png that stays dim": (png(deep(RGB // 2)), RGB // 2),
    "12 bits in a 16-bit png": (png(deep(RGB, 4095)), RGB),
    "16-bit pgm": (pillow(deep(GREY), "PPM"), GREY_RGB),
    "lzw tiff": (tiff(RGB, "rgb", compression="lzw"), RGB),
    "jpeg tiff": (
        tiff(GREY_RGB, "rgb", compression="jpeg", compressionargs={"level": 100}),
        GREY_RGB,
    ),
    "big-endian 16-bit tiff": (tiff(deep(RGB), "rgb", byteorder=">"), RGB),
    "planar tiff": (tiff(RGB.transpose(2, 0, 1), "rgb", planarconfig="separate"), RGB),
    "a page per band": (tiff(RGB.transpose(2, 0, 1)), RGB),
    "two bands": (tiff(RGB.transpose(2, 0, 1)[:2]), RGB * [1, 1, 0]),
    "rgb frames": (tiff(np.stack([RGB, GREY_RGB] * 3), "rgb"), RGB),
    "palette tiff of 8 bits": (tiff(GREY, "palette", colormap=np.uint16(PALETTE.T)), PALETTE[GREY]),
    "white is zero": (tiff(255 - GREY, "miniswhite"), GREY_RGB),
    "one-bit tiff": (tiff(GREY > 127), 255 * (GREY_RGB > 127)),
    "palette tiff": (tiff(GREY, "palette", colormap=deep(PALETTE.T)), PALETTE[GREY]),
    "cmyk tiff with alpha": (
        tiff(np.dstack([CMYK, ALPHA]), "separated", extrasamples=["unassalpha"]),
        on_white(RGB, ALPHA),
    ),
    "premultiplied tiff": (
        tiff(
            np.dstack([np.round(RGB * (ALPHA[..., None] / 255)).astype(np.uint8), ALPHA]),
            "rgb",
            extrasamples=["assocalpha"],
        ),
        on_white(RGB, ALPHA),
    ),
    "float in 0..1": (tiff(np.float32(RGB / 510), "rgb"), RGB / 2),
    "float in kelvin": (tiff(270 + GREY / 10), GREY_RGB),
    "float with holes": (tiff(np.where(GREY == 0, np.nan, GREY / 255)), GREY_RGB),
    "signed": (tiff(GREY.astype(np.int16) * 10 - 1000), GREY_RGB),
    "blank 16-bit": (tiff(np.zeros_like(GREY, np.uint16)), 0 * RGB),
}


@pytest.mark.parametrize(("write", "expected"), FILES.values(), ids=FILES)
def test_file_gives_the_picture_that_a_viewer_shows(tmp_path, write, expected):
    np.testing.assert_allclose(decoded(tmp_path, write, range="image"), expected, atol=2)
    np.testing.assert_allclose(decoded(tmp_path, write), expected, atol=6)  # between percentiles


def test_heic(tmp_path):
    pillow_heif = pytest.importorskip("pillow_heif")
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    options = {"quality": -1, "chroma": 444, "matrix_coefficients": 0, "exif": exif.tobytes()}
    picture = pillow_heif.from_bytes("RGB", (8, SIZE), np.rot90(RGB[:8]).tobytes())
    picture.save(tmp_path / "IMG_1", **options)
    expected = Image.fromarray(RGB[:8]).resize((SIZE, SIZE), Image.Resampling.BILINEAR)
    np.testing.assert_allclose(load_images(tmp_path).pixels(SIZE)[0], expected, atol=2)


@pytest.mark.parametrize(
    ("start", "module", "extra"),
    [(b"\0\0\0\x18ftypheic", "pillow_heif", "heic"), (bytes(128) + b"DICM", "pydicom", "medical")],
)
def test_a_missing_extra_is_named(tmp_path, monkeypatch, start, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf"pip install 'dnc_ext\[{extra}\]'"):
        decoded(tmp_path, lambda path: path.write_bytes(start), "no extension")


# How a camera stores an upright scene under each EXIF orientation.
STORED = {
    2: RGB[:, ::-1],
    3: RGB[::-1, ::-1],
    4: RGB[::-1],
    5: RGB.transpose(1, 0, 2),
    6: np.rot90(RGB),
    7: RGB[::-1, ::-1].transpose(1, 0, 2),
    8: np.rot90(RGB, -1),
}


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", STORED)
def test_exif_orientation_is_undone(tmp_path, orientation, format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    lossless = {"quality": 100, "subsampling": 0} if format == "JPEG" else {}
    write = pillow(STORED[orientation], format, exif=exif, **lossless)
    np.testing.assert_allclose(decoded(tmp_path, write), RGB, atol=4)


def test_large_jpeg_resizes_as_if_it_were_decoded_whole(tmp_path):
    Image.fromarray(RGB).resize((1200, 800), Image.Resampling.BICUBIC).save(tmp_path / "a.jpg")
    with Image.open(tmp_path / "a.jpg") as whole:
        expected = np.asarray(whole.resize((SIZE, SIZE), Image.Resampling.BILINEAR), float)
    assert np.abs(load_images(tmp_path).pixels(SIZE)[0].numpy() - expected).mean() < 1


def cut_off(path):
    pillow(RGB, "PNG")(path)
    path.write_bytes(path.read_bytes()[:200])


REFUSED = {
    "13 bands": (tiff(noise(SIZE, SIZE, 13), planarconfig="contig"), "13 bands"),
    "infrared": (tiff(RGBA, "rgb", extrasamples=["unspecified"]), "4 bands"),
    "infrared as alpha": (tiff(RGBA, "rgb", extrasamples=["unassalpha"]), "alpha.*--bands all"),
    "a stack": (tiff(noise(6, SIZE, SIZE)), "6 bands or slices"),
    "lab": (tiff(RGB, "cielab"), "CIELAB"),
    "empty": (lambda path: path.touch(), "damaged"),
    "a web page": (lambda path: path.write_text("<html>404</html>"), "damaged"),
    "cut off": (cut_off, "truncated"),
    "a bare tiff header": (lambda path: path.write_bytes(b"II*\0"), ""),
    "a broken link": (lambda path: path.symlink_to("gone"), "not a file"),
}


@pytest.mark.parametrize(("write", "reason"), REFUSED.values(), ids=REFUSED)
def test_unusable_file_is_named(tmp_path, write, reason):
    save(tmp_path / "good.png")
    with pytest.raises(InputError, match=rf"^cannot read the image .*bad\.tif: .*{reason}.*$"):
        decoded(tmp_path, write, "bad.tif")


@pytest.mark.parametrize("side", [9_000, 10_000, 20_000])  # the last two are past Pillow's limits
@pytest.mark.filterwarnings("error")
def test_too_many_pixels_are_refused_by_our_limit(tmp_path, side):
    save(tmp_path / "a.bmp")
    header = bytearray((tmp_path / "a.bmp").read_bytes())
    struct.pack_into("<ii", header, 18, side, side)
    (tmp_path / "a.bmp").write_bytes(header)
    tifffile.imwrite(tmp_path / "b.tif", shape=(side, side), dtype=np.uint8)  # a sparse file
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match=f"{side} pixels, past the limit of 80 .*dnc map"):
            load_images(path).pixels(SIZE)


def test_too_deep_samples_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(raster, "MAX_SAMPLE_BYTES", RGB.size * 4)
    decoded(tmp_path, tiff(np.float32(RGB), "rgb"))
    with pytest.raises(InputError, match=r"its samples take .* past the limit"):
        decoded(tmp_path, tiff(np.float64(RGB), "rgb"))


@pytest.mark.parametrize("write", [pillow(RGB, "PNG"), tiff(GREY)])
def test_threads_share_one_allowance_of_pixels(tmp_path, monkeypatch, write):
    holding, seen, both = [], [], threading.Barrier(2, timeout=10)

    def crop(self, index, picture):
        holding.append(picture)
        both.wait()
        time.sleep(0.01)  # for a third to come in, if it could
        seen.append(len(holding))
        holding.pop()
        return picture

    for index in range(6):
        write(tmp_path / f"{index}.png")
    monkeypatch.setattr(raster, "MAX_PIXELS", 2 * SIZE * SIZE)
    monkeypatch.setattr(source.Source, "crop", crop)
    monkeypatch.setattr(source, "BLOCK_IMAGES", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 6)
    load_images(tmp_path).pixels(SIZE)
    assert max(seen) == 2
