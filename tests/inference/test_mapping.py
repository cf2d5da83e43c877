"""Maps of scenes, as rasterio reads them."""

import json
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from dnc_ext import load_images, map_scene, predict
from dnc_ext.data.scenes import scene as scenes
from dnc_ext.errors import DncWarning, InputError
from dnc_ext.models import InputSpec, record_input_spec
from tests.pictures import noise

rasterio = pytest.importorskip("rasterio")
CRS, RPC = rasterio.CRS, pytest.importorskip("rasterio.rpc").RPC
GroundControlPoint = rasterio.control.GroundControlPoint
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


def test_scale_and_offset_tags_apply(tmp_path):
    """The support has reflectances, and the scene has them as Sentinel-2 stores them."""
    for label, index in np.ndindex(3, 5):
        values = tile(label, index, dtype=np.float32) / 10_000
        written(tmp_path / f"support/{label}/{index}.tif", values)
    plain = mosaic(dtype=np.float32) / 10_000
    plain[0, 0] = np.nan
    wanted = mapped(tmp_path, support := load_images(tmp_path / "support"), plain)
    (stored := mosaic(dtype=np.uint16) * np.uint16([1, 2, 1]) + 1000)[0, 0] = 0
    with rasterio.open(scene := written(tmp_path / "tagged.tif", stored, nodata=0), "r+") as file:
        file.scales, file.offsets = (1e-4, 5e-5, 1e-4), (-0.1, -0.05, -0.1)
    map_scene(model(), support, scene, tmp_path / "other.tif")
    with rasterio.open(tmp_path / "other.tif") as file:
        assert np.array_equal(file.read(), wanted.data)
    assert np.array_equal(wanted[0, 1::SIDE, 1::SIDE], TRUTH)


def test_a_plain_picture_with_a_palette_is_mapped(tmp_path, support):
    Image.fromarray(mosaic()).quantize(64).save(tmp_path / "scene.png")
    cover = map_scene(model(), support, tmp_path / "scene.png", tmp_path / "cover.tif")
    assert np.array_equal(cover.labels, TRUTH)


def test_another_depth_is_mentioned(tmp_path, support):
    with pytest.warns(DncWarning, match="more than 8 bits and the support has 8"):
        mapped(tmp_path, support, mosaic(dtype=np.uint16))


def placed(crs, x, y, width, height):
    return {"crs": crs, "transform": rasterio.Affine(width, 0, x, 0, -height, y)}


def points(crs, metres=5):
    corners = [(0, 0), (0, 100), (70, 0), (70, 100)]
    found = [GroundControlPoint(y, x, 500_000 + metres * x, 5e6 - metres * y) for y, x in corners]
    return {"crs": crs, "transform": None, "gcps": found}


def rpcs():
    """Pixels of 5 m, at the equator."""
    one, east, south = np.eye(20)[:3] * [[1], [1], [-1]]
    fractions = {"samp_num": east, "line_num": south, "samp_den": one, "line_den": one}
    scales = {"lat": 500 / 110_574, "long": 500 / 111_320, "line": 100, "samp": 100, "height": 1}
    terms = {f"{name}_coeff": values.tolist() for name, values in fractions.items()}
    terms |= {f"{name}_scale": value for name, value in scales.items()}
    terms |= {f"{name}_off": 0 for name in scales}
    return {"crs": None, "transform": None, "rpcs": RPC(**terms)}


# The support's pixels are of 10 m. At 60° north, a degree is 55,800 m wide and 111,412 m high.
@pytest.mark.parametrize(
    ("profile", "across", "down"),
    [
        (placed("EPSG:32632", 500_000, 5e6, 5, 5), 16, 16),
        (placed("EPSG:32632", 500_000, 5e6, 20, 20), 4, 4),
        (placed("EPSG:4326", 9, 60, 5 / 111_412, 5 / 111_412), 32, 16),
        (placed("EPSG:3857", 1e6, 8_399_738, 10, 10), 16, 16),
        (placed("EPSG:2263", 1e6, 2e5, 5 / 0.3048, 5 / 0.3048), 16, 16),
        (placed("+proj=longlat +R=3396190", 9, 0, 5 / 59_275, 5 / 59_275), 16, 16),
        (placed('LOCAL_CS["site",UNIT["metre",1]]', 0, 0, 5, 5), 16, 16),
        ({"transform": rasterio.Affine(3, 4, 500_000, 4, -3, 5e6)}, 16, 16),
        (points("EPSG:32632"), 16, 16),
        (rpcs(), 16, 16),
        (placed("EPSG:4326", 500_000, 5e6, 5, 5), 8, 8),
    ],
    ids=(
        "finer", "coarser", "degrees", "mercator", "feet", "mars", "local", "turned", "points",
        "rpcs", "impossible",
    ),
)  # fmt: skip
def test_tiles_cover_the_same_ground_as_the_support(tmp_path, support, profile, across, down):
    values = np.asarray(Image.fromarray(mosaic()).resize((7 * across, 5 * down), Image.NEAREST))
    cover = map_scene(model(), support, written(tmp_path / "scene.tif", values, **profile))
    assert (cover.across.side, cover.down.side) == (across, down)
    assert np.array_equal(cover.labels, TRUTH)


class Contrast(nn.Module):
    """Sees fine texture far better than colour."""

    def forward(self, x):
        return torch.cat([10 * x.diff().abs().mean((2, 3)), x.mean((2, 3))], 1)


@pytest.mark.parametrize("finer", ["support", "scene"])
def test_detail_that_one_side_lacks_decides_nothing(tmp_path, finer):
    """At 10 m the dark class is chequered. At 20 m it is as smooth as the bright one."""

    def tiles(metres):
        squares = np.indices((SIDE, SIDE)).sum(0)[..., None] % 2 * np.ones(3, int)
        dark, bright = 30 + 60 * squares, np.full_like(squares, 120)
        if finer == "scene":  # and here it is the bright one, beside a dark one of coarse squares
            dark, bright = 50 + 20 * squares[:4, :4].repeat(2, 0).repeat(2, 1), 110 + 20 * squares
        pair = [Image.fromarray(each.astype(np.uint8)) for each in (dark, bright)]
        return [np.asarray(each.reduce(metres // 10)) for each in pair]

    ours, theirs = (10, 20) if finer == "support" else (20, 10)
    for label, index in np.ndindex(2, 3):
        place = placed("EPSG:32632", 500_000, 5e6, ours, ours)
        written(tmp_path / f"support/{label}/{index}.tif", tiles(ours)[label] + index, **place)
    place = placed("EPSG:32632", 500_000, 5e6, theirs, theirs)
    scene = written(tmp_path / "scene.tif", np.hstack(tiles(theirs)), **place)
    record_input_spec(network := Contrast(), InputSpec(SIDE, (0.5,) * 3, (0.5,) * 3))
    assert map_scene(network, load_images(tmp_path / "support"), scene).labels.tolist() == [[0, 1]]


def test_a_given_tile_overrules_the_ground(tmp_path, support):
    coarse = placed("EPSG:32632", 500_000, 5e6, 40, 40)
    with pytest.raises(InputError, match="as 2×2 of the scene's pixels, which is too few"):
        mapped(tmp_path, support, mosaic(), coarse)
    with pytest.warns(DncWarning, match="2×2 .* without --tile 8"):
        found = mapped(tmp_path, support, mosaic(), coarse, tile=8)
    assert np.array_equal(found[0, ::SIDE, ::SIDE], TRUTH)


@pytest.mark.parametrize("profile", [points(CRS()), points("EPSG:32632"), rpcs()])
def test_a_map_keeps_control_points_and_rpcs(tmp_path, support, profile):
    def place(name):
        with rasterio.open(tmp_path / name) as file:
            found, crs = file.gcps
            return [(p.row, p.col, p.x, p.y) for p in found], crs, file.rpcs, file.transform

    found = mapped(tmp_path, support, mosaic().repeat(2, 0).repeat(2, 1), profile, tile=16)
    assert np.array_equal(found[0, ::16, ::16], TRUTH)
    assert place("cover.tif") == place("scene.tif")
    assert any(place("cover.tif")[:3])


@pytest.mark.parametrize("overview", [1024, 20])
@pytest.mark.parametrize(
    ("dtype", "fill"), [(np.uint8, 0), (np.uint16, 0), (np.int16, -32768), (np.float32, -9999)]
)
def test_an_untagged_edge_gets_no_class(tmp_path, monkeypatch, overview, dtype, fill):
    monkeypatch.setattr(scenes, "OVERVIEW_SIDE", overview)
    values, support = mosaic(dtype=dtype), labeled(tmp_path / "support", dtype=dtype)
    gaps = np.add(*np.indices(values.shape[:2])) < 24
    gaps[0] = gaps[:, -1] = True  # thin lines
    gaps[:12, 36:42] = gaps[6:12, 30:42] = True  # a hooked bay
    values[gaps] = fill
    values[24:32, 24:32] = values[-2:, 10:12] = 0  # a lake, and a shadow at the border
    values[-4:, 40:48] = 1  # and dark water there
    labels = mapped(tmp_path, support, values)[0]
    assert np.array_equal(labels.mask, gaps)
    truth = np.ma.array(TRUTH.repeat(SIDE, 0).repeat(SIDE, 1), mask=gaps)
    assert (labels == truth)[:24].all()


@pytest.mark.filterwarnings("ignore:Dataset has no geotransform")
def test_the_fringe_that_jpeg_leaves_is_edge_too(tmp_path, support):
    values = mosaic().repeat(4, 0).repeat(4, 1)
    distances = np.add(*np.indices(values.shape[:2])) - 100
    values[distances < 0] = 0
    Image.fromarray(values).save(tmp_path / "scene.jpg", quality=90)
    map_scene(model(), support, tmp_path / "scene.jpg", tmp_path / "cover.tif", tile=32)
    with rasterio.open(tmp_path / "cover.tif") as file:
        gaps = file.read_masks(1) == 0
    fringe = (distances < 0) & np.asarray(Image.open(tmp_path / "scene.jpg")).any(2)
    assert gaps[fringe].mean() > 0.8
    assert gaps[distances < -16].all()
    assert not gaps[distances >= 0].any()


def test_black_is_data_where_the_labeled_images_lie_on_black(tmp_path):
    inner = np.pad(np.ones((4, 4, 1), np.uint8), [(2, 2), (2, 2), (0, 0)])
    for label, index in np.ndindex(3, 3):
        written(tmp_path / f"cells/{label}/{index}.tif", tile(label, index) * inner)
    found = mapped(tmp_path, load_images(tmp_path / "cells"), mosaic() * np.tile(inner, (5, 7, 1)))
    assert not found.mask.any()
    assert np.array_equal(found[0, ::SIDE, ::SIDE], TRUTH)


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
