"""On the files that pydicom installs, against its own transforms."""

import logging
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torch import nn

from dnc_ext import load_images
from dnc_ext.errors import DncWarning, InputError

pydicom = pytest.importorskip("pydicom")
pixels = pytest.importorskip("pydicom.pixels")
SIZE = 64


def sample(name):
    return pydicom.data.get_testdata_file(name, download=False)


def ours(path, **options):
    images = load_images(path, **options)
    spec = images.input_spec(nn.Identity(), SIZE)
    found = images.read(0, spec)
    return found / np.iinfo(found.dtype).max


def rendered(header, black=None, white=None):
    """As pydicom's guide has it. A window's output spans the stored type, and is then rescaled."""
    frame = pixels.pixel_array(header, index=0)
    if header.PhotometricInterpretation == "PALETTE COLOR":
        shown = pixels.apply_color_lut(frame, header) / 65535
    elif frame.ndim == 3:
        shown = frame / 255
    else:
        values = pixels.apply_voi_lut(pixels.apply_modality_lut(frame, header), header)
        black, white = (values.min(), values.max()) if black is None else (black, white)
        shown = np.dstack([(values.astype(float) - black) / (white - black)] * 3)
        shown = 1 - shown if header.PhotometricInterpretation == "MONOCHROME1" else shown
    planes = (Image.fromarray(plane.astype(np.float32)) for plane in shown.transpose(2, 0, 1))
    return np.dstack([plane.resize((SIZE, SIZE), Image.Resampling.BILINEAR) for plane in planes])


@pytest.mark.parametrize(
    ("name", "ends"),
    [
        *(
            (f"MR_small{syntax}.dcm", (-32768, 32767))
            for syntax in ("", "_RLE", "_bigendian", "_jpeg_ls_lossless", "_jp2klossless")
        ),
        ("CT_small.dcm", ()),
        ("JPGExtended.dcm", ()),
        ("examples_palette.dcm", ()),
        ("examples_rgb_color.dcm", ()),
        ("examples_ybr_color.dcm", ()),
    ],
)
def test_a_file_is_what_pydicom_shows(name, ends):
    expected = rendered(pydicom.dcmread(sample(name)), *ends)
    np.testing.assert_allclose(ours(sample(name), range="image"), expected, atol=0.006)
    if ends:  # its own window, in more than 8 bits
        np.testing.assert_allclose(ours(sample(name)), expected, atol=1e-4)


@pytest.mark.parametrize("change", ["inverted", "sigmoid", "table", "modality table", "bare"])
def test_other_transforms_and_forms(tmp_path, change):
    header, ends = pydicom.dcmread(sample("MR_small_implicit.dcm")), (-32768, 32767)
    if change == "inverted":
        header.PhotometricInterpretation = "MONOCHROME1"
    elif change == "sigmoid":
        header.VOILUTFunction = "SIGMOID"
    elif change.endswith("table"):
        table, ends = pydicom.Dataset(), (0, 65535)
        table.add_new("LUTDescriptor", "US", [2048, 100, 16])
        table.add_new("LUTData", "OW", (np.arange(2048) ** 2 // 64).astype("<u2").tobytes())
        header.VOILUTSequence = [table]
        if change == "modality table":
            header.ModalityLUTSequence = [table]
            del header.VOILUTSequence, header.WindowCenter, header.WindowWidth
    expected = rendered(header, *ends)
    if change == "bare":
        header.preamble, header.file_meta = None, pydicom.FileMetaDataset()
    header.save_as(tmp_path / "a.dcm", implicit_vr=True, little_endian=True)
    np.testing.assert_allclose(ours(tmp_path), expected, atol=1e-4)


@pytest.mark.parametrize(("name", "shift"), [("CT_small.dcm", -1024), ("MR_small.dcm", 0)])
def test_a_given_window_replaces_the_files(name, shift):
    header = pydicom.dcmread(sample(name))
    header.WindowCenter, header.WindowWidth = 200, 400
    expected = rendered(header, shift - 32768, shift + 32767)
    np.testing.assert_allclose(ours(sample(name), window="200:400"), expected, atol=1e-4)


def test_a_file_without_an_extension_is_found_and_its_frame_is_named(tmp_path):
    shutil.copy(sample("examples_ybr_color.dcm"), tmp_path / "IM0001")
    shutil.copy(sample("DICOMDIR"), tmp_path)
    with pytest.warns(DncWarning, match="IM0001 has several frames, of which the first is used"):
        assert len(load_images(tmp_path).pixels(SIZE)) == 1


@pytest.mark.parametrize(
    ("name", "reason"),
    [("MR_truncated.dcm", "less than expected"), ("rtplan.dcm", "without pixels")],
)
def test_a_file_without_whole_pixels_says_so(name, reason):
    with pytest.raises(InputError, match=f"{name}: .*{reason}"):
        ours(sample(name))


def test_no_patient_field_is_read(tmp_path, caplog):
    header = pydicom.dcmread(sample("CT_small.dcm"))
    with warnings.catch_warnings(action="ignore"):  # pydicom quotes what is invalid
        header.PatientName, header.PatientID = "Secret^" * 20, "Secret" * 20
        header.save_as(tmp_path / "a.dcm")
    caplog.clear()
    with caplog.at_level(logging.DEBUG), warnings.catch_warnings(action="error"):
        ours(tmp_path)
    assert "Secret" not in caplog.text


@pytest.mark.parametrize("cut", ["preamble", "header"])
def test_a_file_needs_neither_a_preamble_nor_an_extension(tmp_path, cut):
    whole = Path(sample("MR_small.dcm"))
    content = whole.read_bytes()
    start = 132 if cut == "preamble" else content.index(b"\x08\0\x08\0CS")
    (tmp_path / "IM0001").write_bytes(content[start:])
    np.uint16([8, 8, 3, 1, 0, 0]).tofile(tmp_path / "labels.bin")  # starts as such a file does
    assert load_images(tmp_path).names == ["IM0001"]
    np.testing.assert_array_equal(ours(tmp_path), ours(whole))
