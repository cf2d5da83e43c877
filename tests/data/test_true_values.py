"""A file's values mean what its tags say, and an adapter reads them as it did when it was made."""

import io
import os
import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from torch import nn

from dnc_ext import archive, embed, load_adapter, load_images, predict, prepare, save_adapter
from dnc_ext.data import PixelStore, pixel_store
from dnc_ext.errors import DncWarning
from dnc_ext.models import input_spec_of, record_input_spec
from tests.data.test_ranges import RAMP, SIZE, identity, near, seen, written
from tests.pictures import noise

pydicom = pytest.importorskip("pydicom")
pytestmark = [
    pytest.mark.filterwarnings("error::dnc_ext.errors.DncWarning"),
    pytest.mark.filterwarnings("ignore:Dataset has no geotransform"),
]

HOUNSFIELD = np.round(-1000 + 1500 * RAMP)
TWELVE_BITS = np.round(4095 * RAMP).astype(np.uint16)


def geotiff(path, planes, scales=None, offsets=None, **options):
    rasterio = pytest.importorskip("rasterio")
    path.parent.mkdir(parents=True, exist_ok=True)
    with rasterio.open(
        path, "w", "GTiff", SIZE, SIZE, len(planes), dtype=planes.dtype, **options
    ) as file:
        file.write(planes)
        if scales:
            file.scales, file.offsets = scales, offsets
    return path


def dicom(path, stored, kind="MONOCHROME2", **elements):
    path.parent.mkdir(parents=True, exist_ok=True)
    header = pydicom.Dataset()
    header.set_pixel_data(stored, kind, 8 * stored.itemsize)
    header.SOPClassUID = pydicom.uid.CTImageStorage
    header.update(elements)
    header.save_as(path, enforce_file_format=True)
    return path


def ct(path, window=None, values=HOUNSFIELD, **elements):
    elements |= {"WindowCenter": window[0], "WindowWidth": window[1]} if window else {}
    elements = {"Modality": "CT", "RescaleSlope": 1, "RescaleIntercept": -1024} | elements
    return dicom(path, np.uint16(values + 1024), **elements)


def between(values, black, white):
    return ((values - black) / (white - black)).clip(0, 1)


def adapted(path, images, older=False, **spec):
    """A model whose features are its pixels, through an adapter that was fitted to `images`."""

    def model():
        (conv := nn.Conv2d(3, 3, 3, padding=1, bias=False)).weight.data.zero_()
        nn.init.dirac_(conv.weight)
        record_input_spec(network := nn.Sequential(conv, nn.Flatten()), input_spec_of(identity()))
        return network

    prepare(network := model(), "full")
    record_input_spec(network, images.input_spec(network))
    save_adapter(network, path)
    if older:  # as format 2 had it
        stored = archive.peek(path, "adapter").manifest["preprocessing"] | spec
        stored.pop("units", None)
        archive.amend(path, "adapter", format=2, preprocessing=stored)
    return load_adapter(model(), path)


def through(model, path):
    return embed(model, load_images(path)).view(-1, 3, SIZE, SIZE).numpy()


@pytest.mark.parametrize("dtype", ["uint16", "uint8"])
def test_each_bands_scale_and_offset_apply(tmp_path, dtype):
    planes = (1 + noise(3, SIZE, SIZE) // 2).astype(dtype)
    planes[:, 0] = 0
    scales, offsets = np.array([2, 0.5, 1]), np.array([10, 30, 0])
    geotiff(tmp_path / "a.tif", planes, [*scales], [*offsets], nodata=0)
    expected = (planes * scales[:, None, None] + offsets[:, None, None]) * (planes > 0)
    np.testing.assert_allclose(300 * seen(tmp_path, range="0:300")[0], expected, atol=0.01)
    assert load_images(tmp_path).input_spec(identity()).range[0][1] > 255


def test_an_offset_with_its_tag_changes_nothing(tmp_path):
    planes = np.stack([near(400, seed) * 4 for seed in range(3)])
    geotiff(tmp_path / "a.tif", planes)
    geotiff(tmp_path / "b.tif", planes + 1000, [1] * 3, [-1000] * 3)
    np.testing.assert_allclose(*seen(tmp_path), atol=1e-4)


def test_imagejs_calibration_applies(tmp_path):
    calibration = {"cf": 0, "c0": -32768.0, "c1": 1.0}
    stored = np.uint16(HOUNSFIELD + 32768)
    tifffile.imwrite(tmp_path / "a.tif", stored, imagej=True, metadata=calibration)
    found = seen(tmp_path, range="-1000:500")[0, 0]
    np.testing.assert_allclose(found, between(HOUNSFIELD, -1000, 500), atol=1e-4)


def test_an_offset_without_a_tag_is_mentioned(tmp_path):
    def tile(level, seed):
        return near(level, seed) + np.uint16(3000 * RAMP)

    for name, level in ("dark", 300), ("bright", 700):
        written(tmp_path / "support" / name, *(tile(level, seed) for seed in range(3)))
    support = load_images(tmp_path / "support")
    predict(identity(), support, load_images(written(tmp_path / "one class", tile(720, 9))))
    raised = written(tmp_path / "raised", tile(1300, 8), tile(1700, 9))
    with pytest.warns(
        DncWarning, match=r"levels differ from the support's.* near 16\d\d\.?\d* in band"
    ):
        predict(identity(), support, load_images(raised))


@pytest.mark.parametrize("tags", [{}, {"Modality": "OT", "RescaleType": "HU"}, {"Modality": "PT"}])
def test_equal_values_in_physical_units_look_alike_under_any_window(tmp_path, tags):
    for index, window in enumerate([(40, 400), (-600, 1000), None]):
        ct(tmp_path / f"{index}.dcm", window, **tags)
    for image in seen(tmp_path):  # from the one window's black to the other's white
        np.testing.assert_allclose(image[0], between(HOUNSFIELD, -1100, 239), atol=1e-4)


def test_an_adapter_records_its_files_window(tmp_path):
    images = load_images(ct(tmp_path / "set" / "0.dcm", (40, 400)))
    model = adapted(tmp_path / "adapter", images)
    for window in (40, 400), (-600, 1500), None:
        found = through(model, ct(tmp_path / "new.dcm", window))[0, 0]
        np.testing.assert_allclose(found, between(HOUNSFIELD, -160, 239), atol=1e-4)
    assert archive.peek(tmp_path / "adapter", "adapter").manifest["format"] == 3


def test_values_of_no_unit_keep_their_own_window_or_get_one(tmp_path):
    for gain in 1, 3:
        window = {"WindowCenter": 2000 * gain, "WindowWidth": 4000 * gain}
        dicom(tmp_path / "set" / f"{gain}.dcm", TWELVE_BITS * gain, Modality="MR", **window)
    model = adapted(tmp_path / "adapter", load_images(tmp_path / "set"))
    np.testing.assert_allclose(*through(model, tmp_path / "set"), atol=1e-3)
    with pytest.warns(DncWarning, match="scaled on its own"):
        found = through(model, dicom(tmp_path / "new.dcm", TWELVE_BITS, Modality="MR"))
    np.testing.assert_allclose(found[0, 0], RAMP, atol=1e-3)


def test_older_adapters_read_values_as_they_did(tmp_path):
    grey = tmp_path / "a.jp2"
    grey.write_bytes(imagecodecs.jpeg2k_encode(TWELVE_BITS, bitspersample=12))
    tagged = geotiff(tmp_path / "a.tif", TWELVE_BITS[None], [1e-4], [-0.1])
    for path, span, expected in [
        (ct(tmp_path / "a.dcm", (-600, 1000)), (0, 1), between(HOUNSFIELD, -1100, -101)),
        (tagged, (0, 4095), RAMP),
        (grey, (0, 16 * 4095), RAMP),
    ]:
        model = adapted(tmp_path / "old", load_images(path), older=True, range=[span] * 3)
        save_adapter(model, tmp_path / "again")
        assert archive.peek(tmp_path / "again", "adapter").manifest["format"] == 2
        np.testing.assert_allclose(through(model, path)[0, 0], expected, atol=2e-4)


def test_an_adapter_records_the_frames(tmp_path):
    stack = noise(3, SIZE, SIZE)
    path = dicom(tmp_path / "a.dcm", stack)
    model = adapted(tmp_path / "adapter", images := load_images(path, frames="max"))
    np.testing.assert_allclose(255 * through(model, path)[0, 0], stack.max(0), atol=0.01)
    assert archive.peek(tmp_path / "adapter", "adapter").manifest["format"] == 3
    first = load_images(path, frames="first").input_spec(model)
    assert not torch.equal(images.pixels(input_spec_of(model)), images.pixels(first))


def item(**elements):
    (found := pydicom.Dataset()).update(elements)
    return found


@pytest.mark.parametrize("modality", ["CT", "MR"])
def test_an_enhanced_files_frames_have_their_own_transforms(tmp_path, modality):
    stack, slopes = noise(3, SIZE, SIZE).astype(np.uint16), [1, 2, 3]
    rescales = (item(RescaleSlope=slope, RescaleIntercept=0) for slope in slopes)
    window = item(WindowCenter=500, WindowWidth=1000)
    groups = {
        "PerFrameFunctionalGroupsSequence": [
            item(PixelValueTransformationSequence=[rescale]) for rescale in rescales
        ],
        "SharedFunctionalGroupsSequence": [item(FrameVOILUTSequence=[window])],
    }
    dicom(tmp_path / "a.dcm", stack, Modality=modality, **groups)
    values = stack * np.reshape(slopes, (3, 1, 1))
    choices = {
        "first": values[0],
        "middle": values[1],
        "max": values.max(0),
        "mean": values.mean(0),
    }
    for frames, expected in choices.items():
        np.testing.assert_allclose(seen(tmp_path, frames=frames)[0, 0], expected / 999, atol=1e-4)


@pytest.mark.parametrize("bits", [8, 16])
def test_a_palette_of_8_bits_may_be_padded(tmp_path, bits):
    palette, indices, tables = noise(256, 3), noise(SIZE, SIZE), {}
    for colour, column in zip(("Red", "Green", "Blue"), palette.T, strict=True):
        tables[f"{colour}PaletteColorLookupTableDescriptor"] = [256, 0, bits]
        tables[f"{colour}PaletteColorLookupTableData"] = column.astype("<u2").tobytes()
    dicom(tmp_path / "a.dcm", indices, "PALETTE COLOR", **tables)
    found = 255 * seen(tmp_path)[0].transpose(1, 2, 0)
    np.testing.assert_allclose(found, palette[indices], atol=0.01)


DEEP_GREY = {
    "jp2": imagecodecs.jpeg2k_encode(TWELVE_BITS, bitspersample=12, codecformat="jp2"),
    "j2k": imagecodecs.jpeg2k_encode(TWELVE_BITS, bitspersample=12, codecformat="j2k"),
    "pgm": f"P5 {SIZE} {SIZE} 4095\n".encode() + TWELVE_BITS.astype(">u2").tobytes(),
}


@pytest.mark.parametrize("kind", DEEP_GREY)
def test_twelve_bits_are_not_raised_to_sixteen(tmp_path, kind):
    (tmp_path / f"a.{kind}").write_bytes(DEEP_GREY[kind])
    np.testing.assert_array_equal(
        (4095 * seen(tmp_path, range="0:4095")[0, 0]).round(), TWELVE_BITS
    )


@pytest.mark.parametrize(("compression", "orientation"), [(None, 1), ("lzw", 3), (None, 6)])
def test_ycbcr_that_is_no_jpeg_has_its_colours(tmp_path, compression, orientation):
    stored = np.asarray(Image.fromarray(photo := noise(SIZE, SIZE, 3)).convert("YCbCr"))
    options = {"compression": compression, "extratags": [(274, "H", 1, orientation)]}
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="ycbcr", **options)
    upright = np.rot90(photo, {1: 0, 3: 2, 6: -1}[orientation])
    np.testing.assert_allclose(255 * seen(tmp_path)[0].transpose(1, 2, 0), upright, atol=3.1)


def test_ycbcr_may_be_subsampled(tmp_path):
    y, cb, cr = Image.new("RGB", (1, 1), colour := (200, 60, 30)).convert("YCbCr").getpixel((0, 0))
    blocks = np.resize(np.uint8([y, y, y, y, cb, cr]), (SIZE, SIZE, 3))  # of 2×2 pixels each
    tifffile.imwrite(file := io.BytesIO(), blocks, photometric="ycbcr", byteorder="<")
    whole, halved = (struct.pack("<HHIHH", 530, 3, 2, factor, factor) for factor in (1, 2))
    (tmp_path / "a.tif").write_bytes(file.getvalue().replace(whole, halved))
    np.testing.assert_allclose(255 * seen(tmp_path)[0].reshape(3, -1).T, [colour] * SIZE**2, atol=3)


def test_a_store_on_disk_needs_nothing_that_windows_lacks(tmp_path, monkeypatch):
    for name in "preadv", "posix_fallocate":
        monkeypatch.delattr(os, name, raising=False)
    monkeypatch.delenv("TMPDIR", raising=False)
    monkeypatch.setattr(pixel_store, "DISK_FOLDER", str(tmp_path / "missing"), raising=False)
    images = noise(5, 4, 4, 3)
    store = PixelStore.filled(torch.from_numpy(images), [images], on_disk=True)
    np.testing.assert_array_equal(store[[4, 0, 2]], images[[4, 0, 2]])
