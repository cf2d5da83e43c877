"""A training step on the CPU, against stock torch training the normalisation alone."""

import atexit
import copy
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import lru_cache, partial
from multiprocessing import get_context

import pytest
import torch
from torch import nn

from bench.peers import backbone, has_bfloat16
from dnc_ext.adapt import prepare
from dnc_ext.layers.fast_path import FastPath
from dnc_ext.ops.build import targets
from dnc_ext.training import reusing_memory

BATCHES = [(64, 64), (16, 224)]  # views, and their size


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
        features.float().square().mean().backward()
        optimizer.step()
        return features.detach()

    return step


@lru_cache(1)
def steps(name, views, size):
    ours = backbone(name)
    stock = copy.deepcopy(ours).requires_grad_(False)
    for parameter in norms(stock):
        parameter.requires_grad_()
    prepare(ours)
    x = torch.randn(views, 3, size, size).to(memory_format=torch.channels_last)
    runners = {"atoms": stepper(FastPath(ours, "auto", estimate=True), x)}
    runners["norm, float32"] = stepper(stock, x)
    found, expected = (run() for run in runners.values())
    assert (found - expected).norm() < 2e-3 * expected.norm()
    found, expected = (torch.cat([p.grad for p in norms(model)]) for model in (ours, stock))
    assert (found - expected).norm() < 0.1 * expected.norm()  # 8-bit products, if any
    assert all(p.grad.any() for key, p in ours.named_parameters() if key.endswith("atoms"))
    return runners | ({"norm, bfloat16": stepper(stock, x, True)} if has_bfloat16() else {})


def race_step(race, table, views, size, runners, target):
    peers = [name for name in runners if name != "atoms"]
    with reusing_memory():  # for the peer too, which a plain training loop would not have
        race(
            table,
            f"{views} views at {size}",
            runners,
            ours="atoms",
            peer=peers,
            each=target,
            rounds=5,
        )


@pytest.mark.parametrize(("views", "size"), BATCHES)
@pytest.mark.parametrize(
    ("name", "title", "target"),
    [
        ("resnet18", "ResNet-18", 1.5),
        ("resnet50", "ResNet-50", 1.2),
        ("convnext_tiny", "ConvNeXt-Tiny", 1.2),
    ],
)
def test_step(race, name, title, target, views, size):
    race_step(race, f"CPU step, {title}", views, size, steps(name, views, size), target)


def start_worker():
    atexit.register((lasting := ExitStack()).close)
    lasting.enter_context(reusing_memory())


def step_in_worker(views, size, runner):
    assert targets.cpu_isa() == "avx2"
    steps("resnet18", views, size)[runner]()


@pytest.mark.skipif(targets.cpu_isa() == "portable", reason="needs AVX2")
@pytest.mark.parametrize(("views", "size"), BATCHES)
def test_step_held_to_avx2(race, views, size, monkeypatch):
    """In a process of its own, since each library reads its limit once."""
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "avx2")
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    monkeypatch.setenv("MKL_ENABLE_INSTRUCTIONS", "AVX2")
    with ProcessPoolExecutor(1, get_context("spawn"), start_worker) as worker:

        def run(runner):
            worker.submit(step_in_worker, views, size, runner).result()

        runners = {name: partial(run, name) for name in ("atoms", "norm, float32")}
        race_step(race, "CPU step, ResNet-18 held to AVX2", views, size, runners, 1.8)
