"""One layer's forward and backward on the CPU, against composing K and calling oneDNN."""

import pytest
import torch
from torch.nn import functional as F
from torch.profiler import ProfilerActivity, profile

from dnc_ext import atom_conv2d

BATCH = 16


def composed(x, atoms, coefficients, stride, padding, groups):
    kernel = (coefficients @ atoms.flatten(1)).unflatten(2, atoms.shape[1:])
    return F.conv2d(x, kernel, None, stride, padding, 1, groups)


def two_step(x, atoms, coefficients, stride, padding, groups):
    """The paper's form: every atom on every channel, then a 1×1 mix."""
    channels = x.shape[1]
    filtered = F.conv2d(
        x, atoms.repeat(channels, 1, 1)[:, None], None, stride, padding, 1, channels
    )
    return F.conv2d(filtered, coefficients.flatten(1)[..., None, None], groups=groups)


def ours(algorithm):
    def run(x, atoms, coefficients, stride, padding, groups):
        return atom_conv2d(
            x, atoms, coefficients, None, stride, padding, 1, groups, algorithm=algorithm
        )

    return run


FORMS = {"auto": ours("auto"), "fused": ours("fused"), "composed": composed, "two-step": two_step}


def peak_megabytes(run):
    """The most memory that torch holds during `run`. Our kernels' workspace is not torch's."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item() / 1e6


def race_layer(race, table, forms, ratio, c, n, size, kernel=3, stride=1, groups=1):
    torch.manual_seed(0)
    x = torch.randn(BATCH, c, size, size).to(memory_format=torch.channels_last).requires_grad_()
    atoms = torch.randn(kernel**2, kernel, kernel, requires_grad=True)
    coefficients = torch.randn(n, c // groups, kernel**2)
    arguments = x, atoms, coefficients, stride, kernel // 2, groups
    grad_y = torch.randn_like(composed(*arguments))

    def step(form):
        y = FORMS[form](*arguments)
        return y, *torch.autograd.grad(y, (x, atoms), grad_y)

    runners = {form: lambda form=form: step(form) for form in forms}
    expected = step("composed")
    for form in forms:
        for result, reference in zip(step(form), expected, strict=True):
            assert (result - reference).abs().max() < 1e-4 * reference.abs().max(), form
    notes = {form: f"peak {peak_megabytes(run):.0f} MB" for form, run in runners.items()}
    case = f"{c}→{n} at {size}²"
    race(table, case, runners, ours="auto", peer="composed", ratio=ratio, notes=notes)


@pytest.mark.parametrize(("channels", "size"), [(64, 56), (128, 28), (256, 14), (512, 7)])
def test_resnet18_layer(race, channels, size):
    race_layer(race, "CPU 3×3, forward + backward", FORMS, 1.3, channels, channels, size)


@pytest.mark.parametrize(("channels", "size"), [(64, 56), (128, 28), (256, 14)])
def test_resnet18_strided_layer(race, channels, size):
    table, forms = "CPU 3×3 stride 2, forward + backward", ["auto", "fused", "composed"]
    race_layer(race, table, forms, None, channels, 2 * channels, size, stride=2)


@pytest.mark.parametrize(("channels", "size"), [(96, 56), (192, 28), (384, 14), (768, 7)])
def test_convnext_depthwise_layer(race, channels, size):
    table, forms = "CPU 7×7 depthwise, forward + backward", ["auto", "composed"]
    race_layer(race, table, forms, 3, channels, channels, size, kernel=7, groups=channels)


@pytest.mark.parametrize(
    ("channels", "size", "kernel", "stride"), [(72, 56, 3, 1), (240, 28, 3, 2), (672, 14, 5, 1)]
)
def test_mobilenet_depthwise_layer(race, channels, size, kernel, stride):
    table, forms = "CPU 3×3 and 5×5 depthwise, forward + backward", ["auto", "composed"]
    race_layer(race, table, forms, None, channels, channels, size, kernel, stride, channels)
