"""One conform step with augmentation: ResNet-18, 128 views, against the composed model."""

import pytest
import timm
import torch

from dnc_ext.adapt import prepare
from dnc_ext.models import input_spec_of
from dnc_ext.recipes.neighbors.recipe import Neighbors
from dnc_ext.training.memory import reusing_memory
from dnc_ext.training.recipe import Settings
from dnc_ext.training.step import Step
from dnc_ext.training.student import Student

IMAGES = 64  # two views of each


def make_step(size, device, algorithm):
    """The composed step runs the plain modules, with our augmentation, loss and optimiser."""
    torch.manual_seed(0)
    model = timm.create_model("resnet18", num_classes=0, zero_init_last=False).eval()
    prepare(model.to(device), algorithm=algorithm)
    pixels = torch.randint(256, (IMAGES, 3, 4, 4), dtype=torch.uint8)
    pixels = torch.nn.functional.interpolate(pixels, size).permute(0, 2, 3, 1).contiguous()
    student = Student(model, pixels, input_spec_of(model, size))
    if algorithm == "composed":
        student.network = model.to(memory_format=torch.channels_last)
    recipe = Neighbors(student, Settings(1, IMAGES, 0, Neighbors.augmentation))
    recipe.anchors = None  # they would be further views
    return Step(recipe)


def gradients(step):
    """One update at the rate 0 that a new step has, so the weights stay as they are."""
    loss = step.update(step.draw(0))
    return loss, torch.cat([parameter.grad.flatten() for parameter in step.parameters])


def check(ours, peer, tolerance):
    peer.recipe.teacher = ours.recipe.teacher
    for found, expected in zip(gradients(ours), gradients(peer), strict=True):
        assert (found - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("size", [64, 224])
def test_cpu_step(race, size):
    # The peer keeps its freed memory too, which a plain training loop does not.
    with reusing_memory():
        ours, peer = (make_step(size, "cpu", algorithm) for algorithm in ("auto", "composed"))
        check(ours, peer, 2e-2)
        race(
            "One conform step on the CPU",
            f"128 views of {size}×{size}",
            {"conform": lambda: ours(0), "composed": lambda: peer(0)},
            ours="conform",
            peer="composed",
            ratio=1.5,
            rounds=7 if size == 64 else 3,
        )


def captured_step(size, algorithm, compiled=False):
    """The step in a CUDA graph, and the most memory that it took, weights and images included."""
    others = torch.cuda.memory_allocated()
    step = make_step(size, "cuda", algorithm)
    if compiled:
        step.student.network = torch.compile(step.student.model)
    gradients(step)  # first-use checks and autotuning take memory that no later step does
    torch.cuda.reset_peak_memory_stats()
    assert step.capture()
    return step, f"{(torch.cuda.max_memory_allocated() - others) / 1e9:.2f} GB"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("size", [64, 224])
def test_gpu_step(race, size):
    check(make_step(size, "cuda", "auto"), make_step(size, "cuda", "composed"), 0.25)  # bfloat16
    steps, notes = {}, {}
    steps["conform"], notes["conform"] = captured_step(size, "auto")
    steps["composed"], notes["composed"] = captured_step(size, "composed")
    steps["torch.compile"], notes["torch.compile"] = captured_step(size, "composed", compiled=True)
    notes["conform"] += " (target 1.2 GB)"
    race(
        "One conform step on the GPU, in bfloat16 and a CUDA graph",
        f"128 views of {size}×{size}",
        {name: lambda step=step: [step(n) for n in range(20)] for name, step in steps.items()},
        ours="conform",
        peer="composed",
        limit=7e-3,
        calls=20,
        notes=notes,
    )
