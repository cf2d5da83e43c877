"""On a GPU, `auto` runs only what was checked and timed, and the tuner survives a bad kernel."""

import math
import sys
import warnings
from unittest.mock import patch

import pytest
import torch

from dnc_ext.errors import BuildError, DncWarning
from dnc_ext.layers import AtomConv2d
from dnc_ext.ops import native, status
from dnc_ext.ops.conv import card, timings, tuner
from dnc_ext.ops.conv.kernel import ConvShape, Plan
from dnc_ext.ops.conv.table import COMPOSED, KERNELS, choose, recording_shapes
from dnc_ext.ops.conv.trial import Trial
from tests import simulator

TINY = ConvShape(1, 8, 8, (4, 4), (3, 3), 2, (1, 1), (1, 1), (1, 1), 1, torch.bfloat16)

pytestmark = pytest.mark.filterwarnings("error::dnc_ext.errors.DncWarning")


@pytest.fixture
def hopper(monkeypatch, tmp_path):
    """A simulated card of which nothing is known."""
    device = simulator.install(monkeypatch, "hopper")
    named = timings.tuned_path
    monkeypatch.setattr(timings, "tuned_path", lambda gpu: tmp_path / named(gpu).name)
    timings.forget()
    yield device
    timings.forget()


def store(device, shape, batches, **fields):
    path = timings.tuned_path(card.card_of(device))
    timings.write(path, timings.Timings("a test", {timings.layer_of(shape): batches}, **fields))
    return path


def tune(device, *sabotage, shapes=(TINY,), seconds=tuner.SHAPE_SECONDS, **options):
    trial = [sys.executable, "-m", "tests.simulator.trial", *sabotage]
    with patch.multiple(tuner, TRIAL=trial, SHAPE_SECONDS=seconds):
        return tuner.tune(shapes, device, **options)


def test_nothing_unmeasured_runs(hopper, monkeypatch):
    launched = []
    monkeypatch.setattr(native, "launch", lambda name, **arguments: launched.append(name))
    layer = AtomConv2d(64, 64, 3, padding=1).bfloat16()
    with recording_shapes() as shapes:
        layer(torch.randn(2, 64, 4, 4).bfloat16()).sum().backward()
    assert (layer.plan, launched) == (COMPOSED, [])
    assert [(shape.batch, shape.in_channels) for shape in shapes] == [(2, 64)]
    assert tuner.unmeasured(shapes, hopper) == shapes


def test_a_kernel_must_have_won_on_both_sides_of_the_batch(hopper, monkeypatch):
    small = {"tiled": (1.1, 0.9), "patch": (0.9, 0.8)}
    large = {"tiled": (0.5, 0.9), "patch": (1.2, 0.7)}
    store(hopper, TINY, {16: large, 4: small})
    chosen = [choose(TINY._replace(batch=batch), hopper) for batch in (3, 4, 9, 16, 999)]
    won = Plan("tiled", "patch")
    assert chosen == [COMPOSED, Plan("patch", "patch"), Plan("composed", "patch"), won, won]

    listed = TINY._replace(batch=16)
    for change in ({"size": (4, 5)}, {"dtype": torch.float16}, {"num_atoms": 3}):
        assert choose(listed._replace(**change), hopper) == COMPOSED
    assert choose(listed, simulator.install(monkeypatch, "ampere")) == COMPOSED


def test_another_driver_or_source_starts_anew(hopper, monkeypatch):
    store(hopper, TINY, {1: {"tiled": (0.5, 0.5)}})
    for module, name in (card, "driver"), (timings, "source_hash"):
        timings.forget()
        assert choose(TINY, hopper) == Plan("tiled", "tiled")
        with monkeypatch.context() as patch:
            patch.setattr(module, name, lambda: "another")
            timings.forget()
            assert choose(TINY, hopper) == COMPOSED


def test_this_machine_overrules_the_shipped_timings(hopper, monkeypatch, tmp_path):
    monkeypatch.setattr(timings, "SHIPPED", tmp_path)
    costs = {1: {"tiled": (0.5, 0.5), "patch": (0.8, 2.0)}}
    store(hopper, TINY, costs).rename(tmp_path / "sm90x3.json")
    own = {2: {"tiled": (2.0, 2.0), "patch": (2.0, 2.0)}}
    store(hopper, TINY, own)
    assert choose(TINY, hopper) == Plan("tiled", "tiled")
    assert choose(TINY._replace(batch=2), hopper) == COMPOSED
    store(hopper, TINY, own, disabled={"tiled": "hung"})
    assert choose(TINY, hopper) == Plan("patch", "composed")
    assert status.tuned(hopper) == {
        "timed": "a test",
        "tiled (disabled)": "it hung",
        "3×3, 8 to 8 channels, 4×4, bfloat16, batch 1": "patch 1.25× forward, cuDNN backward",
    }
    monkeypatch.setattr(timings, "source_hash", lambda: "edited since")
    timings.forget()
    assert choose(TINY, hopper) == COMPOSED


@pytest.mark.parametrize("text", ['{"format": 2}', '{"format": 1, "sour', "[]"])
def test_a_damaged_file_is_named_and_ignored(hopper, text):
    store(hopper, TINY, {}).write_text(text)
    with pytest.warns(DncWarning, match=r"ignoring .*timings-sm90x3.*dnc tune"):
        assert choose(TINY, hopper) == COMPOSED


def test_a_shipped_winner_runs_only_once_it_has_passed_here(hopper, monkeypatch, tmp_path):
    monkeypatch.setattr(timings, "SHIPPED", tmp_path)
    depthwise, large = TINY._replace(groups=8), TINY._replace(groups=8, batch=64)
    store(hopper, depthwise, {64: {"depthwise": (0.5, 0.5)}}).rename(tmp_path / "sm90x3.json")
    assert choose(large, hopper) == COMPOSED
    assert tuner.promising(tuner.unmeasured([TINY, depthwise], hopper), hopper) == [depthwise]
    tune(hopper, shapes=[depthwise], again=False)
    assert choose(large, hopper) == Plan("depthwise", "depthwise")


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_layer_follows_the_timings(hopper, dynamic):
    costs = {"tiled": (0.5, 0.9), "patch": (0.9, 0.5)}
    store(hopper, TINY._replace(dtype=torch.float32), {1: costs})
    layer, x = AtomConv2d(8, 8, 3, padding=1, num_atoms=2), torch.randn(2, 8, 4, 4)
    expected = layer(x)
    assert layer.plan == Plan("tiled", "patch")
    torch.compiler.reset()
    compiled = torch.compile(layer, backend="eager", fullgraph=True, dynamic=dynamic)
    assert torch.equal(compiled(x), expected)


def test_a_winner_that_cannot_be_built_gives_way(hopper, monkeypatch):
    def library(name, built=native.library):
        if name == "conv_tiled":
            raise BuildError("no room")
        return built(name)

    store(hopper, TINY, {1: {"tiled": (0.5, 0.5)}})
    monkeypatch.setattr(native, "library", library)
    layer = AtomConv2d(8, 8, 3, padding=1, num_atoms=2).bfloat16()
    with pytest.warns(DncWarning, match="convolving with cuDNN; no room"):
        layer(torch.randn(1, 8, 4, 4).bfloat16())
    assert layer.plan == COMPOSED


@pytest.mark.parametrize(
    ("seconds", "costs"),
    [([5, 6, 10, 8, 12], (0.515, 0.515)), ([5, 12, 10, 8, 12], (0.644, 1.03))],
)
def test_forward_is_not_credited_with_a_kernel_that_backward_needs(
    hopper, monkeypatch, seconds, costs
):
    monkeypatch.setattr(Trial, "seconds", lambda *ways: seconds)
    assert Trial(TINY, hopper).costs(KERNELS["cuda"]["tiled"]) == costs


def test_a_wrong_kernel_is_disabled_alone_and_stays_so(hopper):
    with pytest.warns(DncWarning, match="the tiled kernel is disabled.*wrong result.*8 to 8"):
        tune(hopper, "conv_tiled", "wrong")
    known = timings.known(card.card_of(hopper))
    assert list(known.disabled) == ["tiled"]
    (costs,) = known.costs[timings.layer_of(TINY)].values()
    assert list(costs) == ["patch"]
    assert all(0 < cost < math.inf for cost in costs["patch"])
    assert tuner.unmeasured([TINY], hopper) == []


@pytest.mark.parametrize(
    ("sabotage", "fault"),
    [
        ("crash", r"crashed \(exit status -"),
        ("fault", "crashed .*illegal memory"),
        ("hang", "hung"),
    ],
)
def test_a_kernel_that_dies_takes_only_its_process(hopper, sabotage, fault):
    depthwise = TINY._replace(groups=8)
    store(hopper, depthwise, {1: {"depthwise": (0.5, 0.5)}})
    limit = 2 if sabotage == "hang" else 30
    with pytest.warns(DncWarning, match=f"the depthwise kernel is disabled.*: it {fault}"):
        tune(hopper, "conv_depthwise", sabotage, shapes=[depthwise], seconds=limit)
    assert choose(depthwise, hopper) == COMPOSED
    with warnings.catch_warnings(action="error"):  # no training tries it again
        tune(hopper, "conv_depthwise", sabotage, shapes=[depthwise], again=False)


def test_passing_again_lifts_the_ban(hopper):
    depthwise = TINY._replace(groups=8)
    store(hopper, depthwise, {}, disabled={"depthwise": "hung"})
    assert tune(hopper, shapes=[depthwise]).disabled == {}
