"""A newcomer's slips: each gets a line that names it and the way out."""

import json
import shutil
import sys

import numpy as np
import pytest


@pytest.mark.parametrize("flags", [("--model",), ("--model", "test_resnet", "--weights")])
def test_an_adapter_given_as_weights(dnc, data, adapter, flags):
    refusal = dnc("eval", data, *flags, adapter).refusal
    assert f"{adapter} is an adapter" in refusal
    assert "--adapter" in refusal


def test_an_exported_folder_is_a_model(dnc, support, adapter, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)  # as after a plain install
    assert dnc("export", "--adapter", adapter, "--out", tmp_path / "merged").status == 0
    dnc("embed", support, "--adapter", adapter, "--out", tmp_path / "a.npz")
    ending = dnc("embed", support, "--model", tmp_path / "merged", "--out", tmp_path / "m.npz")
    assert ending.status == 0, ending.log
    found, expected = np.load(tmp_path / "m.npz"), np.load(tmp_path / "a.npz")
    np.testing.assert_allclose(found["features"], expected["features"], atol=1e-4)


def test_a_table_given_as_the_support(dnc, data, tmp_path):
    (table := tmp_path / "labels.csv").write_text("file,class\n")
    assert f"{table} is one file, not a folder" in dnc("predict", data, "--support", table).refusal


def test_a_missing_image_is_not_called_a_folder(dnc, support, tmp_path):
    refusal = dnc("predict", tmp_path / "1.jpg", "--support", support).refusal
    assert f"cannot read {tmp_path / '1.jpg'}: No such file" in refusal


@pytest.mark.parametrize("out", ["-", "results/", "classes.json", "classes.xlsx"])
def test_predictions_go_only_to_a_csv_file(dnc, support, adapter, tmp_path, monkeypatch, out):
    monkeypatch.chdir(tmp_path)
    ending = dnc("predict", support, "--support", support, "--adapter", adapter, "--out", out)
    assert "--out must name a .csv file" in ending.refusal
    assert not list(tmp_path.iterdir())


def test_a_class_without_images_is_named(dnc, support, adapter, tmp_path):
    labeled = shutil.copytree(support, tmp_path / "labeled")
    for name in "rust", ".ipynb_checkpoints":
        (labeled / name).mkdir()
    image = next(labeled.glob("*/*.png"))
    ending = dnc("predict", image, "--support", labeled, "--adapter", adapter, "--json")
    assert "rust" not in json.loads(ending.out)["classes"]
    (warning,) = [line for line in ending.log if line.startswith("warning: ")]
    assert f"{labeled / 'rust'} has no images" in warning
    assert any(line.startswith("Classifying 1 image by") for line in ending.log)


def test_too_few_images_for_an_episode(dnc, data, support, weights, tmp_path):
    assert "--ways, --shots and --queries" in dnc("eval", support, "--model", weights).refusal
    refusal = dnc("run", data, "--out", tmp_path / "run", "--unlabeled", 0.5).refusal
    assert "with 75 of 150 images set aside by --unlabeled" in refusal
    assert "dnc eval" in refusal
