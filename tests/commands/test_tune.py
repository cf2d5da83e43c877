"""Which layers and batches `dnc tune` and a long training ask the tuner for."""

import json
import logging

import pytest
import torch

from dnc_ext import conform, load_images, prepare
from dnc_ext.models import load_backbone
from dnc_ext.ops.conv import timings, tuner
from dnc_ext.ops.conv.table import recording_shapes
from dnc_ext.training import kernel_timing as self_tuning
from tests import simulator


@pytest.fixture
def asked(monkeypatch):
    """The shapes that reach a stand-in tuner, on a simulated card. `tiled` wins forward."""

    def tune(wanted, device, **options):
        shapes.extend(wanted)
        found = timings.Timings()
        for shape in wanted:
            found.add(timings.layer_of(shape), shape.batch, {"tiled": (0.5, 2.0)})
        return found

    shapes = []
    simulator.install(monkeypatch, "hopper")
    monkeypatch.setattr(tuner, "tune", tune)
    return shapes


def train(weights, data):
    prepare(model := load_backbone(weights))
    conform(model, load_images(data).split(4)[0], "simclr", steps=1, size=8, batch_size=2)


def test_tune_covers_the_batches_of_a_training(dnc, asked, weights, data):
    ending = dnc("tune", "--model", weights, "--size", 8, "--batch-size", 2, "--json")
    assert set(json.loads(ending.out)["winners"].values()) == {
        "tiled 2.00× forward, cuDNN backward"
    }
    with recording_shapes() as used:
        train(weights, data)
    in_a_step = {shape for shape in used if shape.batch == 4}
    assert in_a_step
    assert in_a_step <= set(asked)


@pytest.mark.parametrize("long", [False, True])
def test_only_a_long_training_tunes_by_itself(asked, weights, data, monkeypatch, caplog, long):
    monkeypatch.setattr(self_tuning, "WORTHWHILE_SECONDS", 0 if long else 1e9)
    with caplog.at_level(logging.INFO, "dnc_ext"):
        train(weights, data)
    assert {shape.batch for shape in asked} == ({4} if long else set())
    assert caplog.text.count("`dnc tune --size 8`") == (not long)


def test_a_cpu_needs_no_tuning(dnc, weights):
    assert "only a CUDA GPU" in dnc("tune", "--model", weights, "--device", "cpu").refusal


def test_a_method_without_atoms_has_nothing_to_tune(dnc, asked, weights):
    assert "nothing to tune" in dnc("tune", "--model", weights, "--size=8", "--method=norm").refusal


@pytest.mark.gpu
def test_on_a_card(dnc, weights, monkeypatch, tmp_path):
    monkeypatch.setattr(timings, "tuned_path", lambda gpu: tmp_path / "timings.json")
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("the convolution kernels need compute capability 8.0")
    result = json.loads(dnc("tune", "--model", weights, "--size", 32, "--json").out)
    assert result["disabled"] == {}
    assert timings.read(tmp_path / "timings.json").costs
    timings.forget()
