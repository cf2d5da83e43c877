"""One training step on a GPU, with augmentation: ResNet-18, 128 views, bfloat16, a CUDA graph."""

import pytest
import timm
import torch
from torch import nn

from dnc_ext.adapt import prepare
from dnc_ext.models import input_spec_of
from dnc_ext.recipes.neighbors.recipe import Neighbors
from dnc_ext.training.recipe import Settings
from dnc_ext.training.step import Step
from dnc_ext.training.student import Student

IMAGES, STEPS = 64, 20  # two views of each
GIGABYTES = 1.2

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Stock(nn.Module):
    """The plain modules under autocast. Frozen convolutions are cast once, not in every step."""

    precision = "bfloat16"

    def __init__(self, model, compiled):
        super().__init__()
        for module in model.to(memory_format=torch.channels_last).modules():
            if type(module) is nn.Conv2d:
                module.bfloat16()
        self.model = torch.compile(model, dynamic=False) if compiled else model

    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False):
            return self.model(x)


def make_step(size, method="atoms", stock=False, compiled=False, device="cuda"):
    """A stock step still has our augmentation, loss and optimiser."""
    torch.manual_seed(0)
    model = timm.create_model("resnet18", num_classes=0, zero_init_last=False).eval().to(device)
    prepare(model, method, algorithm="composed" if stock else "auto")
    pixels = torch.randint(256, (IMAGES, 3, 4, 4), dtype=torch.uint8)
    pixels = nn.functional.interpolate(pixels, size).permute(0, 2, 3, 1).contiguous()
    student = Student(model, pixels, input_spec_of(model, size))
    recipe = Neighbors(student, Settings(1, IMAGES, 0, Neighbors.augmentation))
    if stock:
        student.network = Stock(model, compiled)
    return Step(recipe)


def passes(step):
    """The features, and a gradient. The loss would magnify a random model's rounding."""
    features = step.student.features(step.recipe.views(step.draw(0)))
    gradients = torch.autograd.grad(features.square().mean(), step.parameters)
    return features.detach(), torch.cat([gradient.flatten() for gradient in gradients])


def check(ours, plain):
    plain.recipe.restore(ours.recipe.state())  # which draws the batch
    for found, expected in zip(passes(ours), passes(plain), strict=True):
        assert (found - expected).norm() <= 0.05 * expected.norm()  # bfloat16's rounding


def captured(*arguments, **options):
    """The step in a CUDA graph, and the most gigabytes that it took, with weights and images."""
    others = torch.cuda.memory_allocated()
    step = make_step(*arguments, **options)
    step(0)  # cuDNN's autotuning takes memory that no later step does
    torch.cuda.reset_peak_memory_stats()
    assert step.capture()
    return step, (torch.cuda.max_memory_allocated() - others) / 1e9


@pytest.mark.parametrize("size", [224, 64])
def test_step(race, monkeypatch, size):
    check(make_step(size), make_step(size, stock=True))
    steps = {"ours": captured(size)}  # with torch's defaults, as `conform` runs
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    steps["atoms, stock"] = captured(size, stock=True)
    steps["norm, stock"] = captured(size, "norm", stock=True)
    if size == 224:
        steps["norm, torch.compile"] = captured(size, "norm", stock=True, compiled=True)
    race(
        f"One step of 128 views on the GPU, at size {size}",
        "ResNet-18",
        {name: lambda s=step: [s(n) for n in range(STEPS)] for name, (step, _) in steps.items()},
        ours="ours",
        peer=list(steps)[-1],
        ratio=1 if size == 224 else None,
        limit=7e-3 if size == 224 else None,
        calls=STEPS,
        notes={name: f"{gigabytes:.2f} GB" for name, (_, gigabytes) in steps.items()},
    )
    assert steps["ours"][1] <= GIGABYTES
