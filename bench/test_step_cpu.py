"""A training step on the CPU, against stock torch training the normalisation alone."""

import copy

import pytest
import torch
from torch import nn

from bench import peers
from dnc_ext.adapt import prepare
from dnc_ext.layers.fast_path import FastPath
from dnc_ext.models import input_spec_of
from dnc_ext.training import reusing_memory


def norms(model):
    layers = (m for m in model.modules() if isinstance(m, nn.BatchNorm2d | nn.LayerNorm))
    return [parameter for layer in layers for parameter in layer.parameters()]


def stepper(network, x, autocast=False):
    """Forward, backward and Adam, at a rate of 0 so that every round does the same work."""
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(trained, 0.0, fused=True)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, autocast):
            features = network(x)
        features.float().sin().mean().backward()  # a final LayerNorm fixes their length
        optimizer.step()
        return features.detach()

    return step


@pytest.mark.parametrize(
    ("title", "views", "size", "target"),
    [
        ("DINOv2-small", 32, 126, 2),
        ("ResNet-18", 64, 64, 2),
        ("ResNet-18", 16, 224, 2),
        ("ResNet-50", 32, 128, 1.2),
        ("ConvNeXt-Tiny", 32, 128, 1.2),
    ],
)
def test_step(race, title, views, size, target):
    ours = peers.backbone(title, size)
    stock = copy.deepcopy(ours).requires_grad_(False)
    for parameter in norms(stock):
        parameter.requires_grad_()
    prepare(ours)
    x = input_spec_of(ours).normalize(peers.photos(views, size).permute(0, 2, 3, 1).contiguous())
    runners = {"atoms": stepper(FastPath(ours, "auto", estimate=True), x)}
    runners["norm, float32"] = stepper(stock, x)
    found, expected = (run() for run in runners.values())
    assert (found - expected).norm() < 1e-2 * expected.norm()
    found, expected = (torch.cat([p.grad for p in norms(model)]) for model in (ours, stock))
    assert (found - expected).norm() < 0.25 * expected.norm()  # 8-bit products, if any
    assert all(p.grad.any() for key, p in ours.named_parameters() if key.endswith("atoms"))
    if peers.fastest_float() == "bfloat16":
        runners["norm, bfloat16"] = stepper(stock, x, autocast=True)
    options = {"ours": "atoms", "peer": [*runners][1:], "each": target, "rounds": 3}
    with reusing_memory():  # for the peer too, which a plain training loop would not have
        race(f"CPU step, {title}", f"{views} views at {size}", runners, **options)
