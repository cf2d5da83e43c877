"""A transformer, its atoms and its read-out in a CUDA graph: on a stand-in, and on any real GPU."""

import pytest
import torch

from dnc_ext import prepare
from dnc_ext.data import load_digits
from dnc_ext.layers.fast_path import FastPath
from dnc_ext.models import backbone_of, read_out_of
from tests.layers.test_atom_linear import transformer
from tests.recipes.test_conform import run, state
from tests.training.card import Card

FAMILIES = ["vit_tiny_patch16_224", "transformers"]


@pytest.fixture(params=["stand-in", "cuda"])
def card(request, monkeypatch):
    """The device that the tensors lie on."""
    if request.param == "cuda":
        return "cuda"
    Card(monkeypatch)
    return "cpu"


def adapted(name, device, **options):
    prepare(model := transformer(name).to(device))
    images = load_digits().split(120)[0]
    return model, run(model, images, size=28, precision="auto", **options)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_captured_step_trains_the_atoms_as_eager_steps_do(name, card):
    (model, eager), (twin, graph) = (adapted(name, card, capture=on) for on in (False, True))
    assert (eager.captured, graph.captured, graph.precision) == (False, True, "bfloat16")
    assert graph.losses == pytest.approx(eager.losses, rel=0.02)
    found, expected = (
        torch.stack(
            [t.flatten(1).cpu() - torch.eye(64) for k, t in state(m).items() if "atoms" in k]
        )
        for m in (twin, model)
    )
    assert expected.flatten(1).any(1).all()
    assert (found - expected).norm() < 0.2 * expected.norm()


@torch.no_grad()
def test_the_read_out_replays_in_a_graph(card):
    with torch.enable_grad():
        model, _ = adapted(FAMILIES[0], card, steps=0)
    read_out, fast = read_out_of(model).to(torch.device(card)), FastPath(model, "auto")

    def features(x):
        return read_out(backbone_of(model).describe(fast, x, read_out.positions))

    x, other = torch.randn(2, 4, 3, 28, 28, device=card)
    expected, graph = features(other), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        found = features(x)
    x.copy_(other)
    graph.replay()
    assert read_out.positions
    assert (found - expected).norm() < 1e-2 * expected.norm()
