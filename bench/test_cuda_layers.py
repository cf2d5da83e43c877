"""Single layers on a GPU against cuDNN, in bf16. The targets are for an H100 or H200."""

import pytest
import torch

from bench.cuda_layers import MODELS, algorithm, label, layers_of, paper
from dnc_ext.ops.conv.table import make_plan
from dnc_ext.ops.conv.trial import Trial

RESNET = [shape for shape in layers_of("resnet18") if shape.stride == (1, 1)]


@pytest.fixture
def gpu(monkeypatch):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    return torch.device("cuda", torch.cuda.current_device())


def race_auto(race, table, shape, gpu, *, peer="cuDNN", **targets):
    """Both passes of `auto` and of the peer, each checked against float64 first."""
    trial = Trial(shape, gpu)
    ways = {"auto": algorithm("auto"), peer: algorithm("composed") if peer == "cuDNN" else paper}
    notes = {name: f"dD error {trial.errors(way)[-1]:.1e}" for name, way in ways.items()}
    notes["auto"] += ", " + " + ".join(make_plan("auto", shape, gpu))
    runners = {name: trial.runner(way) for name, way in ways.items()}
    options = {**targets, "rounds": 9, "calls": trial.calls, "notes": notes}
    race(table, label(shape), runners, ours="auto", peer=peer, **options)


@pytest.mark.parametrize("shape", RESNET, ids=label)
def test_forward_and_backward(race, gpu, shape):
    race_auto(race, "ResNet-18's layers on the GPU, both passes", shape, gpu, ratio=1.4)


@pytest.mark.parametrize("shape", RESNET, ids=label)
def test_against_the_papers_form(race, gpu, shape):
    race_auto(race, "The same against the paper's form", shape, gpu, peer="paper", ratio=20)


@pytest.mark.parametrize("shape", layers_of("convnext_tiny"), ids=label)
def test_depthwise(race, gpu, shape):
    race_auto(race, "7×7 depthwise layers on the GPU, both passes", shape, gpu, ratio=3)


@pytest.mark.parametrize("batch", [48, 100])  # between the batches that the tuner times
@pytest.mark.parametrize("shape", layers_of(*MODELS), ids=label)
def test_auto_is_never_slower(race, gpu, shape, batch):
    race_auto(race, "Every layer on the GPU", shape._replace(batch=batch), gpu, each=1 / 1.05)
