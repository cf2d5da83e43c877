import base64
import html
import io
import math
import re

import matplotlib
import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.manifold import trustworthiness
from sklearn.neighbors import NearestNeighbors

from dnc_ext import load_images
from dnc_ext.data import ImageSet
from dnc_ext.report.atoms import compare_atoms
from dnc_ext.report.charts import accuracy_chart, loss_chart
from dnc_ext.report.embedding_map import embedding_maps
from dnc_ext.report.neighbors import nearest, neighborhoods
from tests.pictures import class_folders
from tests.report.runs import Swatches, clusters, page, result

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")


def words(text, section):
    (inside,) = re.findall(
        rf'<(?:section|aside) id="{section}">(.*?)</(?:section|aside)>', text, re.S
    )
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", inside)).split())


def pixels(uri):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2])))).astype(int)


def test_the_page_states_the_result():
    content = result()
    content["gain"] = {
        "1-shot": {"mean": -3, "ci95_images": 1},
        "5-shot": {"mean": 0.5, "ci95_images": 0.6},
    }
    content["training"] |= {"notes": ["It stopped early."], "steps": 1500}
    text = page(content, method="dc-9+loco")
    assert (
        "Before, % 58.12 ± 1.78 78.90 ± 1.55 After, % 79.76 ± 1.82 88.52 ± 1.53 "
        "Paired gain −3.00 ± 1.00 worse than before +0.50 ± 0.60 no clear change"
    ) in words(text, "accuracy")
    assert "It stopped early." in words(text, "notes")
    assert "60 steps of the 1,500 planned" in words(text, "loss")
    assert "After 100% are nearest" in words(text, "map")
    assert "and 100% after" in words(text, "neighbors")
    assert re.findall(r"(\S+) 9 atoms of 3×3", words(text, "atoms")) == ["2", "3"]
    assert "size 64" in words(text, "settings")


def test_the_page_leads_with_whether_the_result_is_of_use():
    images = ImageSet(Swatches(["a", "b", "c"], 20))
    features = clusters(images.labels, 0.1)
    features[0] = features[-1] + 0.1
    text = page(images=images, checked=features)
    sections = "verdict classes confusions next accuracy suspects map neighbors loss settings atoms"
    assert [n for n in re.findall(' id="(.*?)"', text) if n != "notes"] == sections.split()
    assert "Good enough to use: it gets 98% of an average class right" in text
    assert "a 20 100 75–100 95 69–99" in words(text, "classes")
    assert words(text, "confusions").endswith("a 1 19 1 b 2 20 c 3 20")
    assert "a/0.png Labeled a , looks like c" in words(text, "suspects")
    assert "Not good enough" in page(images=images, checked=torch.randn(60, 16))


def test_the_same_run_gives_the_same_page_whatever_the_matplotlibrc():
    first = page()
    torch.manual_seed(0)
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}):
        assert page() == first
        assert matplotlib.rcParams["font.size"] == 30


def test_the_charts_hold_the_figures():
    accuracy = result()["accuracy"]
    (axes,) = accuracy_chart(accuracy["source"], accuracy["adapted"], 5).axes
    widths = [bar.get_width() for bar in axes.patches]
    assert widths == pytest.approx([58.12, 78.90, 79.76, 88.52], abs=0.01)
    (low, _), (high, _) = axes.collections[0].get_segments()[0]
    assert (low, high) == pytest.approx((58.12 - 1.78, 58.12 + 1.78), abs=0.01)
    for line in loss_chart([2.0 * step for step in range(1, 100_004)]).axes[0].lines:
        assert len(line.get_xdata()) <= 1000
        assert line.get_ydata() == pytest.approx(2 * line.get_xdata())


def test_atoms_are_red_where_positive_and_changes_share_a_scale():
    before = {"a": torch.ones(1, 3, 3), "b": -torch.ones(1, 3, 3)}
    first, second = compare_atoms(before, {"a": 0.5 * before["a"], "b": 1.1 * before["b"]})
    assert (first.change, second.change) == pytest.approx((0.5, 0.1))

    def centre(layer, sheet):
        return pixels(layer.sheets[sheet])[28, 28]

    assert centre(first, "before").argmax() == 0
    assert centre(second, "before").argmax() == centre(first, "change").argmax() == 2
    assert centre(first, "after").sum() > centre(first, "before").sum()  # paler
    assert centre(second, "change").sum() > centre(first, "change").sum() + 300


def test_the_map_keeps_neighbours_together():
    labels = torch.arange(4).repeat(15)
    features = clusters(labels, 0.3)
    _, shown, _ = embedding_maps(labels, features, features)
    assert trustworthiness(np.eye(4)[shown.groups], shown.points, n_neighbors=14) > 0.99


def test_neighbours_are_scikit_learns():
    features, queries = torch.randn(50, 8) * torch.rand(50, 1), np.array([3, 0, 49])
    _, expected = NearestNeighbors(n_neighbors=4, metric="cosine").fit(features).kneighbors()
    assert (nearest(features, queries) == expected[queries]).all()


def test_samples_run_from_the_best_change_to_the_worst():
    images = ImageSet(Swatches(["a", "b", "c"], 10))
    found = neighborhoods(images, clusters(images.labels, 2), clusters(images.labels, 2))
    gains = [
        sum(photo.label == each.photo.label for photo in each.after)
        - sum(photo.label == each.photo.label for photo in each.before)
        for each in found.samples
    ]
    assert gains == sorted(gains, reverse=True)
    assert gains[0] > 0 > gains[-1]


@pytest.mark.parametrize(
    ("value", "losses", "said"),
    [
        (1.0, [2.5], "took 1 step of"),
        (0.0, [], "took no step"),
        (math.nan, [1.0, math.inf, math.nan] * 9, "to nan"),
    ],
)
def test_a_failed_training_still_gets_its_page(value, losses, said):
    content = result()
    content["training"]["losses"] = losses
    text = page(content, method="norm", after=torch.full((18, 16), value))
    assert "After the features have collapsed" in words(text, "map")
    assert said in words(text, "loss")
    assert "divides no layer" in words(text, "atoms")


def test_two_images_with_one_feature_and_partly_collapsed_features():
    two = ImageSet(Swatches(["a", "b"], 1))
    assert "0 of 1 in its class" in page(images=two, before=torch.tensor([[1.0], [-2.0]]))
    nearly = torch.ones(18, 16)
    nearly[0, 0], nearly[1] = 2, math.inf
    assert "collapsed" not in page(after=nearly)


def test_an_image_that_has_gone_is_named(tmp_path):
    images = load_images(class_folders(tmp_path, classes=2, images=2))
    (tmp_path / "class 1/0.png").unlink()
    assert "class 1/0.png can no longer be read" in words(page(images=images), "neighbors")


def test_a_large_run_is_sampled():
    source = Swatches([f"class {label}" for label in range(500)], 200)
    content = result()
    content["training"]["losses"] = torch.rand(200_000).tolist()
    text = page(content, ImageSet(source))
    assert len(source.decoded) <= 6 * 9 + 1  # those shown, and one that tells the set's depth
    assert len(text) < 1_000_000
    assert "800 scored images, from 10 of the 500 classes" in words(text, "map")
