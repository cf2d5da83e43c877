"""Maps with a class for each pixel. The models are tiny and random, so the bands do the work."""

from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from scipy import ndimage

from dnc_ext import PixelClassifier, fit_pixels, map_pixels
from dnc_ext.data.decode.band_options import Reading
from dnc_ext.data.scenes.labeled_pixels import LabeledPixels
from dnc_ext.data.scenes.scene_set import SceneSet
from dnc_ext.errors import DncWarning, InputError
from dnc_ext.inference.maps import by_pixel, features, learning
from dnc_ext.inference.maps.legend import Legend
from dnc_ext.inference.maps.windows import Window
from tests.scenes import CLASSES, COLUMNS, POINTS, ROAD, ROWS, TRUTH, geojson, geotiff, values

rasterio, _ = map(pytest.importorskip, ("rasterio", "pyogrio"))
pytestmark = pytest.mark.filterwarnings("error::dnc_ext.errors.DncWarning")

# No label says what lies next to the road, so that one pixel may go either way.
BESIDE_ROAD = ndimage.binary_dilation(ROAD, np.ones((3, 3))) & ~ROAD


def tiny(name="test_resnet"):
    torch.manual_seed(0)
    return timm.create_model(name, num_classes=0).eval()


def fit(folder, pixels, model=None, points=POINTS, profile=None, **options):
    scene = geotiff(folder / "scene.tif", pixels, **profile or {})
    labels = geojson(folder / "points.geojson", points)
    return fit_pixels(model or tiny(), scene, labels, tile=32, **options), scene


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("fitted"), values(), size=256)


def test_edges_follow_the_image_and_an_invisible_band_counts(fitted, tmp_path):
    classifier, scene = fitted
    cover = map_pixels(classifier, scene, tmp_path / "cover.tif", colors={"road": "orange"})
    assert cover.classes == CLASSES
    assert np.array_equal(cover.labels[~BESIDE_ROAD], TRUTH[~BESIDE_ROAD])
    assert classifier.held_out.balanced_accuracy.value == 100
    with rasterio.open(tmp_path / "cover.tif") as file, rasterio.open(scene) as source:
        assert (file.crs, file.transform) == (source.crs, source.transform)
        assert np.array_equal(file.read(1), cover.labels)
        np.testing.assert_allclose(file.read(2) / 100, cover.confidences, atol=0.0051)
        assert file.colormap(1)[1] == (255, 165, 0, 255)


def test_a_transformer_maps_a_deep_scene_with_gaps(tmp_path):
    (pixels := values(6, np.float32))[gaps := (ROWS < 34) & (COLUMNS < 36)] = np.nan
    with pytest.warns(DncWarning, match="left out 1 label outside the scene, or on its no-data"):
        classifier, scene = fit(tmp_path, pixels, tiny("test_vit"), rgb="3,2,1")
    labels = map_pixels(classifier, scene).labels
    assert np.array_equal(labels < 0, gaps)
    assert np.mean((labels == TRUTH)[~(gaps | BESIDE_ROAD)]) > 0.99


@pytest.mark.parametrize("labeled", [False, True])
def test_a_blank_edge_is_no_data_unless_it_is_a_class(tmp_path, labeled):
    (pixels := values())[:, :6] = 0
    points = POINTS | ({"void": [(2, 10), (2, 50)]} if labeled else {})
    cover = map_pixels(*fit(tmp_path, pixels, points=points))
    assert np.median(cover.labels[:, :6]) == (cover.classes.index("void") if labeled else -1)
    assert cover.labels[:, 6:].min() == 0


@pytest.mark.parametrize("height", [70, 33, 20], ids=["rows", "nearly-one", "less-than-one"])
def test_carrying_the_overlaps_equals_adding_up_whole_windows(fitted, tmp_path, height):
    classifier, path = fitted[0], geotiff(tmp_path / "part.tif", values()[:height])
    windows, layer = classifier.windows, classifier.layer
    rim = np.minimum(np.arange(32), np.arange(32)[::-1]) + 0.5
    scores, weights = np.zeros((3, 70, 100)), np.zeros((70, 100))
    with SceneSet(path, Reading()) as scenes, windows.encoder.running():
        down, across = windows.axes(scenes[0])
        for row, column in np.ndindex(len(down), len(across)):
            box = down.span(row), across.span(column)
            window = windows.read(scenes[0], windows.spec, *box)
            own = classifier.features.at(window, torch.arange(32 * 32)).double().numpy()
            logits = (own @ layer.weight.numpy().T + layer.bias.numpy()).T.reshape(3, 32, 32)
            scores[:, *box] += logits * np.outer(rim, rim) ** 2
            weights[box] += np.outer(rim, rim) ** 2
    expected = torch.tensor(scores[:, :height] / weights[:height]).softmax(0).amax(0)
    np.testing.assert_allclose(map_pixels(classifier, path).confidences, expected, atol=0.0051)


def test_on_one_colour_the_maps_are_upsampled_as_scipys_spline():
    cells = torch.randn(7, 7, generator=torch.Generator().manual_seed(0))
    blend = features._blend(torch.ones(3, 30, 30), 7, slice(None))
    centres = (np.indices((30, 30)) + 0.5) * 7 / 30 - 0.5
    padded = np.pad(cells.double(), 3, "edge")
    expected = ndimage.map_coordinates(padded, centres + 3, order=3, prefilter=False)
    found = features._blended(cells.view(1, -1), blend).view(30, 30)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_coarse_map_takes_the_images_edge():
    """The edge lies three pixels inside a cell of eight."""
    levels = (torch.arange(32) >= 19).float().expand(1, 32, 32)
    cells = torch.nn.functional.avg_pool2d(levels, 8) - 0.4
    window = Window(
        levels, torch.ones(32, 32, dtype=torch.bool), [torch.cat([cells, 1 + 0 * cells])]
    )
    scaled = features.PixelFeatures(torch.zeros(10), torch.full((10,), 0.5))
    scores = scaled.scores(window, torch.eye(10)[:1])
    assert torch.equal(scores > 0, levels > 0)


def test_neighbouring_pixels_never_test_each_other():
    """Each spot has random features and a random class, which only its neighbours give away."""
    rng = np.random.default_rng(0)
    spots, labels = np.arange(60).repeat(5), (np.arange(60) % 2).repeat(5)
    rows = torch.tensor(rng.normal(size=(60, 200))[spots], dtype=torch.float32)
    places = np.column_stack([0 * spots, 100 * spots, np.arange(300) % 5])
    apart = places * (1, 1, 50)

    def accuracy(places, units):
        marks = LabeledPixels(["a", "b"], labels, places, units, "shape")
        return learning.learn(rows, marks, rows)[1].balanced_accuracy

    assert accuracy(apart, np.arange(300)).value > 95
    assert accuracy(apart, spots).value < 65
    assert accuracy(places, rng.permutation(300) // 2 * 2 + labels).value < 65
    assert accuracy(apart, labels) is None


def test_unlabeled_pixels_move_the_boundary_into_the_gap():
    generator = torch.Generator().manual_seed(0)
    truth = torch.arange(2000) % 2
    rows = torch.randn(2000, 30, generator=generator) + 2 * truth[:, None] * (torch.arange(30) < 5)
    marks = LabeledPixels(
        ["a", "b"], truth[:4].numpy(), 99 * np.eye(4, 3, dtype=int), np.arange(4), "shape"
    )
    alone, adapted = (learning.learn(rows[:4], marks, each)[0] for each in (rows[:4], rows))
    errors = [(layer.best(rows)[1] != truth).float().mean() for layer in (alone, adapted)]
    assert errors[1] < 0.7 * errors[0]


def test_the_file_maps_the_next_scene(fitted, tmp_path):
    classifier, scene = fitted
    classifier.save(path := tmp_path / "cover.safetensors")
    loaded = PixelClassifier.load(path, model=tiny())
    first, again = (map_pixels(each, scene) for each in (classifier, loaded))
    assert np.array_equal(first.confidences, again.confidences)
    assert first.legend == again.legend
    turned = geotiff(tmp_path / "turned.tif", values()[..., ::-1])
    assert np.array_equal(map_pixels(loaded, turned, bands="4,3,2,1").labels, first.labels)
    finer = geotiff(tmp_path / "finer.tif", values().repeat(3, 0).repeat(3, 1), metres=10 / 3)
    assert np.mean(map_pixels(loaded, finer).labels[1::3, 1::3] == first.labels) > 0.99
    with pytest.raises(InputError, match="made for other weights"):
        PixelClassifier.load(path, model=timm.create_model("test_resnet", num_classes=0))


def test_areas_in_degrees_follow_the_latitude(fitted, tmp_path):
    """One degree by thirty, from the equator: the ellipsoid's area there is 354,000 km²."""
    place = {"crs": "EPSG:4326", "transform": rasterio.Affine(1, 0, 0, 0, -0.01, 30)}
    path = geotiff(tmp_path / "strip.tif", np.ones((3000, 1), np.uint8), **place)
    cover = replace(map_pixels(*fitted), labels=np.zeros((3000, 1), np.int8))
    with SceneSet(path, Reading()) as scenes:
        assert cover.areas(scenes[0]) / 1e6 == pytest.approx([353_300, 0, 0], rel=3e-3)


def test_water_is_blue_and_no_other_class_looks_like_it():
    legend = Legend.of(["not water", "open_water", "x", "SeaLake"], [3, 1, 2, 70_000])
    red, _, blue = legend.rgb.T.astype(int)
    assert (blue > red + 50).tolist() == [False, True, False, True]
    assert len(set(legend.colors)) == 4
    assert legend.values == [0, 1, 2, 3]


def test_mistakes_are_named(fitted, tmp_path, monkeypatch):
    classifier, scene = fitted

    def refusal(pixels, **profile):
        with pytest.raises(InputError) as error:
            map_pixels(classifier, geotiff(tmp_path / "new.tif", pixels, **profile))
        return str(error.value)

    assert "it has 3 bands" in refusal(values(3))
    assert "nothing but no-data" in refusal(0 * values(), nodata=0)
    assert "are 100 m wide, and those that were labeled 10 m" in refusal(values(), metres=100)
    with pytest.raises(InputError, match="would replace its scene"):
        map_pixels(classifier, scene, scene)
    with pytest.raises(InputError, match="names lake, but the classes are field, road and water"):
        map_pixels(classifier, scene, colors={"lake": "blue"})
    with pytest.raises(InputError, match="'bleu' is no colour"):
        map_pixels(classifier, scene, colors={"water": "bleu"})
    monkeypatch.setattr(by_pixel, "MAX_PIXELS", 1000)
    assert "past the limit" in refusal(values())
