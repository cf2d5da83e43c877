"""Maps of scenes, as rasterio reads them."""

import json
import sys

import numpy as np
import pytest
from PIL import Image
from torch import nn

from dnc_ext import load_images, map_scene, predict
from dnc_ext.data import scene as scenes
from dnc_ext.errors import DncWarning, InputError
from dnc_ext.models import InputSpec, record_input_spec
from tests.pictures import noise

rasterio = pytest.importorskip("rasterio")
pytestmark = pytest.mark.filterwarnings("error::dnc_ext.errors.DncWarning", "ignore:.*resemble no")

SIDE, NAMES = 8, ["$x^", "forest", "wasser & café"]
PLACE = {"crs": "EPSG:32632", "transform": rasterio.Affine(10, 0, 500_000, 0, -10, 5_000_000)}
TRUTH = np.random.default_rng(0).integers(3, size=(5, 7))


def tile(label, seed, bands=3, dtype=np.uint8):
    values = 20 + noise(SIDE, SIDE, bands, seed=seed) // 8
    values[..., bands - 1 - label] += 150
    return values.astype(dtype) * (1 if dtype == np.uint8 else 9)


def mosaic(**kind):
    rows = [[tile(TRUTH[y, x], [y, x], **kind) for x in range(7)] for y in range(5)]
    return np.vstack([np.hstack(row) for row in rows])


def written(path, values, **profile):
    path.parent.mkdir(parents=True, exist_ok=True)
    height, width, count = values.shape
    with rasterio.open(
        path, "w", "GTiff", width, height, count, dtype=values.dtype, **PLACE | profile
    ) as file:
        file.write(values.transpose(2, 0, 1))
    return path


def labeled(root, options=None, **kind):
    for label, index in np.ndindex(3, 5):
        written(root / NAMES[label] / f"{index}.tif", tile(label, index, **kind))
    return load_images(root, **options or {})


def model(channels=3):
    spec = InputSpec(SIDE, (0.5,) * channels, (0.5,) * channels)
    record_input_spec(pooling := nn.AdaptiveAvgPool2d(1), spec)
    return pooling


@pytest.fixture(scope="module")
def support(tmp_path_factory):
    return labeled(tmp_path_factory.mktemp("support"))


def mapped(tmp_path, support, values, profile=None, network=None, **options):
    """The file's two bands, masked."""
    scene = written(tmp_path / "scene.tif", values, **profile or {})
    map_scene(network or model(), support, scene, tmp_path / "cover.tif", **options)
    with rasterio.open(tmp_path / "cover.tif") as file:
        return file.read(masked=True)


def test_each_tile_has_its_class_at_its_coordinates(tmp_path, support):
    mapped(tmp_path, support, mosaic())
    centres = [(500_040 + 80 * x, 4_999_960 - 80 * y) for y, x in np.ndindex(TRUTH.shape)]
    expected = predict(model(), support, [tile(TRUTH[at], at) for at in np.ndindex(TRUTH.shape)])
    with rasterio.open(tmp_path / "cover.tif") as file:
        labels, percents = np.array([*file.sample(centres)]).T
        assert (file.crs, file.transform) == tuple(PLACE.values())
        assert json.loads(file.tags()["classes"]) == NAMES == [*file.tags(1).values()]
        assert len({file.colormap(1)[label] for label in range(3)}) == 3
        np.testing.assert_allclose(percents * file.scales[1], expected.confidences, atol=0.0051)
    assert labels.tolist() == TRUTH.flatten().tolist()


@pytest.mark.parametrize("stride", [None, 1, 3, 24])
@pytest.mark.parametrize("blocks", [{}, {"tiled": True, "blockxsize": 16, "blockysize": 16}])
def test_windows_change_nothing(tmp_path, support, monkeypatch, stride, blocks):
    ragged = mosaic()[:-2, :-1]
    whole = mapped(tmp_path, support, ragged, stride=stride)
    monkeypatch.setattr(scenes, "WINDOW_SIDE", 16)
    monkeypatch.setattr(scenes, "WINDOW_BYTES", 1200)
    assert np.array_equal(mapped(tmp_path, support, ragged, blocks, stride=stride), whole)
    assert not whole.mask.any()
    step = 3 if stride == 24 else 1
    assert np.array_equal(whole[0, 4::SIDE, 4::SIDE][::step, ::step], TRUTH[::step, ::step])


@pytest.mark.parametrize("kind", ["value", "nan", "alpha", "mask"])
def test_nodata_stays_so_and_does_not_colour_its_tile(tmp_path, kind):
    deep = {"dtype": np.float32} if kind == "nan" else {}
    values, support = mosaic(**deep), labeled(tmp_path / "support", **deep)
    gaps = np.add(*np.indices(values.shape[:2])) < 30
    values[gaps] = np.nan if kind == "nan" else 0
    if kind == "alpha":
        values = np.dstack([values, ~gaps * np.uint8(255)])
    scene = written(tmp_path / "scene.tif", values, nodata=0 if kind == "value" else None)
    if kind == "mask":
        with rasterio.open(scene, "r+") as file:
            file.write_mask(~gaps)
    cover = map_scene(model(), support, scene, tmp_path / "cover.tif")
    with rasterio.open(tmp_path / "cover.tif") as file:
        labels, percents = file.read(masked=True)
    assert np.array_equal(labels.mask, gaps)
    assert np.array_equal(labels[~gaps], TRUTH.repeat(SIDE, 0).repeat(SIDE, 1)[~gaps])
    assert percents.min() > 95
    assert cover.labels[0, 0] == -1


@pytest.mark.parametrize(("bands", "dtype"), [(4, np.uint8), (6, np.uint16)])
def test_a_scene_has_the_supports_bands_and_range(tmp_path, bands, dtype):
    kind = {"bands": bands, "dtype": dtype}  # GDAL calls the fourth of four bytes alpha
    support = labeled(tmp_path / "support", {"bands": "all", "rgb": "1,2,3"}, **kind)
    found = mapped(tmp_path, support, mosaic(**kind), network=model(bands))
    assert np.array_equal(found[0, ::SIDE, ::SIDE], TRUTH)
    with pytest.raises(InputError, match=r"scene\.tif: it has 3 bands"):
        mapped(tmp_path, support, mosaic(), network=model(bands))


def test_a_plain_picture_with_a_palette_is_mapped(tmp_path, support):
    Image.fromarray(mosaic()).quantize(64).save(tmp_path / "scene.png")
    cover = map_scene(model(), support, tmp_path / "scene.png", tmp_path / "cover.tif")
    assert np.array_equal(cover.labels, TRUTH)


def test_another_depth_or_ground_size_is_mentioned(tmp_path, support):
    with pytest.warns(DncWarning, match="more than 8 bits and the support has 8"):
        mapped(tmp_path, support, mosaic(dtype=np.uint16))
    finer = mosaic().repeat(2, 0).repeat(2, 1), {"transform": rasterio.Affine.scale(5, -5)}
    with pytest.warns(DncWarning, match="40 m wide, .* 80 m; --tile 16"):
        mapped(tmp_path, support, *finer)
    assert np.array_equal(mapped(tmp_path, support, *finer, tile=16)[0, ::16, ::16], TRUTH)


def test_tiles_of_no_known_class_are_mentioned_or_rejected(tmp_path, support):
    (values := mosaic())[: 3 * SIDE] = 255
    with pytest.warns(DncWarning, match="of the scene's tiles resemble no labeled image"):
        kept, cut = (mapped(tmp_path, support, values, reject=each)[0] for each in (False, True))
    assert not kept.mask.any()
    assert cut.mask[: 3 * SIDE].all()
    assert cut.mask[3 * SIDE :].mean() < 0.5


def test_mistakes_are_named(tmp_path, support, monkeypatch):
    with pytest.raises(InputError, match="less than a tile of 8×8"):
        mapped(tmp_path, support, mosaic()[:5])
    with pytest.raises(InputError, match="nothing but no-data"):
        mapped(tmp_path, support, 0 * mosaic(), {"nodata": 0})
    with pytest.raises(InputError, match="stride must be a positive"):
        mapped(tmp_path, support, mosaic(), stride=0)
    (scene := tmp_path / "scene.tif").write_bytes(scene.read_bytes()[:2000])
    with pytest.raises(InputError, match=r"cannot read the scene .*scene\.tif"):
        map_scene(model(), support, scene)
    monkeypatch.setitem(sys.modules, "rasterio", None)
    with pytest.raises(InputError, match=r"pip install 'dnc_ext\[geo\]'"):
        map_scene(model(), support, scene)
    assert not (tmp_path / "cover.tif").exists()
