import dataclasses
import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import nn

from dnc_ext import archive, embed
from dnc_ext.data import load_digits
from dnc_ext.errors import DncError, InputError
from dnc_ext.models import InputSpec
from dnc_ext.recipes import byol
from dnc_ext.training import checkpoint, step, train
from dnc_ext.training.augmentation import Augmentation
from dnc_ext.training.recipe import Recipe, Settings, linear
from dnc_ext.training.student import Student
from tests.recipes.test_conform import changed, each_recipe, run, small_model, state
from tests.training.card import Card


@pytest.fixture(scope="module")
def images():
    return load_digits().split(24)[0]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint.safetensors"


@pytest.fixture
def steps():
    """An `on_step` that lists the steps taken. `steps.after[n]` runs once, after step n."""

    class Steps(list):
        def __call__(self, taken, loss):
            self.append(taken)
            self.after.pop(taken, lambda: None)()

    (steps := Steps()).after = {}
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    yield steps
    signal.signal(signal.SIGINT, usual)


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


def die():
    raise SystemExit


class Supervised(Recipe):
    """Uses every hook: keeps the weights of step 1, and stops after step 3."""

    augmentation = Augmentation(min_crop=0.5, jitter=0.2)
    live_statistics = dropout = True
    learning_rate = 0.01

    def __init__(self, drop=0.5, shift=0):
        rng = np.random.default_rng(0)
        model = nn.Sequential(
            nn.Flatten(), linear(48, 4, rng), nn.BatchNorm1d(4), nn.Tanh(), nn.Dropout(drop)
        )
        model[1].bias.requires_grad_(False)
        pixels = torch.from_numpy(rng.integers(256, size=(12, 4, 4, 3), dtype=np.uint8))
        student = Student(model, pixels, InputSpec(4, (0.5,) * 3, (0.25,) * 3), "float32")
        super().__init__(student, Settings(6, 4, 0, self.augmentation))
        self.labels = self.inputs["labels"] = (torch.arange(12) + shift) % 3
        self.heads.append(linear(4, 3, rng))
        self.best = {}

    def optimizer(self, parameters, rate):
        return torch.optim.Adam(parameters, rate, fused=True)

    def schedule(self, step):
        return 1

    def draw(self, step):
        index = self.settings.shuffled_batch(step, 12)
        return {"index": index, "labels": self.labels[index]}

    def loss(self, views, batch):
        return F.cross_entropy(self.heads[0](self.student.features(views)), batch["labels"])

    def after_step(self, step):
        if step == 1:
            self.best = state(self.student.model)
            self.notes.append("Kept step 2.")
        return step == 3

    def finish(self):
        self.student.model.load_state_dict(self.best)

    def state(self):
        return self.best

    def restore(self, state):
        self.best = state


def test_hooks_stop_early_and_choose_the_weights():
    recipe = Supervised()
    training = train("supervised", recipe)
    assert (training.steps, len(training.losses), training.notes) == (6, 4, ["Kept step 2."])
    assert recipe.student.model[2].num_batches_tracked == 2


def test_dropout_follows_the_seed_and_leaves_the_global_generator():
    runs = []
    for global_seed, drop in enumerate((0.5, 0.5, 0.0)):
        before = torch.manual_seed(global_seed).get_state()
        runs.append(train("supervised", Supervised(drop)).losses)
        assert torch.get_rng_state().equal(before)
    assert runs[0] == runs[1] != runs[2]


@each_recipe
def test_ctrl_c_and_the_same_call_give_the_same_bits(images, path, recipe, steps, monkeypatch):
    monkeypatch.setattr(byol, "HIDDEN", 32)
    whole, model, options = small_model(), small_model(), {"steps": (count := 8)}
    expected = run(whole, images, recipe, **options)
    steps.after[count * 3 // 8] = press_ctrl_c
    with pytest.raises(KeyboardInterrupt):
        run(model, images, recipe, checkpoint=path, on_step=steps, **options)
    assert not changed(model, state(small_model()))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert run(model, images, recipe, checkpoint=path, on_step=steps, **options) == expected
    assert steps == [*range(1, count + 1)]
    assert not changed(model, state(whole))
    assert embed(model, images, progress=False).equal(embed(whole, images, progress=False))
    with safe_open(path, "pt") as file:
        assert not any("coefficients" in key for key in file.keys())  # noqa: SIM118


def test_sigterm_saves_and_exits_with_its_status(path, steps):
    steps.after[2] = lambda: signal.raise_signal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        train("supervised", Supervised(), checkpoint=path, on_step=steps)
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    resumed = train("supervised", Supervised(), checkpoint=path, on_step=steps)
    assert (resumed, steps) == (train("supervised", Supervised()), [1, 2, 3, 4])


def test_a_programs_own_handler_stays(path, steps):
    heard, steps.after[2] = [], lambda: signal.raise_signal(signal.SIGTERM)
    usual = signal.signal(signal.SIGTERM, lambda *_: heard.append("stop"))
    try:
        train("supervised", Supervised(), checkpoint=path, on_step=steps)
    finally:
        signal.signal(signal.SIGTERM, usual)
    assert (heard, steps) == (["stop"], [1, 2, 3, 4])


@pytest.mark.parametrize(("seconds", "redone"), [(0, [3, 4]), (60, [1, 2, 3, 4])])
def test_a_kill_loses_only_what_followed_the_last_save(path, steps, monkeypatch, seconds, redone):
    monkeypatch.setattr(checkpoint, "SAVE_SECONDS", seconds)
    monkeypatch.setattr(checkpoint, "PATIENCE", 0)
    whole = Supervised()
    expected = train("supervised", whole)
    steps.after[3] = die
    with pytest.raises(SystemExit):
        train("supervised", Supervised(), checkpoint=path, on_step=steps)
    for left in (redone, []):  # and a finished one takes no step
        steps.clear()
        recipe = Supervised()
        assert train("supervised", recipe, checkpoint=path, on_step=steps) == expected
        assert steps == left
        assert not changed(recipe.student.model, state(whole.student.model))
        assert not changed(recipe.heads, state(whole.heads))


def test_a_captured_float16_step_resumes_with_its_loss_scale(images, path, steps, monkeypatch):
    Card(monkeypatch, (7, 5))
    monkeypatch.setattr(step, "FIRST_LOSS_SCALE", 2.0**22)  # which overflows at first
    options = {"recipe": "simclr", "steps": 10, "precision": "auto"}
    expected = run(small_model(), images, **options)
    steps.after[8] = press_ctrl_c
    with pytest.raises(KeyboardInterrupt):
        run(small_model(), images, checkpoint=path, on_step=steps, **options)
    assert run(small_model(), images, checkpoint=path, **options) == expected
    assert expected.captured


def test_another_run_is_refused_by_name(images, path):
    run(small_model(), images, checkpoint=path)
    content, moved = path.read_bytes(), small_model()
    moved[1].running_mean += 1
    frozen = small_model()
    frozen[1].requires_grad_(False)
    for model, pictures, options, message in [
        (small_model(), images, {"recipe": "simclr"}, "recipe 'neighbors', not 'simclr'"),
        (small_model(), images, {"steps": np.int64(5)}, "steps 4, not 5"),
        (small_model(), images, {"size": 9}, "size 8, not 9"),
        (small_model(), images, {"flip": False}, "flip True, not False"),
        (small_model(), images.split(23)[0], {}, "other images"),
        (small_model(), images, {"precision": "auto"}, "precision 'float32', not 'auto'"),
        (moved, images, {}, "other weights"),
        (frozen, images, {}, "other trained tensors"),
    ]:
        before = state(model)
        with pytest.raises(InputError, match=message):
            run(model, pictures, checkpoint=path, **options)
        assert not changed(model, before)
    assert path.read_bytes() == content


def test_bad_files_are_refused_and_left_alone(path, steps):
    train("supervised", Supervised(), checkpoint=path)
    with pytest.raises(InputError, match="other labels"):
        train("supervised", Supervised(shift=1), checkpoint=path)
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    newer = {"dnc_ext.checkpoint": json.dumps({"format": 2})}
    for content, message in [
        (path.read_bytes()[:-9], "cut off"),
        (safetensors.torch.save({"a": torch.ones(1)}), "not a dnc_ext checkpoint"),
        (safetensors.torch.save({}, newer), "format 2"),
        (path.read_bytes()[:-9] + b"\1" * 9, "checksum"),
        (safetensors.torch.save({}, metadata), "damaged"),
    ]:
        path.write_bytes(content)
        with pytest.raises(InputError, match=message):
            train("supervised", Supervised(), checkpoint=path, on_step=steps)
        assert path.read_bytes() == content
    with pytest.raises(DncError, match="cannot write"):
        train("supervised", Supervised(), checkpoint=path / "below a file", on_step=steps)
    assert not steps


def test_format_1_resumes(path, steps):
    """The stored file is that of `Supervised(drop=0)`, interrupted in its third step."""
    whole, resumed = Supervised(drop=0), Supervised(drop=0)
    expected = train("supervised", whole)
    shutil.copy(Path(__file__).with_name("checkpoint1.safetensors"), path)
    training = train("supervised", resumed, checkpoint=path, on_step=steps)
    assert steps == [4]
    assert training == dataclasses.replace(expected, losses=pytest.approx(expected.losses, 1e-4))
    torch.testing.assert_close(state(resumed.heads), state(whole.heads), atol=1e-4, rtol=0)


def plain_model():
    """Of exact numbers, so that the stored digest of its weights holds on any machine."""
    model = small_model("norm")
    for number, weight in enumerate(model.parameters()):
        values = np.random.RandomState(number).randint(-8, 9, weight.shape) / 16
        weight.detach().copy_(torch.from_numpy(values + (weight.ndim == 1)))
    return model


def test_format_1_of_the_default_recipe_resumes(images, path, steps):
    """The stored file is that of this run, judged far and interrupted in its second step."""
    shutil.copy(Path(__file__).with_name("neighbors1.safetensors"), path)
    stored = safetensors.torch.load(path.read_bytes())["losses"].tolist()
    training = run(plain_model(), images, checkpoint=path, on_step=steps)
    assert steps == [3, 4]
    assert (training.losses[:2], training.findings["far"]) == (stored, 1)


def test_a_resume_keeps_the_first_judgement(images, path):
    """Another card's rounding may move it."""
    with archive.reading(
        Path(__file__).with_name("neighbors1.safetensors"), "checkpoint", 1
    ) as old:
        old.manifest["findings"]["far"] = 0.25
        archive.write(path, old)
    assert run(plain_model(), images, checkpoint=path).findings["far"] == 0.25
