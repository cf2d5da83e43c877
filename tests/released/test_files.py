"""What a release stored still opens, and gives what it gave. `record.py` made these files.

Its checkpoints and heads are tested beside the code that reads them.
"""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from dnc_ext import conform, embed, evaluate, load_adapter, load_images, predict, save_adapter
from dnc_ext.cli import main
from dnc_ext.models import load_backbone
from tests.released.record import COMMANDS, write_inputs

RELEASE = Path(__file__).with_name("0.1.0")


@pytest.fixture(scope="module", autouse=True)
def workplace(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("released"))
        write_inputs()
        shutil.copytree(RELEASE / "source", "source")
        shutil.copy(RELEASE / "adapter.safetensors", ".")
        yield


def again(out, *flags):
    """Runs the command that wrote `out`, and returns its old and its new path."""
    with pytest.raises(SystemExit) as stop:
        main([*COMMANDS[out].split(), "--out", out, *flags])
    assert stop.value.code == 0
    return RELEASE / out, Path(out)


def rows(path):
    return list(csv.reader(path.read_text(encoding="utf-8").splitlines()))


def keys(value, path=()):
    for key, inner in value.items() if isinstance(value, dict) else ():
        yield (*path, key)
        yield from keys(inner, (*path, key))


def test_its_adapter_gives_its_features():
    old, new = map(np.load, again("features.npz"))
    np.testing.assert_allclose(new["features"], old["features"], rtol=1e-4, atol=1e-5)
    for key in set(old) - {"features"}:
        np.testing.assert_array_equal(new[key], old[key])


def test_its_adapter_gives_its_predictions_and_they_are_labels():
    old, new = map(rows, again("predictions.csv"))
    assert [row[:2] for row in new] == [row[:2] for row in old]
    confidences = ([float(row[2]) for row in table[1:]] for table in (new, old))
    np.testing.assert_allclose(*confidences, atol=2e-3)
    images = load_images("images", labels=RELEASE / "predictions.csv")
    assert [images.classes[label] for label in images.labels] == [row[1] for row in old[1:]]


def test_its_timm_folder_is_the_adapted_model():
    old, new = again("timm")
    configs = (json.loads((folder / "config.json").read_bytes()) for folder in (old, new))
    assert set(keys(next(configs))) <= set(keys(next(configs)))
    wanted = torch.from_numpy(np.load(RELEASE / "features.npz")["features"])
    found = embed(load_backbone(old), load_images("support"))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5)


def test_its_pickled_model_gives_its_features_and_trains_on(tmp_path):
    kept = torch.load(RELEASE / "pickled.pt", weights_only=False)
    model, support = kept["model"], load_images("support")
    torch.testing.assert_close(embed(model, support), kept["features"], rtol=1e-4, atol=1e-5)
    assert len(kept["training"].losses) == 2
    assert f"{kept['report'].trainable:,} of" in repr(kept["report"])
    assert kept["score"].gain_over(evaluate(model, load_images("images"), episodes=2)).mean == 0
    assert kept["predictions"].classes == predict(model, support, support).classes
    conform(model, support, "simclr", steps=1)
    save_adapter(model, tmp_path / "adapter")
    loaded = load_adapter(load_backbone("source"), tmp_path / "adapter")
    torch.testing.assert_close(embed(loaded, support), embed(model, support))


def test_its_source_weights_load():
    model = load_backbone("local-dir:source", RELEASE / "weights.safetensors")
    torch.testing.assert_close(model.state_dict(), load_backbone("source").state_dict())


def test_result_json_keeps_its_keys_and_its_episodes():
    old, new = (json.loads((run / "result.json").read_bytes()) for run in again("run"))
    assert not set(keys(old)) - set(keys(new))
    assert new["format"] == old["format"]
    for key in "settings", "evaluation":
        assert {name: new[key][name] for name in old[key]} == old[key]
    for shots, score in old["accuracy"]["source"].items():
        assert new["accuracy"]["source"][shots]["mean"] == pytest.approx(score["mean"], abs=0.05)


def test_its_grids_cells_count_as_finished(capsys):
    shutil.copytree(RELEASE / "grid", "grid")
    again("grid")
    assert "3 cells, of which 3 are finished" in capsys.readouterr().err
