"""`predict`, `dnc predict` and `dnc embed`."""

import csv
import io
import json
import os
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Subset

from dnc_ext import embed, load_adapter, load_images, models, predict
from dnc_ext.errors import InputError
from dnc_ext.inference.linear_layer import fit_layer
from tests.inference.clusters import named
from tests.pictures import noise, save


def patterned(*counts, seed=0):
    """A Dataset with so many images of each class."""
    return [
        (torch.tensor(noise(3, 8, 8, seed=label) // 2 + noise(3, 8, 8, seed=[seed, i]) // 8), label)
        for label, count in enumerate(counts)
        for i in range(count)
    ]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("counts", [(1, 1), (1, 40, 2), (1,) * 25])
def test_datasets_with_any_class_sizes(counts):
    queries = patterned(*[2] * len(counts), seed=1)
    found = predict(nn.Flatten(), patterned(*counts), [image for image, _ in queries], size=8)
    assert found.classes == [str(label) for _, label in queries]
    assert list(map(int, found.names)) == list(range(len(found)))
    assert ((found.confidences > 0.5) & (found.confidences <= 1)).all()


def test_a_prediction_does_not_depend_on_the_other_images():
    support, queries = patterned(2, 3, 1), torch.rand(6, 3, 8, 8)
    together = predict(nn.Flatten(), support, queries, size=8)
    for index in range(len(queries)):
        alone = predict(nn.Flatten(), support, Subset(queries, [index]), size=8)
        assert alone.classes == [together.classes[index]]
        torch.testing.assert_close(alone.confidences[0], together.confidences[index])


@pytest.mark.parametrize(("separation", "width"), [(0, 8), (1, 8), (2, 64)])
def test_confidence_is_near_the_accuracy(separation, width):
    """From classes that cannot be told apart, to many features that invite overfitting."""
    labels = torch.arange(4).repeat(1040)
    features = 50 + 7 * (separation * F.one_hot(labels, width) + torch.randn(len(labels), width))
    layer = fit_layer(features[:160], named(labels[:160]))
    confidence, guess = layer.best(features[160:])
    assert abs(confidence.mean() - (guess == labels[160:]).float().mean()) < 0.08


def test_a_large_class_is_not_favoured():
    labels = torch.tensor([0] * 300 + [1] * 30)
    layer = fit_layer(2 * labels[:, None] - 1 + torch.randn(330, 1), named(labels))
    # By the classes' sizes it would be 1.15.
    assert abs(layer.bias.diff() / layer.weight[:, 0].diff()) < 0.4


def test_equal_images_in_two_classes_give_an_even_chance():
    image = torch.rand(3, 8, 8)
    found = predict(nn.Flatten(), [(image, "a"), (image, "b")], [image], size=8)
    assert found.confidences.tolist() == [0.5]


@pytest.mark.parametrize(
    ("support", "cause"),
    [(patterned(3), "two classes"), (torch.rand(4, 3, 8, 8), "support: the images have no labels")],
)
def test_bad_support(support, cause):
    with pytest.raises(InputError, match=cause):
        predict(nn.Flatten(), support, patterned(1), size=8)


def rows(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


def test_command_writes_what_the_function_gives(dnc, data, support, weights, adapter, tmp_path):
    model = load_adapter(models.load_backbone(weights), adapter)
    expected = predict(model, load_images(support), load_images(data))
    command, out = ("predict", "--support", support, "--adapter", adapter), tmp_path / "found.csv"
    printed = dnc(*command, data).out
    found = rows(printed)
    assert [row["file"] for row in found] == expected.names
    assert [row["class"] for row in found] == expected.classes
    confidences = [float(row["confidence"]) for row in found]
    assert confidences == pytest.approx(expected.confidences.tolist(), abs=1e-4)

    assert dnc(*command, data, "--out", out)[:2] == (0, "")
    assert out.read_text() == printed
    assert "already exists" in dnc(*command, data, "--out", out).refusal
    (one,) = json.loads(dnc(*command, data / found[0]["file"], "--json").out)["predictions"]
    assert (one["file"], one["class"]) == ("0.png", found[0]["class"])


def test_names_stay_text_and_come_back_as_labels(dnc, adapter, tmp_path):
    latin = os.fsdecode(b"caf\xe9")
    names = ["=1+1.png", "'@a.png", 'a;=b,"c".png', "two\nlines.png", f"{latin}.png", "雪.png"]
    for index, name in enumerate(names):
        save(tmp_path / "images" / name, noise(8, 8, 3, seed=index))
    for label, name in ("=cmd|x", names[0]), (latin, names[1]):
        (tmp_path / "support" / label).mkdir(parents=True)
        shutil.copy(tmp_path / "images" / name, tmp_path / "support" / label)
    flags = "--support", tmp_path / "support", "--adapter", adapter, "--out", tmp_path / "out.csv"
    assert dnc("predict", tmp_path / "images", *flags).status == 0
    found = rows((tmp_path / "out.csv").read_text(encoding="utf-8"))
    files = ["''@a.png", "'=1+1.png", names[2], r"caf\xe9.png", *names[3::2]]
    assert [row["file"] for row in found] == files
    assert {row["class"] for row in found} == {"'=cmd|x", r"caf\xe9"}
    again = load_images(tmp_path / "images", labels=tmp_path / "out.csv")
    assert (again.names, again.classes) == (sorted(names), ["=cmd|x", r"caf\xe9"])


def test_embed_writes_a_file_for_numpy_alone(dnc, support, weights, adapter, tmp_path):
    images = shutil.copytree(support, tmp_path / "images")
    save(images / os.fsdecode(b"caf\xe9.png"))
    status, printed, _ = dnc("embed", images, "--adapter", adapter, "--out", tmp_path / "f.npz")
    assert (status, printed) == (0, "")
    stored = dict(np.load(tmp_path / "f.npz", allow_pickle=False))
    expected = embed(load_adapter(models.load_backbone(weights), adapter), load_images(images))
    np.testing.assert_allclose(stored["features"], expected, atol=1e-5)
    assert stored["names"].tolist() == load_images(images).names
    assert (stored["format"], stored["size"], stored["model"]) == (1, 16, "test_resnet")
    assert ".npz file" in dnc("embed", images, "--out", tmp_path / "f.npy").refusal
