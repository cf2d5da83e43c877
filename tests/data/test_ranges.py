"""Deep images share one scale, and keep their bands and levels."""

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from torch import nn

from dnc_ext import embed, load_images, predict
from dnc_ext.errors import DncWarning, InputError
from dnc_ext.models import InputSpec, record_input_spec
from tests.pictures import noise, save

SIZE = 16
RAMP = np.linspace(0, 1, SIZE**2).reshape(SIZE, SIZE)
GEO = (34735, "H", 4, (1, 1, 0, 0))  # the tag that makes a GeoTIFF

pytestmark = pytest.mark.filterwarnings("error::dnc_ext.errors.DncWarning")


def written(folder, *arrays, nodata=None, **options):
    folder.mkdir(parents=True, exist_ok=True)
    if nodata is not None:
        options["extratags"] = [(42113, "s", 0, str(nodata))]
    for index, array in enumerate(arrays):
        layout = {"photometric": "minisblack", "planarconfig": "contig"} if array.ndim > 2 else {}
        tifffile.imwrite(folder / f"{index}.tif", array, **layout | options)
    return folder


def identity(channels=3):
    """Its features are the pixels, from 0 to 1."""
    record_input_spec(model := nn.Flatten(), InputSpec(SIZE, (0.0,) * channels, (1.0,) * channels))
    return model


def seen(images, channels=3, **options):
    """(N, channels, SIZE, SIZE)"""
    features = embed(identity(channels), load_images(images, **options))
    return features.view(len(features), channels, SIZE, SIZE).numpy()


def near(level, seed=0):
    return (level + noise(SIZE, SIZE, seed=seed).astype(int) // 4).astype(np.uint16)


@pytest.mark.parametrize("options", [{}, {"range": "image"}, {"range": "5:250"}])
@pytest.mark.parametrize(
    ("nodata", "dtype"),
    [(-9999, "f4"), (-3.4028234663852886e38, "f4"), (np.nan, "f8"), (-9999, "i2"), (65535, "u2")],
)
def test_nodata_is_black_and_changes_nothing_else(tmp_path, nodata, dtype, options):
    clean = np.tile((5 + 245 * RAMP[::2]).astype(dtype), (2, 1))
    holed = clean.copy()
    holed[8:] = nodata
    expected = seen(written(tmp_path / "clean", clean), **options)
    found = seen(written(tmp_path / "holed", holed, nodata=nodata), **options)
    np.testing.assert_allclose(found[..., :8, :], expected[..., :8, :], atol=0.01)
    assert not found[..., 8:, :].any()


@pytest.mark.parametrize("palette", [False, True])
def test_nodata_of_8_bits_is_black_where_all_bands_have_it(tmp_path, palette):
    colours = np.zeros((256, 3), np.uint8)
    colours[254:] = (255, 40, 0), (255, 255, 255)
    index = np.where(RAMP < 0.5, 254, 255).astype(np.uint8)
    options = {"photometric": "palette", "colormap": 257 * colours.T.astype(np.uint16)}
    image, options = (index, options) if palette else (colours[index], {"photometric": "rgb"})
    found = seen(written(tmp_path, image, nodata=255, **options))[0].transpose(1, 2, 0)
    np.testing.assert_allclose(255 * found, colours[index * (index == 254)], atol=0.01)


@pytest.mark.parametrize(("dark", "bright"), [(400, 3200), (4000, 20000)])
def test_dark_stays_dark(tmp_path, dark, bright):
    for index, level in enumerate([dark, bright] * 2):
        (tmp_path / f"{index}.png").write_bytes(imagecodecs.png_encode(near(level, index)))
    means = seen(tmp_path).mean((1, 2, 3))
    assert means[::2].max() < 0.05 < 0.95 < means[1::2].min()
    assert load_images(tmp_path).subset([0]).pixels(SIZE).max() < 10  # in a report too


def test_a_hot_pixel_changes_almost_nothing(tmp_path):
    hot = (clean := (100 + 900 * RAMP).astype(np.uint16)).copy()
    hot[7, 7] = 65535
    change = seen(written(tmp_path / "hot", hot)) - seen(written(tmp_path / "clean", clean))
    change[..., 7, 7] = 0
    assert np.abs(change).max() < 0.01


@pytest.mark.parametrize("bands", [1, 3])
@pytest.mark.parametrize("kind", ["tiff", "png", "jpeg2k"])
def test_twelve_bits_reach_the_model(tmp_path, kind, bands):
    levels = np.arange(2000, 2000 + SIZE**2, dtype=np.uint16).reshape(SIZE, SIZE)
    encode = getattr(imagecodecs, f"{kind}_encode")
    (tmp_path / "0.png").write_bytes(encode(np.dstack([levels] * bands).squeeze()))
    found = seen(tmp_path, range=(0, 4095))
    assert np.array_equal((4095 * found[0, 0]).round(), levels)


def test_each_band_lies_between_its_own_percentiles(tmp_path):
    tiles = np.random.default_rng(0).normal(1000, 50, (6, SIZE, SIZE, 5)) * np.arange(1, 6)
    images = load_images(written(tmp_path, *tiles.astype(np.float32)))
    expected = np.percentile(tiles, (0.5, 99.5), (0, 1, 2)).T
    np.testing.assert_allclose(images.input_spec(identity(5)).range, expected, rtol=0.01)


def test_a_16_bit_copy_gives_what_its_8_bits_do(tmp_path):
    save(tmp_path / "0.png", photo := 30 + noise(SIZE, SIZE, 3) // 2)
    (tmp_path / "1.png").write_bytes(imagecodecs.png_encode(photo * np.uint16(257)))
    np.testing.assert_allclose(*seen(tmp_path), atol=1e-4)


def test_one_deep_file_among_photos_gives_the_set_no_range(tmp_path):
    for index in range(3):
        save(tmp_path / f"{index}.png")
    images = load_images(written(tmp_path, near(400)))
    assert images.input_spec(identity()).range is None
    with pytest.warns(DncWarning, match=r"0\.tif has more than 8 bits, in a set that has 8"):
        seen(tmp_path)


def test_a_cause_that_all_images_share_is_said_once(tmp_path):
    with pytest.raises(InputError, match=r"0\.tif: it has 13 bands.*other images are like it$"):
        seen(written(tmp_path, *noise(3, SIZE, SIZE, 13)))


def test_new_images_take_the_supports_scale(tmp_path):
    for name, level in ("dark", 400), ("bright", 3200):
        written(tmp_path / "support" / name, near(level, 1), near(level, 2))
    support = load_images(tmp_path / "support")
    for name, level in ("dark", 400), ("bright", 3200):
        alone = load_images(written(tmp_path / name, near(level)))
        assert predict(identity(), support, alone).classes == [name]
    with (
        pytest.warns(DncWarning, match="levels differ from the support's"),
        pytest.warns(DncWarning, match=r"0\.tif has values mostly outside the range 40\d:326\d"),
    ):
        predict(identity(), support, load_images(written(tmp_path / "far", near(20000))))


def test_every_form_of_bands_gives_the_same(tmp_path):
    tile = (noise(SIZE, SIZE, 13).astype(np.uint16) * 8) + np.arange(13, dtype=np.uint16)
    planes = tile.transpose(2, 0, 1)
    for name, array in ("last", tile), ("first", planes):
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "0.npy", array)
    (tmp_path / "a.jp2").write_bytes(imagecodecs.jpeg2k_encode(tile, planar=False))
    for images in (
        written(tmp_path / "contiguous", tile),
        written(tmp_path / "planar", planes, planarconfig="separate"),
        written(tmp_path / "pages", planes, planarconfig=None),
        tmp_path / "a.jp2",
        tmp_path / "last",
        tmp_path / "first",
        [torch.tensor(planes)],
        [torch.tensor(planes).float()],
    ):
        np.testing.assert_allclose(seen(images, 13, range="0:4095")[0], planes / 4095, atol=1e-4)
        for options in {"bands": "4,3,2"}, {"bands": "all", "rgb": (4, 3, 2)}:
            found = seen(images, range="0:4095", **options)[0]
            np.testing.assert_allclose(found, planes[[3, 2, 1]] / 4095, atol=1e-4)


@pytest.mark.parametrize("kind", ["tif", "jp2"])
def test_infrared_that_is_tagged_as_alpha_is_a_band(tmp_path, kind):
    Image.new("RGBA", (SIZE, SIZE), (88, 90, 70, 96)).save(tmp_path / f"0.{kind}")
    with pytest.raises(InputError, match="--bands all to use it, or --bands 1,2,3"):
        seen(tmp_path)
    assert (255 * seen(tmp_path, 4, bands="all")[0, :, 0, 0]).round().tolist() == [88, 90, 70, 96]
    assert (255 * seen(tmp_path, bands="1,2,3")[0, :, 0, 0]).round().tolist() == [88, 90, 70]


def test_arrays_beside_pictures_are_not_images(tmp_path):
    save(tmp_path / "0.png")
    np.save(tmp_path / "features.npy", np.ones((8, 8)))
    assert load_images(tmp_path).names == ["0.png"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "13 bands or slices; choose three, as in --bands 4,3,2"),
        ({"bands": "0,1,2"}, "band numbers from 1"),
        ({"bands": "red"}, "band numbers from 1"),
        ({"bands": "1,2,14"}, "13 bands, so no band 14"),
        ({"bands": range(1, 258)}, "past the limit of 256"),
        ({"bands": "1,2,3,4", "rgb": "5,3,2"}, "names band 5"),
        ({"rgb": "4,3"}, "three different bands"),
        ({"range": "9:1"}, "LOW:HIGH"),
        ({"range": "0:inf"}, "LOW:HIGH"),
        ({"rgb": "4,3,2", "range": "0:1,0:2"}, "2 ranges, for 3 bands"),
        ({"window": "40:0"}, "CENTRE:WIDTH"),
        ({"window": "40:400", "range": "0:1"}, "give one"),
    ],
)
def test_mistakes_are_named(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        seen(written(tmp_path, noise(SIZE, SIZE, 13)), **options)


def test_a_squeezed_scene_or_strip_is_mentioned(tmp_path):
    with pytest.warns(DncWarning, match="size of a scene.*dnc map"):
        seen(written(tmp_path / "geo", noise(600, 600), extratags=[GEO]))
    with pytest.warns(DncWarning, match="one side over 8 times the other"):
        seen([Image.new("RGB", (4000, 40))])
    seen(photos := [Image.new("RGB", (600, 600))])
    tiles = [(Image.new("RGB", (SIZE, SIZE), colour), colour) for colour in ("red", "black")]
    with pytest.warns(DncWarning, match="size of a scene.*dnc map"):
        predict(identity(), tiles, photos)


@pytest.mark.parametrize("tag", ["-3.40282e+38", "-3.4028234663852886e+38", "-3.402823e+38"])
def test_a_rounded_no_data_tag_still_matches(tmp_path, tag):
    tile = np.float32(5 + 245 * RAMP)
    gaps = np.where(RAMP < 0.2, np.finfo(np.float32).min, tile)
    expected = seen(written(tmp_path / "nan", np.where(RAMP < 0.2, np.nan, tile)))
    np.testing.assert_array_equal(seen(written(tmp_path / "tag", gaps, nodata=tag)), expected)


def test_small_bright_spots_keep_their_levels_and_hot_pixels_count_for_nothing(tmp_path):
    images = [100 + noise(128, 128, seed=seed).astype(np.uint16) // 40 for seed in range(6)]
    for image, level in zip(images, [800, 3500] * 3, strict=True):
        image[40:45, 40:45], image[7, 9], image[100, :20] = level, 60_000, 50_000
    ((low, high), *_) = load_images(written(tmp_path, *images)).input_spec(identity()).range
    assert (low, high) == (100, 3500)


def test_a_table_takes_the_range_of_its_whole_folder(tmp_path):
    folder = written(tmp_path / "tiles", *(near(level) for level in (400, 500, 2000, 3200)))
    (table := tmp_path / "labels.csv").write_text("file,class\n0.tif,a\n1.tif,b\n")
    few, whole = (load_images(folder, labels=t).input_spec(identity()) for t in (table, None))
    assert few.range == whole.range
    assert load_images(folder, labels=table).split(1)[0].input_spec(identity()).range[0][1] < 600


def test_arrays_that_a_preview_hides_are_named(tmp_path):
    for index in range(3):
        np.save(tmp_path / f"{index}.npy", near(400, index))
    save(tmp_path / "preview.png")
    with pytest.warns(DncWarning, match=r"left out 3 .npy files.*preview.png"):
        load_images(tmp_path)
