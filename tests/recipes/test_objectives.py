"""BYOL, STARTUP and Dynamic Distillation, each against a plain loop written from its paper."""

import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from torch import nn
from torchvision.transforms.v2.functional import adjust_hue

from dnc_ext.data import load_digits
from dnc_ext.errors import InputError
from dnc_ext.models import input_spec_of
from dnc_ext.ops.augment import FACTOR, GREY, SIGMA, augment_reference
from dnc_ext.recipes import RECIPES, byol, conform, startup
from dnc_ext.recipes.source_domain import fit_classifier
from dnc_ext.training.augmentation import turn_hue
from dnc_ext.training.recipe import Settings
from dnc_ext.training.student import Student
from tests.recipes.test_conform import (
    SIZE,
    changed,
    make_step,
    run,
    small_model,
    source_images,
    state,
)

INPUTS = input_spec_of(nn.Identity(), SIZE)
AFFINE = INPUTS.affine()


@pytest.fixture(scope="module")
def images():
    return load_digits().split(20)[0]  # two steps to an epoch


def plain_model():
    model = small_model().train()
    model[-3].eval()  # its dropout
    return model


def trained(*modules):
    return [p for module in modules for p in module.parameters() if p.requires_grad]


def target_views(images, batch):
    return augment_reference(images.pixels(SIZE), batch["index"], batch["draws"], AFFINE).chunk(2)


def source_views(batch):
    pixels = source_images().pixels(SIZE)
    return augment_reference(pixels, batch["source"], batch["source_draws"], AFFINE)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


@torch.no_grad()
def follow(average, module):
    for old, new in zip(average.parameters(), module.parameters(), strict=True):
        old.copy_(0.99 * old + 0.01 * new)


def sklearn_classifier(features, labels):
    fitted = LogisticRegression(tol=1e-8, max_iter=1000).fit(features.double(), labels)
    layer = nn.Linear(*fitted.coef_.T.shape)
    weight, bias = torch.tensor(fitted.coef_), torch.tensor(fitted.intercept_)
    layer.load_state_dict({"weight": weight, "bias": bias})
    return layer


@torch.no_grad()
def source_classifier():
    features = small_model().eval()(INPUTS.normalize(source_images().pixels(SIZE)))
    return sklearn_classifier(features, source_images().labels)


def torchvision_hue(views, turns):
    scale, shift = AFFINE[:, :, None, None]
    colours = ((views - shift) / scale).clamp(0, 1)
    return torch.stack(list(map(adjust_hue, colours, turns.tolist()))) * scale + shift


def assert_same_training(training, model, losses, plain):
    assert training.losses == pytest.approx(losses, rel=2e-4)
    torch.testing.assert_close(state(model), state(plain), atol=2e-4, rtol=1e-3)


def test_byol_matches_a_plain_loop(images, monkeypatch):
    monkeypatch.setattr(byol, "HIDDEN", 32)
    steps, model, losses = make_step(small_model(), images, "byol", 6), small_model(), []
    online = nn.Sequential(plain_model(), steps.recipe.projector)
    target, predictor = copy.deepcopy(online), steps.recipe.predictor
    optimizer = torch.optim.Adam(trained(online, predictor), 3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3)
    for number in range(6):
        first, second = target_views(images, steps.draw(number))
        loss = 0
        for seen, other in ((first, second), (second, first)):
            wanted = F.normalize(target(other)).detach()
            loss += (F.normalize(predictor(online(seen))) - wanted).square().sum(1).mean()
        losses.append(descend(optimizer, loss))
        follow(target, online)
        if number % 2:
            scheduler.step()
    training = run(model, images, "byol", steps=6, learning_rate=3e-3)
    assert training.losses == pytest.approx(losses, rel=2e-4)
    torch.testing.assert_close(state(model), state(online[0]), atol=1e-3, rtol=1e-3)


def test_the_protocols(images):
    student = Student(small_model(), images.pixels(SIZE), INPUTS)
    found = {}
    for protocol in ("paper", "benchmark"):
        settings = Settings(20, 8, 0, byol.BYOL.augmentation)
        simclr = RECIPES["simclr"](student, settings, protocol)
        rate = byol.BYOL(student, settings, protocol).learning_rate
        found[protocol] = simclr.projector[0].out_features, rate
    assert found == {"paper": (512, 3e-5), "benchmark": (64, 3e-4)}
    expected = [1] * 8 + [0.1] * 4 + [0.01] * 4 + [0.001] * 4
    assert list(map(simclr.schedule, range(20))) == pytest.approx(expected)


def test_dynamic_distillation_matches_a_plain_loop(images):
    steps = make_step(small_model(), images, "dynamic-distillation", 10)
    given, model, losses = source_classifier(), small_model(), []
    student = nn.Sequential(plain_model(), copy.deepcopy(given))
    teacher = copy.deepcopy(student)
    optimizer = torch.optim.SGD(trained(student), 0.01, 0.9, weight_decay=1e-4)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [7, 9])
    for number in range(10):
        follow(teacher, student)
        batch = steps.draw(number)
        weak, strong = target_views(images, batch)
        soft = (teacher(weak) / 0.1).softmax(1).detach()
        both = torch.cat([source_views(batch), torchvision_hue(strong, batch["hue"])])
        on_source, on_target = student(both).log_softmax(1).chunk(2)
        supervised = F.nll_loss(on_source, source_images().labels[batch["source"]])
        distilled = -(soft * on_target).sum(1).mean()
        weight = min(1, 0.75 * (1 - math.cos(math.pi * number / 10)))
        descend(optimizer, supervised + weight * distilled)
        losses.append((supervised + distilled).item())
        scheduler.step()
    before = state(given)
    training = run(model, images, "dynamic-distillation", steps=10, source_classifier=given)
    assert_same_training(training, model, losses, student[0])
    assert not changed(given, before)
    assert not training.notes


def test_weak_and_strong_views(images):
    recipe = make_step(small_model(), images, "dynamic-distillation").recipe
    batches = [recipe.draw(number) for number in range(100)]
    weak = torch.cat([d for b in batches for d in (b["draws"][:8], b["source_draws"])])
    strong, hue = (torch.cat([b[name][-8:] for b in batches]) for name in ("draws", "hue"))
    assert (weak[:, FACTOR] == 1).all()
    assert not weak[:, [GREY, SIGMA]].any()
    assert (strong[:, FACTOR] != 1).any(1).equal(hue != 0)
    shares = [(column != 0).float().mean() for column in (hue, strong[:, GREY], strong[:, SIGMA])]
    assert shares == pytest.approx([0.8, 0.2, 0.5], abs=0.05)
    assert 0.09 < hue.abs().max() <= 0.1


def test_hue_matches_torchvision():
    scale, shift = AFFINE[:, :, None, None]
    views = torch.randint(4, (9, 3, 8, 8)) / 3 * scale + shift  # with greys, and ties
    turns = torch.linspace(-0.5, 0.5, 9)
    expected = torchvision_hue(views, turns)
    torch.testing.assert_close(turn_hue(views, turns, AFFINE), expected, atol=1e-4, rtol=0)


def test_the_fitted_classifier_is_logistic_regression():
    labels = torch.arange(90) % 3
    features = torch.randn(90, 6) + 4 + F.one_hot(labels, 6)
    ours, theirs = fit_classifier(features, labels, 3), sklearn_classifier(features, labels)
    torch.testing.assert_close(
        ours(features).softmax(1), theirs(features).softmax(1), atol=2e-3, rtol=0
    )


def test_startup_matches_a_plain_loop(images):
    steps, model, losses = make_step(small_model(), images, "startup"), small_model(), []
    plain, classifier, projector = plain_model(), steps.recipe.classifier, steps.recipe.projector
    given = source_classifier()
    soft = given(small_model().eval()(INPUTS.normalize(images.pixels(SIZE)))).softmax(1) + 1e-6
    optimizer = torch.optim.SGD(trained(plain, classifier, projector), 0.03, 0.9, weight_decay=1e-4)
    for number in range(4):
        batch = steps.draw(number)
        labels = source_images().labels[batch["source"]]
        loss = F.cross_entropy(classifier(plain(source_views(batch))), labels)
        features = [plain(views) for views in target_views(images, batch)]
        y = soft[batch["index"][:8]].detach()
        for part in features:
            loss += (y * (y / classifier(part).softmax(1)).log()).sum(1).mean() / 2
        rows = projector(torch.cat(features))
        logits = F.cosine_similarity(rows[:, None], rows, 2) - 1e4 * torch.eye(16)
        losses.append(descend(optimizer, loss + F.cross_entropy(logits, torch.arange(16).roll(8))))
    training = run(model, images, "startup", learning_rate=0.03, source_classifier=given)
    assert_same_training(training, model, losses, plain)


def test_startup_never_trains_on_what_it_holds_out(images):
    recipe = make_step(small_model(), images, "startup").recipe
    batches = [recipe.draw(number) for number in range(30)]
    for name, held, count in (
        ("index", recipe.held_target, 20),
        ("source", recipe.held_source, 30),
    ):
        seen = set(torch.cat([batch[name] for batch in batches]).tolist())
        assert seen == set(range(count)) - set(held.tolist())
    assert (len(recipe.held_target), len(recipe.held_source)) == (2, 1)
    before = state(recipe.student.model)
    assert recipe.held_out_loss() == recipe.held_out_loss()
    assert not changed(recipe.student.model, before)


def test_held_out_losses_choose_the_rate_and_the_weights(images, monkeypatch):
    def run_scripted(held_out_losses, **options):
        script, model = iter(held_out_losses), small_model()
        monkeypatch.setattr(startup.Startup, "held_out_loss", lambda self: next(script))
        return run(model, images, "startup", **options), model

    searched, model = run_scripted([math.inf, 3, 2, 1, 2, 3, 4, *(2, 1, 3)], steps=10)
    assert searched.learning_rate == 0.01
    assert searched.findings == {"held_out_loss": 1, "kept_step": 8}
    shorter, kept = run_scripted([2, 1], steps=8, learning_rate=0.01)
    assert searched.losses[:8] == shorter.losses  # so the trials left no trace
    assert not changed(model, state(kept))


def test_a_plateau_halves_the_rate_also_after_a_resume(images, monkeypatch):
    monkeypatch.setattr(startup.Startup, "held_out_loss", lambda self: 1.0)
    recipe, resumed = (make_step(small_model(), images, "startup").recipe for _ in range(2))
    shares = []
    for epoch in range(40):
        if epoch == 15:
            resumed.restore(recipe.state())
            recipe = resumed
        recipe.epoch_loss += 5
        recipe.after_step(2 * epoch + 1)
        shares.append(recipe.schedule(0))
    assert shares == pytest.approx([1] * 11 + [0.5] * 21 + [0.25] * 8)


@pytest.mark.parametrize("recipe", ["byol", "startup", "dynamic-distillation"])
def test_the_loss_falls(images, recipe, monkeypatch):
    monkeypatch.setattr(byol, "HIDDEN", 64)
    options = {"learning_rate": 0.003 if recipe == "byol" else 0.03, "min_crop": 0.9, "flip": False}
    losses = run(small_model(), images, recipe, steps=20, batch_size=16, **options).losses
    assert np.mean(losses[-4:]) < np.mean(losses[:4]) - 0.1


def test_bad_sources(images):
    source = source_images()
    one_class = torch.utils.data.TensorDataset(
        source.pixels(SIZE).permute(0, 3, 1, 2), torch.zeros(30, dtype=torch.int64)
    )
    for recipe, options, message in [
        ("startup", {}, "needs source="),
        ("byol", {"source": source}, "takes no source"),
        ("startup", {"source": images}, "source: the images have no labels"),
        ("startup", {"source": one_class}, "one class"),
        ("startup", {"source": source, "source_classifier": nn.Linear(64, 9)}, "10 classes"),
        ("startup", {"source": source, "source_classifier": nn.Linear(63, 10)}, "gives 64"),
        ("simclr", {"protocol": "mine"}, "unknown protocol"),
        ("neighbors", {"protocol": "benchmark"}, "is for simclr and byol"),
    ]:
        with pytest.raises(InputError, match=message):
            conform(small_model(), images, recipe, size=SIZE, steps=1, progress=False, **options)
    with pytest.raises(InputError, match="needs 3 target"):
        run(small_model(), images.split(2)[0], "startup")
