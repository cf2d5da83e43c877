"""Labels that were drawn on a scene, as users save them; and cutting a scene into tiles."""

from dataclasses import replace

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from dnc_ext.data.decode.band_options import Reading
from dnc_ext.data.scenes import labeled_pixels as limits
from dnc_ext.data.scenes import masks
from dnc_ext.data.scenes.cutting import cut_scene
from dnc_ext.data.scenes.masks import read_masks
from dnc_ext.data.scenes.scene_set import SceneSet
from dnc_ext.data.scenes.shapes import read_shapes
from dnc_ext.errors import DncWarning, InputError
from dnc_ext.models.input_spec import IMAGENET
from tests.pictures import noise, save
from tests.scenes import CLASSES, POINTS, TRUTH, geojson, geotiff, on_ground, strokes, values

rasterio, pyogrio, shapely = map(pytest.importorskip, ("rasterio", "pyogrio", "shapely"))
pytestmark = pytest.mark.filterwarnings("error::dnc_ext.errors.DncWarning")


@pytest.fixture
def scene(tmp_path):
    with SceneSet(geotiff(tmp_path / "scene.tif", values()), Reading()) as scenes:
        yield scenes


def is_right(marks):
    return np.array_equal(TRUTH[*marks.places[:, 1:].T], marks.labels)


def write_layer(path, shapes, crs, layer=None, **columns):
    placed = shapely.transform(shapes, lambda pixels: on_ground(pixels, crs))
    cells = [np.array(column) for column in columns.values()]
    options = {"crs": crs, "layer": layer, "geometry_type": shapes[0].geom_type}
    pyogrio.raw.write(path, shapely.to_wkb(placed), cells, list(columns), **options)
    return path


def test_points_in_degrees_land_on_their_pixels(scene, tmp_path):
    marks = read_shapes([geojson(tmp_path / "points.geojson")], scene, None)
    assert marks.classes == CLASSES
    assert marks.places[:, :0:-1].tolist() == [[*p] for own in POINTS.values() for p in own]


def test_a_geopackage_has_each_kind_of_shape_in_its_own_layer_and_crs(scene, tmp_path):
    path, around = tmp_path / "labels.gpkg", shapely.box(30, 0, 98, 52)
    lake, holed = shapely.Point(62, 28).buffer(18), around - shapely.Point(62, 28).buffer(23)
    write_layer(path, [lake, holed], "EPSG:3857", "areas", kind=["water", "field"], n=[1, 2])
    road = shapely.LineString([(-20, 61.5), (120, 54.5)])  # which leaves the scene at both ends
    write_layer(path, [road], "EPSG:4326", "lines", kind=["road"], n=[3])
    spots = shapely.MultiPoint([(5, 5), (5, 40), (500, 5)])
    write_layer(path, [spots], "EPSG:32633", "points", kind=["Field "], n=[4])
    with pytest.raises(InputError, match="give --class-column one of kind and n"):
        read_shapes([path], scene, None)
    with pytest.warns(DncWarning, match="count as one class"):
        marks = read_shapes([path], scene, "kind")
    assert (len(np.unique(marks.units)), marks.outside) == (5, 1)
    assert is_right(marks)
    assert np.bincount(marks.labels).min() >= 15


def test_a_shapefiles_numbers_are_classes_and_its_gaps_are_not(scene, tmp_path):
    points = [shapely.Point(pixels[0]) for pixels in (*POINTS.values(), [(1, 1)])]
    path = write_layer(tmp_path / "a.shp", points, "EPSG:32632", code=[2, 11, 90, np.nan])
    path.with_suffix(".prj").unlink()
    with pytest.warns(DncWarning, match="left out 1 label .* without a class"):
        marks = read_shapes([path], scene, None)
    assert marks.classes == ["2", "11", "90"]
    assert is_right(marks)


def test_control_points_place_labels_too(tmp_path):
    corners = [(0, 0), (0, 100), (70, 0), (70, 100)]
    point = rasterio.control.GroundControlPoint
    gcps = [point(y, x, 500_000 + 10 * x, 5e6 - 10 * y) for y, x in corners]
    with SceneSet(geotiff(tmp_path / "a.tif", values(), transform=None, gcps=gcps), Reading()) as s:
        assert is_right(read_shapes([geojson(tmp_path / "points.geojson")], s, None))


@pytest.mark.parametrize("down", [1, -1], ids=["qupath", "qgis"])
def test_shapes_on_a_plain_image_are_in_pixels(tmp_path, down):
    path = geojson(tmp_path / "a.geojson", place=lambda p: (np.array(p) + 0.5) * (1, down))
    with SceneSet(save(tmp_path / "a.png", values(3)), Reading()) as scenes:
        assert is_right(read_shapes([path], scenes, None))
        with pytest.raises(InputError, match=r"on one spot\. They are in EPSG:4326.*in no CRS"):
            read_shapes([geojson(path)], scenes, None)


def test_in_a_folder_shapes_label_only_the_images_that_have_a_place(tmp_path):
    save((folder := tmp_path / "scenes") / "a.png", values(3))
    tifffile.imwrite(folder / "b.tif", values(3))
    path = geojson(tmp_path / "a.geojson", place=lambda pixels: np.array(pixels) + 0.5)
    with SceneSet(folder, Reading()) as scenes, pytest.raises(InputError, match="any of them"):
        read_shapes([path], scenes, None)
    geotiff(folder / "c.tif", values(3))
    with SceneSet(folder, Reading()) as scenes:  # as pixels, these degrees lie inside the others
        marks = read_shapes([geojson(path)], scenes, None)
    assert marks.places[:, 0].tolist() == [2] * 10


def test_mistakes_in_shapes_are_named(scene, tmp_path):
    def refusal(points=POINTS, column=None, **options):
        with pytest.raises(InputError) as error:
            read_shapes([geojson(tmp_path / "a.geojson", points, **options)], scene, column)
        return str(error.value)

    for place in on_ground, lambda pixels: on_ground(pixels, "EPSG:4326")[:, ::-1]:
        assert "all 10 labels" in (text := refusal(place=place))
        assert "in EPSG:4326" in text
        assert "scene.tif is in EPSG:32632" in text
    assert "class road lies outside" in refusal(POINTS | {"road": [(200, 5)]})
    assert "has only water" in refusal({"water": POINTS["water"]})
    assert "no column 'kind'; give --class-column one of Class and id" in refusal(column="kind")
    (tmp_path / "a.geojson").write_text('{"type": "FeatureColl')
    with pytest.raises(InputError, match="cannot read the labels"):
        read_shapes([tmp_path / "a.geojson"], scene, None)


def with_palette(path, mask):
    (image := Image.fromarray(mask)).putpalette(noise(12).tolist())
    image.save(path)


WRITERS = {
    "grey.png": save,
    "palette.png": with_palette,
    "fiji.tif": with_palette,
    "three-greys.png": lambda path, mask: save(path, np.dstack([mask] * 3)),
    "napari.tif": lambda path, mask: tifffile.imwrite(path, mask.astype(np.int64)),
    "float.tif": lambda path, mask: tifffile.imwrite(path, mask.astype(np.float32)),
    "ilastik.npy": lambda path, mask: np.save(path, mask[..., None]),
    "placed.tif": geotiff,
    "finer.tif": lambda path, mask: geotiff(path, mask.repeat(2, 0).repeat(2, 1), metres=5),
}


@pytest.mark.parametrize("name", WRITERS)
def test_strokes_leave_zero_unlabeled(scene, tmp_path, monkeypatch, name):
    monkeypatch.setattr(masks, "STRIP_PIXELS", 3000)
    WRITERS[name](tmp_path / name, strokes())
    marks = read_masks(tmp_path / name, scene, None)
    assert (marks.classes, marks.values) == (["1", "2", "3"], [1, 2, 3])
    assert len(marks.labels) == np.count_nonzero(strokes())
    assert is_right(marks)


def test_zero_is_a_class_in_a_whole_mask_or_if_it_is_named(scene, tmp_path):
    binary = save(tmp_path / "binary.png", (TRUTH == 2) * np.uint8(255))
    assert read_masks(binary, scene, None).values == [0, 255]
    whole = save(tmp_path / "whole.png", (2 - TRUTH).astype(np.uint8))
    assert read_masks(whole, scene, None).values == [0, 1, 2]
    marks = read_masks(save(whole, TRUTH.astype(np.uint8)), scene, {0: "field", "1": "road"})
    assert marks.classes == CLASSES[:2]
    assert is_right(marks)


def test_a_mask_of_part_of_the_scene_labels_only_that(scene, tmp_path):
    part = geotiff(tmp_path / "part.tif", TRUTH[:, 50:].astype(np.uint8), west=500_500)
    marks = read_masks(part, scene, dict(enumerate(CLASSES)))
    assert marks.places[:, 2].min() == 50
    assert is_right(marks)


def test_painted_colours_are_classes(scene, tmp_path):
    paints = np.uint8([[0, 0, 0, 0], [0, 9, 0, 255], [9, 0, 0, 255], [9, 0, 9, 255]])
    marks = read_masks(save(tmp_path / "paint.png", paints[strokes()]), scene, None)
    assert marks.classes == [*marks.colours.values()] == ["#000900", "#090000", "#090009"]
    assert is_right(marks)


def test_a_large_class_is_sampled_evenly(scene, tmp_path, monkeypatch):
    monkeypatch.setattr(masks, "STRIP_PIXELS", 1000)
    for module in masks, limits:
        monkeypatch.setattr(module, "CLASS_PIXELS", 400)
    marks = read_masks(save(tmp_path / "a.png", np.uint8(TRUTH == 2)), scene, None)
    assert np.bincount(marks.labels).tolist() == [400, 400]
    for label, rows in enumerate(np.nonzero(each)[0] for each in (TRUTH != 2, TRUTH == 2)):
        own = marks.places[marks.labels == label, 1]
        assert abs(own.mean() - rows.mean()) < 2.5
        assert abs(own.std() - rows.std()) < 1.2


def test_mistakes_in_masks_are_named(scene, tmp_path):
    def refusal(mask, classes=None, write=save, **options):
        write(tmp_path / "mask.tif", mask, **options)
        with pytest.raises(InputError) as error:
            read_masks(tmp_path / "mask.tif", scene, classes)
        return str(error.value)

    assert "has 100×69 pixels, but" in refusal(strokes()[1:])
    assert "over 100 values" in refusal(noise(*TRUTH.shape))
    assert "fractions" in refusal(strokes() / np.float32(4))
    assert "7=ice, but" in refusal(strokes(), {1: "field", 7: "ice"})
    assert "has only 0" in refusal(0 * strokes())
    assert "no data on the scene" in refusal(strokes(), write=geotiff, west=600_000)


def test_masks_find_their_images_by_name(tmp_path):
    for name in "a.jpg", "b.png", "sub/c.png", "d.png", "a_mask.png", "sub/c_Labels.tif":
        save(tmp_path / name)
    with SceneSet(tmp_path, Reading()) as scenes:
        found = masks.paired(tmp_path, scenes)
        assert scenes.names == ["a.jpg", "b.png", "d.png", "sub/c.png"]
        assert found == {0: tmp_path / "a_mask.png", 3: tmp_path / "sub/c_Labels.tif"}
        with pytest.raises(InputError, match=r"e\.png has no image of its name"):
            masks.paired(save(tmp_path / "masks/e.png").parent, scenes)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_mapped_upright(tmp_path, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    with SceneSet(path := save(tmp_path / "a.png", noise(5, 7, 3), exif=exif), Reading()) as scenes:
        assert np.array_equal(scenes[0].overview[0], ImageOps.exif_transpose(Image.open(path)))


def test_a_scene_is_cut_into_tiles_with_data_and_all_bands(tmp_path):
    (pixels := values())[:, :40] = 0
    tiles = cut_scene(geotiff(tmp_path / "a.tif", pixels, nodata=0), Reading(), (16, 16))
    spec = tiles.input_spec(replace(IMAGENET, size=16), widen=True)
    assert (len(tiles), tiles.tile, tiles.whole_files) == (56, (16, 16), None)
    for position, name in enumerate(tiles.names):
        top, left = map(int, name.removeprefix("a.tif#").split(","))
        expected = pixels[top : top + 16, left : left + 16]
        assert np.array_equal(tiles.read(position, spec)[:, 4:], expected[:, 4:])
        assert tiles.read(position, spec).all()
    with pytest.raises(InputError, match="too small to cut into tiles of 64×64"):
        cut_scene(tmp_path / "a.tif", Reading())
