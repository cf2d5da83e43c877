"""`Classifier`, and its file."""

import json
import shutil
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

from dnc_ext import Classifier, archive, conform, load_images, predict, prepare
from dnc_ext.errors import DncWarning, InputError
from dnc_ext.inference.familiarity import structure_of
from tests.pictures import class_folders, noise, save


def source(seed=0):
    torch.manual_seed(seed)
    layers = (
        [nn.Conv2d(width, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()] for width in (3, 8, 8)
    )
    return nn.Sequential(
        *(layer for block in layers for layer in block), nn.AdaptiveAvgPool2d(2), nn.Flatten()
    ).eval()


@pytest.fixture(scope="module")
def pile(tmp_path_factory):
    return class_folders(tmp_path_factory.mktemp("pile"), classes=4, images=10)


@pytest.fixture(scope="module")
def model(pile):
    prepare(model := source())
    conform(model, load_images(pile), steps=0, size=8, progress=False)
    return model


@pytest.fixture(scope="module")
def file(tmp_path_factory, model):
    """Its labeled images are gone."""
    folder = class_folders(tmp_path_factory.mktemp("labeled"), classes=3, images=4)
    pairs = [(path, path.parent.name) for path in load_images(folder).paths]
    path = tmp_path_factory.mktemp("file") / "mine.safetensors"
    Classifier.fit(model, pairs, progress=False).save(path)
    shutil.rmtree(folder)
    assert str(folder.parent).encode() not in path.read_bytes()
    return path


@pytest.fixture(scope="module")
def classifier(file):
    return Classifier.load(file, model=source())


def assert_same(found, expected):
    assert (found.classes, found.runners_up) == (expected.classes, expected.runners_up)
    torch.testing.assert_close(found.confidences, expected.confidences, atol=1e-3, rtol=0)
    torch.testing.assert_close(found.unfamiliar, expected.unfamiliar, atol=1e-3, rtol=0)


def test_the_file_predicts_as_the_labeled_images_did(classifier, model, pile, tmp_path):
    support = load_images(class_folders(tmp_path, classes=3, images=4))
    expected = predict(model, support, load_images(pile), reject=True, progress=False)
    assert classifier.encoder.read_out
    assert "" in expected.classes
    assert_same(classifier.predict(pile, reject=True), expected)


def test_paths_pictures_and_arrays_give_the_same(classifier, pile):
    paths = [pile / "class 1" / "7.png", pile / "class 2" / "8.png"]
    pictures = [Image.open(path) for path in paths]
    arrays = np.stack(pictures)
    for many in paths, list(map(str, paths)), pictures, arrays, torch.tensor(arrays).movedim(3, 1):
        assert_same(classifier.predict(many), classifier.predict(paths))
        assert_same(classifier.predict(many[1]), classifier.predict(paths[1:]))
    for many in np.float32(arrays), arrays.astype(int), iter(paths):
        assert_same(classifier.predict(many), classifier.predict(paths))
    with pytest.raises(InputError, match="not bytes"):
        classifier.predict(paths[0].read_bytes())
    with pytest.raises(InputError, match=r"absent\.png"):
        classifier.predict(pile / "absent.png")


def test_threads_may_share_it(classifier, pile):
    paths = load_images(pile).paths
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(classifier.predict, paths))
    for one, path in zip(found, paths, strict=True):
        assert_same(one, classifier.predict(path))


def test_it_grows_and_is_corrected_from_another_folder(classifier, model, pile, tmp_path):
    for number in range(3):  # the names of earlier images, which these are not
        save(
            tmp_path / "class 3" / f"{number}.png",
            np.array(Image.open(pile / "class 3" / f"{number}.png")),
        )
    (tmp_path / "class 1").mkdir()
    shutil.copy(pile / "class 0" / "0.png", tmp_path / "class 1" / "renamed.png")
    Image.open(pile / "class 0" / "1.png").save(tmp_path / "class 1" / "saved again.bmp")
    grown = classifier.grown(load_images(tmp_path), progress=False)
    assert grown.classes == [*classifier.classes, "class 3"]
    assert grown.examples.labels.indices.bincount().tolist() == [2, 6, 4, 3]
    labels = {(k, n): k for k in range(4) for n in range(4 - (k == 3))} | {(0, 0): 1, (0, 1): 1}
    pairs = [(pile / f"class {k}" / f"{n}.png", f"class {own}") for (k, n), own in labels.items()]
    assert grown.predict(pile).classes == predict(model, pairs, load_images(pile)).classes
    assert len(classifier.examples) == 12
    grown.save(tmp_path / "new.safetensors")
    again = Classifier.load(tmp_path / "new.safetensors", model=source())
    assert_same(again.predict(pile), grown.predict(pile))


def test_a_class_in_another_spelling_is_the_same_class(pile):
    first, second, third = (pile / f"class {n}" / "0.png" for n in range(3))
    old = Classifier.fit(source(), [(first, "Sea lake"), (second, "crop")], size=8, progress=False)
    with pytest.warns(DncWarning, match="count as one class"):
        assert old.grown([(third, "sea_lake")], progress=False).classes == old.classes


def test_a_model_that_was_never_adapted_and_deep_images_keep_their_range(tmp_path):
    def deep(level, seed):
        return level + 4 * noise(8, 8, 1, seed=seed)[..., 0].astype(np.uint16)

    support = [
        (deep(level, seed), name)
        for name, level in (("dim", 500), ("lit", 3000))
        for seed in range(3)
    ]
    Classifier.fit(source(), support, size=8, progress=False).save(tmp_path / "a.safetensors")
    loaded = Classifier.load(tmp_path / "a.safetensors", model=source())
    assert [loaded.predict(deep(level, 9)).classes for level in (500, 3000)] == [["dim"], ["lit"]]
    with pytest.warns(DncWarning, match="outside the range"), pytest.warns(match="levels differ"):
        loaded.predict(deep(20_000, 9))


def test_other_weights_are_refused(file):
    with pytest.raises(InputError, match="made for other weights"):
        Classifier.load(file, model=source(seed=1))


def test_any_damage_is_refused(file, tmp_path):
    content, path = file.read_bytes(), tmp_path / "damaged.safetensors"
    (length,) = struct.unpack("<Q", content[:8])
    tensors = json.loads(content[8 : 8 + length])
    starts = [8 + length + own["data_offsets"][0] for name, own in tensors.items() if "/" in name]
    places = {*starts, content.index(b"class 1"), 3, len(content) - 1}
    flipped = [content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :] for at in places]
    for damaged in b"", content[:-9], *flipped:
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=r"damaged|cut off"):
            Classifier.load(path, model=source())


def test_a_newer_file_and_a_plain_adapter_are_named(file, tmp_path):
    path = tmp_path / "other.safetensors"
    with archive.reading(file, "classifier", 1) as part:
        archive.write(path, part._replace(manifest=part.manifest | {"format": 2}))
    with pytest.raises(InputError, match="newer classifier format 2"):
        Classifier.load(path)
    archive.write(path, archive.Part("adapter", {"format": 1}, {}))
    with pytest.raises(InputError, match="an adapter, but no classifier; dnc fit"):
        Classifier.load(path)


@pytest.mark.parametrize("size", [8, 30, 126])
def test_structure_pools_as_torch_does(size):
    x = torch.randn(2, 3, size, size).cumsum(3)
    coarse = F.adaptive_avg_pool2d(x, min(max(size // 8, 4), 8))
    whole = (x - coarse.mean((2, 3), keepdim=True)).square().mean((1, 2, 3))
    torch.testing.assert_close(structure_of(x), coarse.var((2, 3), correction=0).mean(1) / whole)
