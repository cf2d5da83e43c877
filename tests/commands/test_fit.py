"""`dnc fit`, and the commands that take its file."""

import csv
import io
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from dnc_ext import Classifier, load_images, models
from dnc_ext.commands import fit
from tests.pictures import noise, save


def rows(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


def table(path, labels):
    path.write_text("file,class\n" + "".join(f"{name},{own}\n" for name, own in labels.items()))
    return path


def labels_of(classes, images):
    return {f"class {k}/{n}.png": f"class {k}" for k in classes for n in images}


@pytest.fixture
def mine(dnc, data, adapter, tmp_path):
    """The file, fitted to a copy of the images which is then deleted; and what predict gave."""
    pile = shutil.copytree(data, tmp_path / "pile")
    labels = "--labels", table(tmp_path / "labels.csv", labels_of(range(3), range(4)))
    fitted = dnc("fit", pile, *labels, "--adapter", adapter, "--out", tmp_path / "mine.safetensors")
    checked = json.loads(dnc("check", pile, *labels, "--adapter", adapter, "--json").out)
    assert " ".join(fitted.out.split()).startswith(checked["verdict"])
    predicted = dnc("predict", pile, *labels, "--adapter", adapter).out
    shutil.rmtree(pile)
    return tmp_path / "mine.safetensors", predicted, checked


def test_predict_and_check_need_no_labeled_image(dnc, mine, data, tmp_path):
    file, predicted, checked = mine
    assert dnc("predict", data, "--classifier", file).out == predicted
    assert Classifier.load(file).predict(data).classes == [row["class"] for row in rows(predicted)]
    found = json.loads(
        dnc("check", "--classifier", file, "--json", "--out", tmp_path / "a.html").out
    )
    assert (found["confusion"], found["cross_validated"]) == (checked["confusion"], True)
    assert "mine.safetensors" in (tmp_path / "a.html").read_text()
    same = dnc("check", data, "--labels", tmp_path / "labels.csv", "--classifier", file, "--json")
    assert json.loads(same.out)["verdict"] == checked["verdict"]
    test = table(tmp_path / "test.csv", labels_of(range(3), range(3, 9)))
    found = json.loads(dnc("check", data, "--test", test, "--classifier", file, "--json").out)
    assert (found["cross_validated"], found["tested"]) == (False, 15)
    flags = "--labels", tmp_path / "labels.csv", "--adapter", file, "--test", test, "--json"
    fitted = json.loads(dnc("fit", data, *flags, "--out", tmp_path / "again.safetensors").out)
    assert fitted["check"]["confusion"] == found["confusion"]
    assert "3 images labeled already" in " ".join(found["advice"])


def test_it_grows_from_another_folder(dnc, mine, data, tmp_path):
    more = shutil.copytree(data / "class 4", tmp_path / "more")
    shutil.copy(data / "class 0" / "0.png", more / "old.png")
    labels = table(tmp_path / "new.csv", {"0.png": "new", "1.png": "new", "old.png": "class 1"})
    flags = "--labels", labels, "--classifier", mine[0], "--out", tmp_path / "new.safetensors"
    result = json.loads(dnc("fit", more, *flags, "--json").out)
    assert (result["labeled"], result["classes"][-1]) == (14, "new")
    assert [each["labels"] for each in result["check"]["classes"]] == [3, 5, 4, 2]
    assert "already exists" in dnc("fit", more, *flags).refusal


def test_what_does_not_go_with_a_classifier(dnc, mine, data, adapter, tmp_path):
    predicting = "predict", data, "--classifier"
    for flags in ("--support", data), ("--adapter", adapter), ("--size", 32), ("--multi-label",):
        assert f"takes no {flags[0]}" in dnc(*predicting, mine[0], *flags).refusal
    assert "no classifier; dnc fit" in dnc(*predicting, adapter).refusal
    assert dnc(*predicting, mine[0]).status == 0  # so that the cache has every feature
    other = tmp_path / "other.safetensors"
    save_file(timm.create_model("test_resnet").state_dict(), other, {"model": "test_resnet"})
    assert "other weights" in dnc(*predicting, mine[0], "--model", other).refusal
    mine[0].write_bytes(mine[0].read_bytes()[:-1])
    assert "cut off" in dnc(*predicting, mine[0]).refusal


def test_it_takes_the_adapter_beside_the_table_if_that_suits(
    dnc, data, weights, adapter, tmp_path, monkeypatch
):
    def adapting(images, network, **options):
        adapted.append(len(images))
        return models.load_backbone(weights)

    monkeypatch.setattr(fit, "adapted_model", adapting)
    labels, adapted = table(tmp_path / "labels.csv", labels_of(range(2), range(1))), []
    shutil.copy(adapter, tmp_path / "labels.adapter.safetensors")
    cases = [(), ("--model", weights, "--size", 16), ("--size", 24), ("--preset", "quick")]
    for number, flags in enumerate(cases):
        ending = dnc(
            "fit", data, "--labels", labels, "--out", tmp_path / f"{number}.safetensors", *flags
        )
        assert (ending.status, len(adapted)) == (0, max(0, number - 1))
        assert "cannot be checked: each class has one label" in " ".join(ending.log)
    save(pile := tmp_path / "bad" / "class 0" / "0.png")
    (tmp_path / "bad" / "class 1").mkdir()
    (tmp_path / "bad" / "class 1" / "0.png").write_bytes(pile.read_bytes()[:50])
    assert "--skip-bad" in dnc("fit", tmp_path / "bad", "--out", tmp_path / "x.safetensors").refusal
    assert adapted == [150, 150]


def test_it_adapts_first_and_exports_with_the_read_out(dnc, data, weights, tmp_path, monkeypatch):
    runtime = pytest.importorskip("onnxruntime")
    labels, file = (
        table(tmp_path / "labels.csv", labels_of(range(3), range(5))),
        tmp_path / "a.safetensors",
    )
    flags = "--labels", labels, "--model", weights, "--size", 20, "--preset", "balanced"
    assert dnc("fit", data, *flags, "--out", file).status == 0
    classifier = Classifier.load(file)
    assert classifier.encoder.read_out
    pictures = [
        Image.open(path).resize((20, 20), Image.BILINEAR) for path in load_images(data).paths[::3]
    ]
    pixels = np.stack([*pictures, np.full((20, 20, 3), 9, np.uint8)])
    expected, batch = classifier.predict(pixels), pixels.transpose(0, 3, 1, 2) / np.float32(255)
    assert (
        dnc("export", "--classifier", file, "--out", tmp_path / "a.onnx", "--verify", data).status
        == 0
    )
    session = runtime.InferenceSession(tmp_path / "a.onnx")
    assert [each.name for each in session.get_outputs()] == [
        "probabilities",
        "features",
        "unfamiliar",
    ]
    chances, _, unfamiliar = session.run(None, {"images": batch})
    np.testing.assert_allclose(chances.max(1), expected.confidences, atol=2e-3)
    np.testing.assert_allclose(unfamiliar, expected.unfamiliar, atol=2e-3)
    assert unfamiliar[-1] == 1 > unfamiliar[:-1].max()

    ending = dnc("export", "--classifier", file, "--out", tmp_path / "timm")
    assert "cannot hold the read-out" in " ".join(ending.log)
    plain = timm.create_model(f"local-dir:{tmp_path / 'timm'}", pretrained=True).eval()
    guesses = plain(classifier.encoder.spec.normalize(torch.tensor(pixels[:30]))).argmax(1)
    assert (guesses == torch.arange(30) // 10).float().mean() > 0.8


@pytest.mark.filterwarnings("ignore:Dataset has no geotransform")
def test_a_map_by_the_file_is_that_by_its_labels(dnc, support, adapter, tmp_path):
    rasterio = pytest.importorskip("rasterio")
    tiles = [np.array(Image.open(support / f"class {k}" / "0.png")) for k in (2, 0, 1)]
    scene, file = save(tmp_path / "scene.png", np.hstack(tiles)), tmp_path / "a.safetensors"
    assert dnc("fit", support, "--adapter", adapter, "--out", file).status == 0
    found = []
    for flags in ("--classifier", file), ("--support", support, "--adapter", adapter):
        out = tmp_path / f"{len(found)}.tif"
        assert dnc("map", scene, *flags, "--out", out).status == 0
        with rasterio.open(out) as cover:
            found.append(cover.read())
    np.testing.assert_array_equal(*found)
    assert found[0][0, 0, ::8].tolist() == [2, 0, 1]


def test_cached_features_need_no_model_and_no_slow_library(
    dnc, data, support, adapter, tmp_path, monkeypatch
):
    monkeypatch.setattr("dnc_ext.commands.shared.encoding.cache_folder", lambda: tmp_path)
    images = shutil.copytree(data / "class 1", tmp_path / "images")
    arguments = list(map(str, ("predict", images, "--support", support, "--adapter", adapter)))
    first = dnc(*arguments).out
    program = f"""
import atexit, pathlib, sys
from dnc_ext.cli import main
from dnc_ext.commands.shared import encoding
encoding.cache_folder, encoding.ready_model = lambda: pathlib.Path({str(tmp_path)!r}), None
atexit.register(lambda: print(*sys.modules, file=sys.stderr))
main()
"""
    ending = subprocess.run(
        [sys.executable, "-c", program, *arguments], capture_output=True, text=True
    )
    assert ending.stdout == first
    assert not {"timm", "sklearn", "matplotlib", "scipy.optimize", "torch._dynamo"} & set(
        ending.stderr.split()
    )
    save(images / "new.png", noise(8, 8, 3, seed=77))
    assert dnc(*arguments).out == dnc(*arguments, "--no-cache").out != first


def test_several_labels_all_the_way(dnc, adapter, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    pile, truth = tmp_path / "pile", {}
    for number in range(48):
        has = [number % 2, number // 2 % 2, 0]
        save(
            pile / f"{number:02}.png",
            noise(8, 8, 3, seed=number) // 3 + np.uint8(160) * np.uint8(has),
        )
        truth[f"{number:02}.png"] = "|".join(["green"] * has[1] + ["red"] * has[0])
    labels = table(tmp_path / "labels.csv", {n: own or "[]" for n, own in [*truth.items()][:32]})
    given, file = (pile, "--labels", labels, "--adapter", adapter), tmp_path / "a.safetensors"
    assert "--multi-label" in dnc("fit", *given, "--out", file).refusal
    given += ("--multi-label",)
    assert "mean average precision" in " ".join(dnc("fit", *given, "--out", file).out.split())
    text = dnc("predict", pile, "--classifier", file, "--sort-into", tmp_path / "sorted").out
    assert text == dnc("predict", *given).out
    assert {row["file"]: row["class"] for row in rows(text)} == truth
    sizes = {path.name: len([*path.iterdir()]) for path in (tmp_path / "sorted").iterdir()}
    assert sizes == {"red": 24, "green": 24, "[]": 12}
    assert "Average label" in dnc("check", *given, "--out", tmp_path / "a.html").out
    assert "Average precision" in (tmp_path / "a.html").read_text()
    assert not {row["file"] for row in rows(dnc("suggest", *given, "--count", 5).out)} & {
        *[*truth][:32]
    }
    tuned = dnc("finetune", *given, "--steps", 2, "--out", tmp_path / "tuned.safetensors")
    assert "Mean average precision on" in tuned.out
    assert (
        dnc("export", "--classifier", file, "--out", tmp_path / "a.onnx", "--verify", pile).status
        == 0
    )
    batch = load_images(pile).pixels(16).permute(0, 3, 1, 2).numpy() / np.float32(255)
    (chances,) = runtime.InferenceSession(tmp_path / "a.onnx").run(
        ["probabilities"], {"images": batch}
    )
    np.testing.assert_allclose(
        chances[:, 1], [float(row["chance_red"]) for row in rows(text)], atol=2e-3
    )


def test_a_poor_classifier_is_told_the_preset_and_the_size(dnc, weights, tmp_path):
    for number in range(12):
        save(tmp_path / "ab"[number % 2] / f"{number}.png", noise(40, 40, 3, seed=number))
    advice = json.loads(dnc("check", tmp_path, "--model", weights, "--size", 16, "--json").out)[
        "advice"
    ]
    assert "--preset balanced" in " ".join(advice)
    assert "--size 32" in " ".join(advice)
