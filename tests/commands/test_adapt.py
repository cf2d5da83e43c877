"""`dnc adapt`, and what its adapter brings to the other commands."""

import json
import shutil
from importlib.metadata import version

import pytest
from typer.main import get_command

from dnc_ext import conform, load_images, models, prepare, save_adapter
from dnc_ext.cli import app
from tests.pictures import noise, save

EPISODES = "--episodes", 4, "--queries", 3, "--classifier", "centroid"


@pytest.fixture
def tree(tmp_path):
    """Images at any depth, with no class folders."""
    for index in range(10):
        save(
            tmp_path / "tree" / ("sub/" * (index % 3)) / f"{index}.png", noise(8, 8, 3, seed=index)
        )
    return tmp_path / "tree"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out" / "mine.safetensors"


@pytest.fixture
def adapt(dnc, tree, weights, out):
    quick = "--model", weights, "--size", 16, "--steps", 2, "--device", "cpu"
    return lambda *flags: dnc("adapt", tree, "--out", out, *quick, *flags)


def test_adapter_is_the_one_that_the_functions_give(adapt, tree, weights, out, tmp_path):
    status, printed, _ = adapt("--no-flip", "--rotate", "--seed", 3, "--json")
    assert (status, list(out.parent.iterdir())) == (0, [out])
    model = models.load_backbone(weights)
    prepare(model, seed=3)
    training = conform(model, load_images(tree), steps=2, size=16, seed=3, flip=False, rotate=True)
    save_adapter(model, tmp_path / "expected")
    assert out.read_bytes() == (tmp_path / "expected").read_bytes()
    assert json.loads(printed)["training"]["losses"] == training.losses
    assert "already exists" in adapt().refusal


def test_only_the_chosen_images_are_decoded_and_before_training(adapt, tree, monkeypatch):
    monkeypatch.setattr("dnc_ext.commands.shared.planning.USUAL_IMAGES", 6)
    used, spare = load_images(tree).split(6)
    for name in spare.names:
        (tree / name).write_text("damaged")
    status, _, log = adapt()
    assert (status, "a random 6 of 10" in log[0]) == (0, True)
    (tree / used.names[-1]).write_text("damaged")
    ending = adapt("--out", tree / "other.safetensors")
    assert (used.names[-1] in ending.refusal, len(ending.log)) == (True, 1)


def test_a_read_out_alone_leaves_an_unfinished_training(adapt, tree, weights, out):
    out.parent.mkdir()
    prepare(model := models.load_backbone(weights))
    conform(model, load_images(tree), steps=2, size=16, checkpoint=out.with_suffix(".checkpoint"))
    assert "checkpoint of a training" in adapt("--steps", 0).refusal
    assert "Resuming" in "".join(adapt().log)


def test_refusals(adapt, dnc, tree, out):
    assert ".safetensors file" in adapt("--out", out.with_suffix(".pt")).refusal
    assert "too small to cut into tiles" in dnc("adapt", tree / "0.png", "--out", out).refusal
    assert not out.parent.exists()


def test_eval_shows_the_source_model_beside_the_adapter(dnc, data, weights, adapter):
    result = json.loads(dnc("eval", data, "--adapter", adapter, *EPISODES, "--json").out)
    alone = dnc("eval", data, "--model", weights, "--size", 16, *EPISODES, "--json")
    assert result["source"] == json.loads(alone.out)["accuracy"] != result["accuracy"]
    before, after, gain = (result[key]["1-shot"]["mean"] for key in ("source", "accuracy", "gain"))
    assert gain == pytest.approx(after - before)
    table = dnc("eval", data, "--adapter", adapter, *EPISODES).out
    assert all(text in table for text in ("Source model", f"{before:.2f}", f"{gain:+.2f}"))


def test_local_weights_are_found_again_until_they_move(adapt, dnc, tree, weights, out, tmp_path):
    mine = shutil.copy(weights, tmp_path / "lr=0.1.safetensors")
    assert adapt("--model", "test_resnet", "--weights", mine).status == 0
    embed = "embed", tree, "--adapter", out, "--out"
    assert dnc(*embed, tmp_path / "1.npz").status == 0
    mine.unlink()
    assert f"no weights file {mine.name}" in dnc(*embed, tmp_path / "2.npz").refusal
    assert dnc(*embed, tmp_path / "2.npz", "--weights", weights).status == 0


@pytest.mark.parametrize("name", get_command(app).commands)
def test_every_command_has_an_example_and_json(dnc, name):
    status, text, _ = dnc(name, "--help")
    assert (status, f"Example: dnc {name}" in text, "--json" in text) == (0, True, True)
    assert "<bool>" not in text


def test_help_groups_the_commands_and_says_where_to_start(dnc):
    status, text, _ = dnc()
    everyday, research = text.partition("Everyday commands:")[2].split("Research commands:")
    assert (status, "Start with: dnc label" in text, "..." in everyday + research) == (
        0,
        True,
        False,
    )
    assert (" predict " in everyday, " meta-train " in research) == (True, True)


def test_version_is_that_of_the_installed_package(dnc):
    assert dnc("--version")[:2] == (0, f"dnc_ext {version('dnc_ext')}\n")


def test_pretrain_prints_json(dnc, data, out):
    flags = "--model", "conv4", "--size", 16, "--epochs", 1, "--held-out", 0.2, "--json"
    result = json.loads(dnc("pretrain", data, "--out", out, *flags).out)
    assert (result["held_out"]["images"], len(result["classes"])) == (30, 5)
