"""`dnc pretrain`, on a tiny model and tiny images."""

import copy
import json
import re
import signal

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

from dnc_ext import load_images
from dnc_ext.cli import main
from dnc_ext.inference import episode_classifiers as classifiers
from dnc_ext.models import InputSpec
from dnc_ext.recipes.supervised import Supervised
from dnc_ext.training import train
from dnc_ext.training.recipe import Settings
from dnc_ext.training.step import Step
from dnc_ext.training.student import Student
from tests.pictures import class_folders, noise, save

QUICK = ("--model", "test_resnet", "--size", 16, "--batch-size", 30, "--device", "cpu")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Each class is one hue, which no augmentation but grey takes away."""
    root = tmp_path_factory.mktemp("data")
    for label, hue in enumerate([(1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 0), (0, 1, 1)]):
        for index in range(30):
            pixels = noise(8, 8, 3, seed=[label, index]) // 4 + [160 * on for on in hue]
            save(root / f"class {label}" / f"{index}.png", pixels.astype("uint8"))
    return root


@pytest.fixture
def out(tmp_path):
    return tmp_path / "models" / "source.safetensors"


@pytest.fixture
def dnc(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, arguments)))
        return stop.value.code, *capsys.readouterr()

    return run


def test_it_learns_and_its_file_is_enough_to_adapt(dnc, data, out, tmp_path, monkeypatch):
    options = "--epochs", 12, "--held-out", 0.2, "--learning-rate", 0.02
    status, printed, _ = dnc("pretrain", data, "--out", out, *QUICK, *options)
    assert status == 0
    assert float(re.search(r"on 30 held-out images: (.*)%; chance is 20.0%", printed)[1]) > 80
    assert list(out.parent.iterdir()) == [out]

    monkeypatch.setattr(classifiers, "EPOCHS", 5)
    options = "--unlabeled", 12, "--steps", 2, "--method", "lodc-9"
    assert dnc("run", data, "--out", tmp_path / "run", "--model", out, *options)[0] == 0
    result = json.loads((tmp_path / "run" / "result.json").read_text())
    assert result["settings"]["size"] == 16
    assert result["accuracy"]["source"]["5-shot"]["mean"] > 80


def test_an_interrupted_training_resumes_to_the_same_weights(dnc, data, out, monkeypatch):
    whole = out.with_stem("whole")
    dnc("pretrain", data, "--out", whole, *QUICK, "--epochs", 1)
    steps = []

    def after_step(recipe, step):
        steps.append(step)
        if len(steps) == 3:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Supervised, "after_step", after_step)
    assert dnc("pretrain", data, "--out", out, *QUICK, "--epochs", 1)[0] == 130
    assert not out.exists()
    assert dnc("pretrain", data, "--out", out, *QUICK, "--epochs", 1)[0] == 0
    assert steps == [0, 1, 2, 3, 4]
    torch.testing.assert_close(load_file(out), load_file(whole), atol=0, rtol=0)


def test_a_divergence_leaves_nothing_that_refuses_a_lower_rate(dnc, data, out):
    command = "pretrain", data, "--out", out, *QUICK, "--epochs", 1, "--learning-rate"
    assert "try a lower learning rate" in dnc(*command, 1e30)[2]
    assert dnc(*command, 0.01)[0] == 0


def test_the_steps_are_those_of_a_plain_torch_loop():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
    pixels, labels = torch.from_numpy(noise(12, 8, 8, 3)), torch.arange(12) % 3
    student = Student(model, pixels, InputSpec(8, (0.5,) * 3, (0.5,) * 3))
    settings = Settings(steps=10, batch_size=4, seed=0, augmentation=Supervised.augmentation)
    recipe = Supervised(student, settings, labels, 3)
    assert not recipe.classifier.bias.any()

    plain = copy.deepcopy(nn.Sequential(model, recipe.classifier))
    optimizer = torch.optim.SGD(plain.parameters(), 0.1, momentum=0.9, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [4, 6, 8])
    for batch in map(Step(recipe).draw, range(10)):
        logits = plain[1](
            plain[0](student.images.augmented(batch["index"], batch["draws"])).mean((2, 3))
        )
        optimizer.zero_grad()
        F.cross_entropy(logits, labels[batch["index"]]).backward()
        optimizer.step()
        schedule.step()
    train("supervised", recipe)
    torch.testing.assert_close(model.state_dict(), plain[0].state_dict())


def test_held_out_images_are_apart_and_keep_their_labels(data):
    images = load_images(data)
    kept, held_out = images.hold_out(0.2)
    assert sorted(kept.names + held_out.names) == images.names
    assert held_out.labels.tolist() == [int(name[6]) for name in held_out.names]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--epochs", 0), "--epochs must be a whole number from 1"),
        (("--learning-rate", "nan"), "--learning-rate must be a positive"),
        (("--min-crop", 0), "--min-crop must be above 0"),
        (("--held-out", 5), "--held-out must be a fraction"),
        (("--held-out", 0.001), "holding out 0.001 leaves one side of 150 images empty"),
        (("--model", "resnet1O"), "did you mean .*resnet10"),
        (("--out", "source.pt"), "must name a .safetensors file"),
    ],
)
def test_bad_options_are_one_line(dnc, data, out, options, message):
    status, _, errors = dnc("pretrain", data, "--out", out, *QUICK, *options)
    assert status == 1
    assert re.fullmatch(f".*{message}.*\n", errors)
    assert not out.parent.exists()


def test_one_class_and_an_existing_file_are_refused(dnc, tmp_path):
    data, out = class_folders(tmp_path / "data", classes=1, images=3), tmp_path / "a.safetensors"
    assert re.search("two classes|no labels", dnc("pretrain", data, "--out", out, *QUICK)[2])
    out.write_text("mine")
    assert "already exists" in dnc("pretrain", data, "--out", out, *QUICK)[2]
    assert out.read_text() == "mine"
