"""`--preset`, and the flags that advise the default recipe."""

import json

import pytest
import torch
from torch import nn

from dnc_ext.commands.shared import planning
from dnc_ext.commands.shared.planning import with_preset
from dnc_ext.data import as_image_set
from dnc_ext.settings import RESNET18
from dnc_ext.settings.everyday import Adapt, Embed
from dnc_ext.settings.presets import DINOV2_BASE
from dnc_ext.settings.research import Eval, Run
from tests.commands.test_adapt import adapt, out, tree  # noqa: F401

DINO = "vit_small_patch14_dinov2"


@pytest.mark.parametrize(
    ("given", "side", "device", "expected"),
    [
        ({}, 64, "cpu", {"preset": "balanced", "model": DINO, "size": 126, "steps": 0}),
        ({}, 500, "cuda", {"model": DINO, "size": 224, "max_images": None}),
        ({"flip": False}, 100, "cpu", {"size": 196, "steps": 0}),
        ({"steps": 5}, 28, "cpu", {"model": DINO, "size": 126, "steps": 5}),
        ({"method": "norm"}, 64, "cpu", {"model": DINO, "steps": 100}),
        ({"method": "dc-9"}, 64, "cpu", {"model": RESNET18, "size": None, "steps": None}),
        ({"recipe": "simclr"}, 64, "cpu", {"model": RESNET18, "size": None, "steps": None}),
        ({"weights": "mine.pt"}, 64, "cpu", {"model": RESNET18, "preset": None}),
        ({"model": "resnet50"}, 64, "cpu", {"preset": None, "size": None, "steps": None}),
        ({"preset": "quick"}, 500, "cpu", {"model": RESNET18, "size": 64, "steps": None}),
        ({"preset": "best"}, 64, "cpu", {"model": DINO, "size": 126, "steps": 100}),
        ({"preset": "best"}, 500, "cpu", {"size": 224, "steps": 76, "batch_size": 24}),
        ({"preset": "best"}, 500, "cuda", {"size": 224, "steps": 100}),
        ({"preset": "best", "size": 32, "steps": 7}, 128, "cpu", {"size": 32, "steps": 7}),
        ({"preset": "best", "model": RESNET18}, 64, "cpu", {"model": RESNET18}),
        ({"preset": "best", "weights": "mine.pt"}, 64, "cpu", {"model": RESNET18}),
        ({"preset": "best", "teacher": "none"}, 64, "cpu", {"teacher": None}),
        ({"preset": "best", "recipe": "byol"}, 64, "cpu", {"steps": None, "batch_size": None}),
    ],
)
def test_a_preset_follows_the_images_and_the_device_and_yields_to_flags(
    tmp_path, given, side, device, expected, monkeypatch
):
    monkeypatch.setattr(planning, "_is_far", lambda *_: True)
    images = as_image_set(torch.utils.data.TensorDataset(torch.zeros(2, 3, side, 2 * side)))
    job = Adapt.of(data=tmp_path, out=tmp_path / "a.safetensors", **given)
    job = with_preset(job, images, torch.device(device))
    assert job.flat().items() >= expected.items()


@pytest.mark.parametrize("far", [False, True])
def test_best_trains_on_a_far_domain_and_else_takes_a_larger_model(tmp_path, far, monkeypatch):
    """Images of six colours, under noise. A model's output shows either the colour or the noise."""
    colours = torch.rand(6, 3, 1, 1).repeat(20, 1, 1, 1)
    images = as_image_set(
        torch.utils.data.TensorDataset(colours / 2 + torch.rand(120, 3, 8, 8) / 2)
    )
    inner = [nn.Conv2d(3, 8, 1), nn.Conv2d(8, 8, 3, groups=8)]
    inner[1].weight.data -= inner[1].weight.mean((2, 3), keepdim=True)  # blind to a flat colour
    model = nn.Sequential(*inner, nn.Flatten()) if far else inner[0]
    monkeypatch.setattr(planning.models, "load_backbone", lambda name: model)
    job = Adapt.of(data=tmp_path, out=tmp_path / "a.safetensors", preset="best", size=8)
    picked = with_preset(job, images, torch.device("cpu")).flat()
    assert (picked["model"], picked["steps"]) == ((DINO, 100) if far else (DINOV2_BASE, 0))


def test_everyday_commands_default_to_dinov2_and_research_to_resnet18(tmp_path):
    def name(kind, **given):
        return kind.of(**given).network.name

    everyday = {"images": tmp_path, "out": tmp_path / "f.npz"}
    assert name(Embed, **everyday) == DINO
    assert name(Embed, weights="mine.pt", **everyday) == name(Eval, data=tmp_path) == RESNET18
    images = as_image_set(torch.utils.data.TensorDataset(torch.zeros(2, 3, 8, 8)))
    assert with_preset(Run.of(out=tmp_path), images, torch.device("cpu")).network.name == RESNET18


def test_a_preset_says_what_it_picked_and_how_long_that_takes(adapt, weights):  # noqa: F811
    status, _, log = adapt("--preset", "best", "--teacher", weights, "--teacher-size", 24)
    flags = f"--model {weights} --size 16 --teacher {weights} --teacher-size 24 --batch-size 24"
    assert (status, log[0]) == (0, f"The preset best takes {flags}; up to 2 steps, in about 1 min")


def test_embedded_features_a_support_and_a_survey(adapt, dnc, tree, weights, support, tmp_path):  # noqa: F811
    features = tmp_path / "features.npz"
    assert dnc("embed", tree, "--model", weights, "--size", 16, "--out", features).status == 0
    (tree / "new.png").write_text("damaged")
    assert "no features for new.png" in adapt("--teacher", features).refusal
    (tree / "new.png").rename(tree / "0.png")
    flags = "--teacher", features, "--support", support, "--max-images", 6
    assert "0.png" in adapt(*flags).refusal
    _, printed, log = adapt(*flags, "--skip-bad", "--json")
    assert any("a well-spread 6 of 9" in line for line in log)
    result = json.loads(printed)
    assert (result["training"]["images"], len(result["skipped"])) == (6, 1)
    assert "separation" in result["training"]["findings"]
