"""Each CPU convolution kernel against torch's convolution in float64."""

from pathlib import Path

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from dnc_ext import AtomConv2d
from dnc_ext.ops.conv import cpu, table
from dnc_ext.ops.conv.kernel import Backward, ConvShape

KERNELS = table.KERNELS["cpu"]
NATIVE = [name for name in KERNELS if name != "composed"]
THREADS = Path("/proc/self/task")


def make_shape(batch, c, n, size, kernel=3, m=9, stride=1, padding=1, dilation=1, groups=1):
    pairs = [
        v if isinstance(v, tuple) else (v, v) for v in (size, kernel, stride, padding, dilation)
    ]
    return ConvShape(batch, c, n, *pairs[:2], m, *pairs[2:], groups, torch.float32)


def check(name, shape, need_x=True, need_atoms=True):
    def draw(*size):
        return torch.randn(size, dtype=shape.dtype)

    x = draw(shape.batch, *shape.size, shape.in_channels)
    atoms = draw(shape.num_atoms, *shape.kernel_size)
    coefficients = draw(shape.out_channels, shape.in_channels // shape.groups, shape.num_atoms)
    bias, grad_y = draw(shape.out_channels), draw(shape.batch, *shape.out_size, shape.out_channels)
    kernel = KERNELS[name]
    y = kernel.forward(x, atoms, coefficients, bias, shape)
    grads = kernel.backward(Backward(grad_y, x, atoms, coefficients, shape, need_x, need_atoms))

    x, atoms = x.double().requires_grad_(), atoms.double().requires_grad_()
    weight = torch.einsum("nck,kij->ncij", coefficients.double(), atoms)
    expected = torch.conv2d(x.permute(0, 3, 1, 2), weight, bias.double(), **shape.options)
    expected = expected.permute(0, 2, 3, 1)
    expected.backward(grad_y.double())
    wanted = expected, x.grad if need_x else None, atoms.grad if need_atoms else None
    tolerance = 1e-12 if shape.dtype == torch.float64 else 3e-5 if "winograd" in name else 1e-5
    for result, reference in zip((y, *grads), wanted, strict=True):
        assert (result is None) == (reference is None)
        if reference is not None:
            bound = tolerance * max(reference.abs().max().item(), 1)
            torch.testing.assert_close(result.double(), reference, rtol=0, atol=bound)


CASES = [
    ("fused", make_shape(3, 33, 35, (9, 11))),
    ("fused", make_shape(5, 16, 300, 8, stride=2, m=12)),
    ("fused", make_shape(1, 64, 64, 2)),
    ("fused", make_shape(2, 40, 72, 15, (2, 5), 7, (2, 1), (3, 0), (2, 3), groups=2)),
    ("fused", make_shape(2, 6, 6, 9, 7, 49, padding=3, groups=6)),
    ("fused", make_shape(2, 19, 21, 6, 1, 2, padding=0)._replace(dtype=torch.float64)),
    ("packed_winograd", make_shape(2, 64, 64, 8)),
    ("packed_winograd", make_shape(7, 80, 144, (17, 19), m=12)),
    ("packed_winograd", make_shape(3, 144, 48, (1, 3), m=4)),
    ("packed_winograd", make_shape(600, 80, 16, 2)),
    ("packed_winograd", make_shape(9, 80, 48, 1, m=1)),
    ("packed_winograd", make_shape(5, 16, 16, 11)),  # one panel, so threads split the tiles
    ("packed_direct", make_shape(3, 33, 35, (9, 11), stride=2)),
    ("packed_direct", make_shape(3, 1, 5, (2, 1), m=1)),
    ("depthwise", make_shape(2, 40, 40, (30, 15), 7, 49, padding=3, groups=40)),
    ("depthwise", make_shape(3, 33, 33, 32, 5, 9, stride=2, padding=2, groups=33)),
    ("depthwise", make_shape(1, 3, 3, (9, 20), (2, 9), 5, (3, 1), (4, 0), (2, 2), groups=3)),
    ("composed", make_shape(2, 6, 4, 7, m=5, stride=2, groups=2)),
]


@pytest.mark.parametrize(("name", "shape"), CASES)
def test_matches_float64(name, shape, threads):
    check(name, shape)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("needs", [(True, False), (False, True)])
def test_one_gradient_alone(name, needs):
    check(name, make_shape(2, 16, 16, 5, groups=16 if name == "depthwise" else 1), *needs)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@settings(max_examples=120)
@given(
    name=st.sampled_from(sorted(NATIVE)),
    batch=st.integers(1, 3),
    channels=pairs(1, 36),
    size=pairs(1, 17),
    m=st.integers(1, 13),
    options=st.tuples(pairs(1, 5), pairs(1, 3), pairs(0, 4), pairs(1, 3), st.integers(1, 3)),
)
def test_random_shapes(name, batch, channels, size, m, options):
    kernel, stride, padding, dilation, groups = options
    c, n = channels
    if name == "packed_winograd":
        shape = make_shape(batch, 16 * (1 + c % 5), 16 * (1 + n % 5), size, m=m)
    else:
        groups = 1 if name == "packed_direct" else groups
        c, n, groups = (c, c, c) if name == "depthwise" else (c * groups, n * groups, groups)
        shape = make_shape(batch, c, n, size, kernel, m, stride, padding, dilation, groups)
    assume(min(shape.out_size) >= 1)
    check(name, shape)


@pytest.mark.parametrize("name", NATIVE)
def test_gradients_repeat_bit_for_bit(name, threads):
    shape = make_shape(40, 32, 32, 9, groups=32 if name == "depthwise" else 1)
    x, grad_y = torch.randn(2, 40, 9, 9, 32)
    weights = torch.randn(9, 3, 3), torch.randn(32, 32 // shape.groups, 9)
    first, *others = (KERNELS[name].backward(Backward(grad_y, x, *weights, shape)) for _ in "abc")
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


@pytest.mark.skipif(not THREADS.is_dir(), reason="needs Linux")
@pytest.mark.parametrize("threads", [5], indirect=True)
@pytest.mark.parametrize("name", NATIVE)
def test_a_small_layer_ends_none_of_torchs_threads(name, threads):
    shape = make_shape(1, 16, 16, 4, groups=16 if name == "depthwise" else 1)
    weights = torch.randn(9, 3, 3), torch.randn(shape.out_channels, 16 // shape.groups, 9)
    x, seen = torch.randn(1, 4, 4, 16), []
    for _ in range(2):
        torch.ones(1 << 18)  # on all the threads
        seen.append(set(THREADS.iterdir()))
        KERNELS[name].forward(x, *weights, None, shape)
    assert seen[1] <= seen[0]


def check_each_kernel():
    """For the builds of other processors."""
    for name, shape in CASES:
        check(name, shape._replace(batch=min(shape.batch, 3)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_lone_layer_is_packed_under_autocast_too(dtype, monkeypatch):
    monkeypatch.setattr(cpu, "has_matrix_unit", lambda: False)
    layer, x = AtomConv2d(32, 48, 3, padding=1), torch.randn(2, 32, 9, 9, requires_grad=True)
    with torch.autocast("cpu", dtype):
        y = layer(x)
    assert (y.dtype, layer.plan) == (dtype, ("packed_winograd", "packed_winograd"))
    expected = torch.conv2d(x.double(), layer.weight.double(), layer.bias.double(), padding=1)
    found, wanted = (
        (out, *torch.autograd.grad(out.double().square().sum(), (x, layer.atoms)))
        for out in (y, expected)
    )
    for ours, theirs in zip(found, wanted, strict=True):
        assert (ours - theirs).norm() < 5e-3 * theirs.norm()
