"""What each release stored still opens, and gives what it gave. `record.py` made these files.

The first release's checkpoints and heads are tested beside the code that reads them.
"""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch

from dnc_ext import conform, embed, evaluate, load_adapter, load_images, predict, save_adapter
from dnc_ext.cli import main
from dnc_ext.fewshot import load_head
from dnc_ext.models import load_backbone
from dnc_ext.old_pickles import MOVED
from dnc_ext.ops.conv import timings
from tests.released import record
from tests.released.inputs import levels, write_inputs

rasterio = pytest.importorskip("rasterio")
pytest.importorskip("pydicom")

FIRST, SECOND = (Path(__file__).with_name(name) for name in ("0.1.0", "c1ecd0c"))
each_release = pytest.mark.parametrize("release", [FIRST, SECOND], ids=lambda path: path.name)
each_adapter = pytest.mark.parametrize(
    ("release", "start"),
    [(FIRST, ""), *((SECOND, start) for start in record.SETS)],
    ids=lambda value: getattr(value, "name", value),
)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("released"))
        write_inputs()
    return folder


@pytest.fixture
def release():
    return SECOND


@pytest.fixture(autouse=True)
def workplace(inputs, release, tmp_path, monkeypatch):
    """The inputs, and the release's source model and adapters."""
    shutil.copytree(inputs, tmp_path, dirs_exist_ok=True)
    shutil.copytree(release / "source", tmp_path / "source")
    for adapter in release.glob("*adapter.safetensors"):
        shutil.copy(adapter, tmp_path)
    monkeypatch.chdir(tmp_path)


def again(release, out):
    """Runs the command that wrote `out`, and returns its old and its new path."""
    with pytest.raises(SystemExit) as stop:
        main([*record.COMMANDS[out].split(), "--out", out])
    assert stop.value.code == 0
    return release / out, Path(out)


def rows(path):
    return list(csv.reader(path.read_text(encoding="utf-8").splitlines()))


def keys(value, path=()):
    for key, inner in value.items() if isinstance(value, dict) else ():
        yield (*path, key)
        yield from keys(inner, (*path, key))


@each_adapter
def test_its_adapter_gives_its_features(release, start):
    old, new = map(np.load, again(release, f"{start}features.npz"))
    np.testing.assert_allclose(new["features"], old["features"], rtol=1e-4, atol=1e-5)
    for key in set(old) - {"features"}:
        np.testing.assert_array_equal(new[key], old[key])


@each_adapter
@pytest.mark.filterwarnings("ignore:.*own guesses")
def test_its_adapter_gives_its_predictions_and_they_are_labels(release, start):
    old, new = map(rows, paths := again(release, f"{start}predictions.csv"))
    assert [row[:2] for row in new] == [row[:2] for row in old]
    confidences = ([float(row[2]) for row in table[1:]] for table in (new, old))
    np.testing.assert_allclose(*confidences, atol=2e-3)
    images = load_images(f"{start}images", labels=paths[0])
    assert [images.classes[label] for label in images.labels] == [row[1] for row in old[1:]]


@pytest.mark.parametrize(("release", "start"), [(FIRST, ""), (SECOND, ""), (SECOND, "bands-")])
def test_its_timm_folder_is_the_adapted_model(release, start):
    old, new = again(release, f"{start}timm")
    theirs, ours = (set(keys(json.loads((f / "config.json").read_bytes()))) for f in (old, new))
    assert theirs - ours <= ({("pretrained_cfg", "first_conv")} if start else set())
    wanted = torch.from_numpy(np.load(release / f"{start}features.npz")["features"])
    for folder in old, new:
        found = embed(load_backbone(folder), load_images(f"{start}support"))
        torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5)


def test_a_program_for_its_onnx_file_runs_ours(release):
    old, new = map(onnxruntime.InferenceSession, again(release, "bands-model.onnx"))
    theirs, ours = (session.get_modelmeta().custom_metadata_map for session in (old, new))
    assert {key for key in theirs if ours[key] != theirs[key]} <= {"resize"}  # which is prose
    images = np.stack([levels(label, 9).repeat(4, 0).repeat(4, 1) for label in range(3)])
    call = ["probabilities", "features"], {"images": images.transpose(0, 3, 1, 2).astype("f4")}
    for found, wanted in zip(new.run(*call), old.run(*call), strict=True):
        np.testing.assert_allclose(found, wanted, atol=2e-3)


def test_its_adapter_gives_its_map(release):
    paths = again(release, "map.tif")
    with rasterio.open(paths[0]) as old, rasterio.open(paths[1]) as new:
        assert (new.profile, new.colormap(1), new.tags(1)) == (
            old.profile,
            old.colormap(1),
            old.tags(1),
        )
        assert old.tags().items() <= new.tags().items()
        np.testing.assert_array_equal(new.read(1), old.read(1))
        np.testing.assert_allclose(new.read(2).astype(int), old.read(2), atol=1)


def test_its_head_scores_the_same(release):
    head, seen, _ = load_head(path := release / "head.safetensors")
    accuracy = record.head_accuracy(load_adapter(load_backbone("source"), path), head)
    wanted = json.loads((release / "head.json").read_bytes())["accuracy"]
    assert (accuracy, seen) == (pytest.approx(wanted, abs=0.2), ["a", "b"])


@pytest.mark.parametrize("start", ["", "bands-"])
def test_its_unfinished_training_resumes(release, start):
    path, steps = Path(shutil.copy(release / f"{start}checkpoint.safetensors", ".")), []
    stored = safetensors.torch.load(path.read_bytes())["losses"].tolist()
    training = record.train(start, path, lambda taken, _: steps.append(taken))
    assert (steps, training.losses[:2]) == ([3, 4], stored)


def test_its_timings_hold_while_the_kernels_are_the_same(release, monkeypatch):
    sources = json.loads((path := release / "timings.json").read_bytes())["sources"]
    monkeypatch.setattr(timings, "source_hash", lambda: sources)
    found = timings.read(path)
    assert found.costs == {record.TIMED_LAYER: {32: {"tiled": (0.5, 0.75)}}}
    assert found.disabled == {"patch": "it erred"}


@each_release
def test_its_pickled_model_gives_its_features_and_trains_on(release):
    kept = torch.load(release / "pickled.pt", weights_only=False)
    model, support = kept["model"], load_images("support")
    torch.testing.assert_close(embed(model, support), kept["features"], rtol=1e-4, atol=1e-5)
    conform(model, support, "simclr", steps=1)
    save_adapter(model, "trained")
    loaded = load_adapter(load_backbone("source"), "trained")
    torch.testing.assert_close(embed(loaded, support), embed(model, support))


@pytest.mark.parametrize("release", [FIRST])
def test_its_pickled_results_open(release):
    kept = torch.load(release / "pickled.pt", weights_only=False)
    model, support = kept["model"], load_images("support")
    assert len(kept["training"].losses) == 2
    assert f"{kept['report'].trainable:,} of" in repr(kept["report"])
    assert kept["score"].gain_over(evaluate(model, load_images("images"), episodes=2)).mean == 0
    assert kept["predictions"].classes == predict(model, support, support).classes


def test_a_moved_class_unpickles_in_a_program_that_has_imported_nothing():
    names = [(old, name) for old, (_, names) in MOVED.items() for name in names]
    names.sort(key=lambda each: each[0] != "conform.loop")  # whose package is gone too
    program = f"""if True:
        import pickle
        for old, name in {names}:
            assert pickle.loads(f"cdnc_ext.{{old}}\\n{{name}}\\n.".encode()).__name__ == name
        from dnc_ext import conform
        assert callable(conform)
    """
    subprocess.run([sys.executable, "-c", program], check=True)


@each_release
def test_its_source_weights_load(release):
    model = load_backbone("local-dir:source", release / "weights.safetensors")
    torch.testing.assert_close(model.state_dict(), load_backbone("source").state_dict())


@each_release
def test_result_json_keeps_its_keys_and_its_episodes(release):
    old, new = (json.loads((run / "result.json").read_bytes()) for run in again(release, "run"))
    for key in old["training"]["findings"].keys() - {"far"}:  # signs of parts that are gone
        del old["training"]["findings"][key]
    assert not set(keys(old)) - set(keys(new))
    assert new["format"] == old["format"]
    for key in "settings", "evaluation":
        assert {name: new[key][name] for name in old[key]} == old[key]
    for shots, score in old["accuracy"]["source"].items():
        assert new["accuracy"]["source"][shots]["mean"] == pytest.approx(score["mean"], abs=0.05)


@each_release
def test_its_grids_cells_count_as_finished(release, capsys):
    shutil.copytree(release / "grid", "grid")
    again(release, "grid")
    assert "3 cells, of which 3 are finished" in capsys.readouterr().err
