import builtins
import copy
import dataclasses
import functools
import json
import math
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dnc_ext import progress
from dnc_ext.adapt import prepare
from dnc_ext.data import as_image_set, load_digits
from dnc_ext.errors import DncError, InputError
from dnc_ext.models import input_spec_of
from dnc_ext.ops import native
from dnc_ext.ops.augment import augment_reference
from dnc_ext.ops.precision import resolve_precision
from dnc_ext.recipes import RECIPES, byol, conform
from dnc_ext.recipes.source_domain import Source
from dnc_ext.recipes.unlabeled import options_for, takes
from dnc_ext.training.loop import train
from dnc_ext.training.recipe import Settings
from dnc_ext.training.step import Step
from dnc_ext.training.student import Student, Views

SIZE = 8
each_recipe = pytest.mark.parametrize("recipe", RECIPES)


@pytest.fixture(autouse=True)
def narrow_heads(monkeypatch):
    monkeypatch.setattr(byol, "HIDDEN", 32)


def small_model(method="atoms"):
    torch.manual_seed(0)
    layers = []
    for inputs, outputs, stride in [(3, 8, 1), (8, 8, 1), (8, 16, 2)]:
        conv = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        layers += [conv, nn.BatchNorm2d(outputs), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Dropout(), nn.AdaptiveAvgPool2d(2), nn.Flatten())
    prepare(model, method)
    return model


@pytest.fixture(scope="module")
def images():
    return load_digits().split(40)[0]


@functools.cache
def source_images():
    return load_digits().split(100)[1].at_most(3)


def run(model, images, recipe="neighbors", **options):
    defaults = {"steps": 4, "size": SIZE, "batch_size": 8, "progress": False}
    defaults["precision"] = "float32"
    if recipe in RECIPES and takes(recipe, "source"):
        defaults["source"] = source_images()
    return conform(model, images, recipe, **defaults | options)


def make_step(model, images, recipe, steps=4, precision="float32"):
    kind, spec, extra = RECIPES[recipe], images.input_spec(model, SIZE), []
    student = Student(model, images.store(spec), spec, precision)
    if takes(recipe, "source"):
        pictures = Views(source_images().store(spec), spec, student.device, student.dtype)
        extra.append(Source(pictures, source_images().labels, 10))
    with student.modes(kind.live_statistics):
        return Step(kind(student, Settings(steps, 8, 0, kind.augmentation), *extra))


def state(model):
    return copy.deepcopy(model.state_dict())


def changed(model, before):
    return {name for name, now in model.state_dict().items() if not now.equal(before[name])}


@each_recipe
@pytest.mark.parametrize("method", ["atoms", "dc-9+loco", "full"])
def test_trains_exactly_what_requires_grad(images, recipe, method):
    model = small_model(method)
    before = state(model)
    run(model, images, recipe)
    expected = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    if RECIPES[recipe].live_statistics:
        expected |= {name for name, _ in model.named_buffers()}
    assert changed(model, before) == expected
    assert all(parameter.grad is None for parameter in model.parameters())


def test_rotate_turns_the_same_views_by_all_four_quarters(images):
    seen = []
    for rotate in False, True:
        model = small_model()
        model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
        assert run(model, images, "simclr", steps=1, batch_size=16, rotate=rotate).rotate == rotate
    upright, turned = (views.numpy() for views in seen if len(views) == 32)
    quarters = [
        [k for k in range(4) if np.array_equal(np.rot90(before, k, (1, 2)), after)]
        for before, after in zip(upright, turned, strict=True)
    ]
    assert all(quarters)
    assert {found[0] for found in quarters} == {0, 1, 2, 3}


def test_the_loss_falls(images):
    losses = run(
        small_model(), images, steps=40, batch_size=32, min_crop=0.9, flip=False, far=1
    ).losses
    assert np.mean(losses[-5:]) < np.mean(losses[:5]) - 0.1


def test_matches_a_plain_pytorch_loop(images):
    """Unfused modules, torch's augmentation, and its optimiser and scheduler, on our draws."""
    model, plain = small_model(), small_model().train()
    plain[-3].eval()
    source = make_step(small_model(), images, "simclr", steps=10)
    head, parameters = source.recipe.projector, [p for p in plain.parameters() if p.requires_grad]
    optimizer = torch.optim.SGD([*parameters, *head.parameters()], 0.1, 0.9, weight_decay=1e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2)
    affine, losses = input_spec_of(plain, SIZE).affine(), []
    for number in range(10):
        batch = source.draw(number)
        views = augment_reference(images.pixels(SIZE), batch["index"], batch["draws"], affine)
        rows = head(plain(views))
        logits = F.cosine_similarity(rows[:, None], rows, 2) - 1e4 * torch.eye(16)
        losses.append(F.cross_entropy(logits, torch.arange(16).roll(8)))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
        if number == 4:  # an epoch is five steps
            scheduler.step()
    training = run(model, images, "simclr", steps=10)
    assert training.losses == pytest.approx([loss.item() for loss in losses], rel=1e-3)
    torch.testing.assert_close(state(model), state(plain), atol=5e-4, rtol=1e-3)


class Then(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_features_that_are_not_finite_are_refused(images):
    with pytest.raises(DncError, match="finite"):
        run(small_model().append(Then(lambda x: x / 0)), images)


def test_thirty_copies_of_one_image_train():
    with pytest.warns(UserWarning, match="blank or the same"):
        assert np.isfinite(run(small_model(), load_digits().subset([0] * 30)).losses).all()


def test_a_farther_domain_gets_more_steps_and_a_higher_rate():
    def effort(far):
        found = run(small_model(), load_digits().split(70)[0], steps=None, far=far)
        return found.steps, found.learning_rate

    assert all(np.less(effort(0), effort(1)))


def test_partners_are_neighbours_and_an_epoch_sees_each_image_once(images):
    step = make_step(small_model(), images, "neighbors")
    firsts, partners = step.draw(0)["index"].chunk(2)
    assert len(firsts.unique()) == 8
    assert (step.recipe.partners[firsts] == partners[:, None]).any(1).all()
    step = make_step(small_model(), images, "simclr")
    first, second = torch.stack([step.draw(n)["index"] for n in range(10)]).chunk(2, 1)
    assert first.equal(second)
    assert sorted(first[:5].flatten().tolist()) == list(range(40))
    assert not first[:5].equal(first[5:])


@each_recipe
def test_the_seed_alone_decides(images, recipe):
    models = [small_model() for _ in range(3)]
    runs = []
    for global_seed, (model, seed) in enumerate(zip(models, (1, 1, 2), strict=True)):
        before = torch.manual_seed(global_seed).get_state()
        runs.append(run(model, images, recipe, seed=seed).losses)
        assert torch.get_rng_state().equal(before)
    assert runs[0] == runs[1] != runs[2]


@each_recipe
def test_no_label_of_the_images_is_read(recipe, monkeypatch):
    images = load_digits().subset(range(12))

    monkeypatch.setattr(images.source, "labeling", lambda: pytest.fail("a label was read"))
    assert len(run(small_model(), images, recipe).losses) == 4


def test_few_images_move_the_model_less(images):
    def distance(count):
        before = state(model := small_model())
        run(model, images.split(count)[0], far=1)
        return sum((now - before[name]).abs().sum() for name, now in state(model).items())

    assert distance(10) < distance(39) / 2


def test_a_large_set_is_cut_to_a_random_choice():
    many = as_image_set(torch.utils.data.TensorDataset(torch.zeros(5000, 3, 1, 1)))
    taken = [options_for(recipe).candidates(many) for recipe in ("neighbors", "simclr")]
    assert list(map(len, taken)) == [4096, 5000]


@each_recipe
@pytest.mark.parametrize("count", [2, 3, 9])
def test_fewer_images_than_a_batch(images, recipe, count):
    count += recipe == "startup"  # which holds one out
    training = run(small_model(), images.split(count)[0], recipe, batch_size=64)
    assert (training.batch_size, len(training.losses)) == (count, 4)


def test_a_function_is_told_each_loss_and_the_progress(images, capsys):
    losses, told = [], []
    callbacks = {"on_step": lambda *a: losses.append(a), "progress": lambda *a: told.append(a)}
    training = run(small_model(), images, **callbacks)
    assert losses == list(enumerate(training.losses, 1))
    assert [call[1:] for call in told if call[0] == "Conforming"] == [(n, 4) for n in (1, 2, 3, 4)]
    assert not capsys.readouterr().err


def test_a_notebook_gets_one_line_for_a_stage_and_no_warning(images, monkeypatch, capsys):
    monkeypatch.setattr(builtins, "get_ipython", type("ZMQInteractiveShell", (), {}), raising=False)
    with warnings.catch_warnings(action="error"):
        run(small_model(), images, "simclr", progress=True)
    *_, last, end = capsys.readouterr().err.split("\n")
    assert (last.split("\r")[-1].split(",")[0], end) == ("Conforming 4/4", "")


def test_notes_are_logged(images, caplog):
    with caplog.at_level("INFO", "dnc_ext"):
        (note,) = run(small_model(), images.subset([0, 0, 1, 2])).notes
    assert caplog.messages == [f"note: {note}"]


def test_a_compiled_model_trains_as_the_plain_one(images):
    assert run(torch.compile(small_model()), images) == run(small_model(), images)


@pytest.mark.parametrize("traced", [True, False])
@pytest.mark.parametrize("precision", ["auto", "bfloat16"])
def test_a_narrow_precision_gives_the_gradient_of_float32(images, precision, traced):
    steps, gradients = [], []
    for name in "float32", precision:
        model = small_model("norm").eval()
        if not traced:
            model.register_forward_hook(lambda *_: None)
        steps.append(step := make_step(model, images, "neighbors", precision=name))
        step.recipe.restore(steps[0].recipe.state())
        step(0)
        gradients.append(torch.cat([weight.grad.flatten() for weight in step.parameters]))
    expected = resolve_precision(precision, torch.device("cpu"))
    assert step.student.products == ("float32" if expected == "int16" and not traced else expected)
    assert F.cosine_similarity(*gradients, dim=0) > 0.98


def test_modes_record_and_progress(images, monkeypatch, capsys):
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    model = small_model().train()
    model[1].eval()
    modes = [module.training for module in model.modules()]
    with torch.no_grad():
        training = run(model, images, flip=False, min_crop=0.8, learning_rate=0.5, progress=True)
    assert [module.training for module in model.modules()] == modes
    assert input_spec_of(model).size == SIZE
    record = json.loads(json.dumps(dataclasses.asdict(training)))
    expected = {"flip": False, "min_crop": 0.8, "learning_rate": 0.5, "fused_norms": 3}
    assert record.items() >= expected.items()
    assert f"4/4, loss {training.losses[-1]:.3f}, 0:00:00 left" in capsys.readouterr().err


@pytest.mark.parametrize("recipe", ["neighbors", "simclr"])
@pytest.mark.parametrize("where", ["loss", "last gradient"])
def test_nan_leaves_the_model_as_it_was(images, recipe, where):
    model, calls = small_model().train(), []

    def poison(grad):
        calls.append(grad)
        return grad * torch.nan if len(calls) == (2 if where == "loss" else 4) else grad

    model[7].bias.register_hook(poison)
    before = state(model)
    with pytest.raises(DncError, match=r"^[^\n]*(nan at step 3|finite at step 4)[^\n]*$"):
        run(model, images, recipe)
    assert not changed(model, before)
    assert model[1].training


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "moco"}, "unknown recipe 'moco'"),
        ({"steps": -1}, "steps"),
        ({"steps": 0, "recipe": "simclr"}, "steps"),
        ({"protocol": "benchmark"}, "takes no protocol, which is for simclr and byol"),
        ({"steps": 2.5}, "steps"),
        ({"seed": -1}, "seed"),
        ({"size": 2}, "size"),
        ({"batch_size": 1}, "batch_size"),
        ({"learning_rate": math.nan}, "learning_rate"),
        ({"min_crop": 0}, "min_crop"),
    ],
)
def test_bad_options(images, options, message):
    with pytest.raises(InputError, match=message):
        run(small_model(), images, **options)


def test_bad_models_and_too_few_images(images):
    with pytest.raises(InputError, match="at least 2 images"):
        run(small_model(), images.split(1)[0])
    with pytest.raises(InputError, match="float32"):
        run(small_model().bfloat16(), images)
    frozen = small_model().requires_grad_(False)
    with pytest.raises(InputError, match="call prepare"):
        run(frozen, images)
    frozen.unused = nn.Parameter(torch.ones(1))
    with pytest.raises(InputError, match="depend on no parameter"):
        run(frozen, images)


def test_without_our_kernels(images, monkeypatch):
    models = small_model("norm"), small_model("norm")
    expected = run(models[0], images).losses
    monkeypatch.setattr(native, "available", lambda device: False)
    monkeypatch.delattr(native, "launch")
    assert run(models[1], images).losses == pytest.approx(expected, rel=1e-3)


def test_a_step_on_each_backend(device, images):
    steps = [make_step(small_model("norm").to(device), images, "neighbors", 2) for _ in range(2)]
    steps[1].student.network.forward = steps[1].student.model
    fused, plain = (train("neighbors", step.recipe, capture=False).losses for step in steps)
    assert fused == pytest.approx(plain, rel=0.02 if device.type == "cuda" else 1e-4)
