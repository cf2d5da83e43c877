"""The packed convolution against torch's operations in float64."""

import dataclasses
import os
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from dnc_ext.ops import build, native
from dnc_ext.ops.build import targets
from dnc_ext.ops.conv import table
from dnc_ext.ops.conv.kernel import ConvShape
from dnc_ext.ops.norm import Norm, rows
from dnc_ext.ops.packed import FilterCache, Form, Layer, operators, packed_conv
from dnc_ext.ops.packed.form import DIRECT, WINOGRAD
from dnc_ext.ops.precision import PRODUCTS
from tests.ops import test_conv_cpu, test_tokens

# Of the largest value. Narrow products also leave a bfloat16 trace, which some gradients read.
TOLERANCE = {"float32": 1e-5, "bfloat16": 3e-2, "int16": 2e-3}
TRACE_TOLERANCE = 1e-2
PLAIN = (3, 3, 1, 1, 1, 1, 1, 1)


def assert_near(found, expected, tolerance):
    bound = tolerance * expected.abs().max().item()
    torch.testing.assert_close(found.double(), expected.double(), rtol=0, atol=bound)


def form_for(x_shape, n, precision, options=PLAIN, m=0):
    batch, c, *size = x_shape
    kernel, *steps = (tuple(options[i : i + 2]) for i in (0, 2, 4, 6))
    shape = ConvShape(batch, c, n, tuple(size), kernel, m, *steps, 1, torch.float32)
    fits = table.KERNELS["cpu"][WINOGRAD].refusal(shape, None) is None
    return Form(shape, WINOGRAD if fits else DIRECT, PRODUCTS.index(precision))


def layer_for(x, weight, precision, options=PLAIN, **more):
    m = weight.shape[2] if weight.ndim == 3 else 0
    return Layer(form_for(x.shape, len(weight), precision, options, m), FilterCache(), **more)


def check(precision, batch, c, n, size, options=PLAIN, m=None, ending="norm+residual+relu"):
    x = torch.randn(batch, c, *size)
    atoms = torch.randn(m, *options[:2]) / m**0.5 if m else None
    weight = torch.randn(n, c, *([m] if m else options[:2])) / (c * options[0] * options[1]) ** 0.5
    activation = next((name for name in ("relu", "gelu") if name in ending), None)
    layer = layer_for(x, weight, precision, options, activation=activation)
    shape = batch, n, *layer.form.shape.out_size
    bias, scale, shift, mean = torch.randn(4, n)
    scale[0] = 0  # as in a fresh residual block
    residual, variance = torch.randn(shape), torch.rand(n) + 0.5
    leaves = {"x": x, "filters": atoms if m else weight, "bias": bias}
    leaves |= {"scale": scale, "shift": shift} if "norm" in ending else {}
    leaves |= {"residual": residual} if "residual" in ending else {}
    for leaf in leaves.values():
        leaf.requires_grad_()
    norm = Norm(scale, shift, mean, variance, 1e-3) if "norm" in ending else None
    inputs = x, weight, atoms, bias, norm, leaves.get("residual"), layer
    y, alias = packed_conv(*inputs)
    with torch.no_grad():
        assert packed_conv(*inputs)[0].equal(y)

    kernel = torch.einsum("nck,kij->ncij", weight.double(), atoms.double()) if m else weight
    geometry = options[2:4], options[4:6], options[6:8]
    expected = F.conv2d(x.double(), kernel.double(), bias.double(), *geometry)
    if norm:
        vectors = (v.double() for v in (mean, variance, scale, shift))
        expected = F.batch_norm(expected, *vectors, eps=1e-3)
    expected = expected + residual if "residual" in ending else expected
    assert_near(
        y, getattr(F, activation)(expected) if activation else expected, TOLERANCE[precision]
    )
    if activation:  # rounding may move a value across ReLU's corner
        expected = F.gelu(expected) if activation == "gelu" else expected * (y > 0)

    grads = torch.randn(2, *shape)
    found = torch.autograd.grad((y, alias), leaves.values(), tuple(grads))
    wanted = torch.autograd.grad(expected, leaves.values(), grads.double().sum(0))
    for name, ours, theirs in zip(leaves, found, wanted, strict=True):
        traced = layer.form.narrow and (name == "scale" or activation == "gelu")
        assert_near(ours, theirs, 2 * TOLERANCE[precision] + traced * TRACE_TOLERANCE)


CASES = [
    (2, 64, 64, (8, 8), PLAIN, 9),
    (7, 48, 80, (17, 19), PLAIN, 12),
    (1, 528, 16, (3, 5), PLAIN, None, "norm"),
    (130, 16, 144, (2, 2), PLAIN, 4, "norm+relu"),
    (3, 32, 48, (1, 2), PLAIN, None, "relu"),
    (9, 80, 144, (1, 1), PLAIN, 9, ""),
    (3, 70, 33, (9, 6), PLAIN, 9),
    (3, 64, 136, (9, 8), (3, 3, 2, 2, 1, 1, 1, 1), 9),
    (3, 32, 24, (7, 8), (1, 1, 2, 2, 0, 0, 1, 1), None, "norm"),
    (1, 96, 300, (211, 1), (1, 1, 1, 1, 0, 0, 1, 1), None, "gelu"),
    (2, 9, 11, (15, 14), (2, 5, 3, 2, 3, 0, 2, 3), 7),
]


@pytest.mark.parametrize("precision", TOLERANCE)
def test_matches_float64(precision, threads):
    for case in CASES:
        check(precision, *case)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@settings(max_examples=60)
@given(
    precision=st.sampled_from(list(TOLERANCE)),
    channels=pairs(4, 40),
    size=pairs(1, 13),
    options=st.none() | st.tuples(pairs(1, 4), pairs(1, 3), pairs(0, 3), pairs(1, 2)),
)
def test_random_shapes(precision, channels, size, options):
    if options is None:
        channels = [16 * (1 + c % 4) for c in channels]
    options = sum(options, ()) if options else PLAIN
    assume(
        min(form_for((3, channels[0], *size), channels[1], precision, options).shape.out_size) >= 1
    )
    check(precision, 3, *channels, size, options)


def check_coarse(batch, c, n, size, options=PLAIN, *_):
    """Filters with a mean, and gradients of any size, try the offsets and the units."""
    x = torch.randn(batch, c, *size, requires_grad=True)
    weight = torch.randn(n, c, *options[:2]) + 0.5
    y = convolve(x, weight, "int16", options, coarse=True)
    expected = F.conv2d(x.double(), weight.double(), None, options[2:4], options[4:6], options[6:])
    grad = torch.randn_like(y) * 10.0 ** torch.randint(-9, 9, (batch, 1, 1, 1))
    found, wanted = (torch.autograd.grad(out, x, grad)[0].flatten(1) for out in (y, expected))
    errors = (found - wanted).norm(dim=1) / wanted.norm(dim=1)
    assert 1e-3 < errors.max() < (0.08 if options == PLAIN else 0.03)


def test_8_bit_gradients_are_within_a_few_percent(threads):
    for case in CASES:
        check_coarse(*case)


@pytest.mark.parametrize("value", [0.0, torch.nan, torch.inf])
def test_8_bit_gradients_keep_zeros_and_what_is_not_finite(value):
    x, grad = torch.randn(2, 16, 4, 4, requires_grad=True), torch.zeros(2, 32, 4, 4)
    grad[0, 5, 1, 1] = value
    y = convolve(x, torch.randn(32, 16, 3, 3), "int16", coarse=True)
    (found,) = torch.autograd.grad(y, x, grad)
    assert found[1].abs().max() < 1e-20
    assert found[0, :, :3, :3].isfinite().any() == (value == 0)


@pytest.mark.parametrize(("batch", "size"), [(3, (9, 7)), (1, (2, 2)), (150, (4, 4))])
def test_the_atoms_gradient_from_bfloat16_products(batch, size):
    x, grad = torch.randn(batch, 48, *size), torch.randn(batch, 80, *size)
    atoms, weight, found = torch.randn(7, 3, 3), torch.randn(80, 48, 7), torch.empty(7, 3, 3)
    maps = {"x": rows(x), "grad_y": rows(grad), "grad_x": None, "grad_atoms": found}
    steps = dict.fromkeys(("stride", "padding", "dilation"), (1, 1))
    native.launch(
        "winograd_gradient",
        narrow=True,
        **maps,
        atoms=atoms,
        coefficients=weight,
        **steps,
        groups=1,
    )
    kernel = torch.nn.grad.conv2d_weight(x.double(), (80, 48, 3, 3), grad.double(), padding=1)
    assert_near(found, torch.einsum("nck,ncij->kij", weight.double(), kernel), 3e-2)


def check_each_product():
    test_tokens.check_each_product()
    check_coarse(2, 48, 80, (5, 6))
    check_coarse(2, 20, 37, (5, 6), (3, 3, 2, 2, 1, 1, 1, 1))
    for precision in TOLERANCE:
        check(precision, 2, 48, 80, (5, 6))
        check(precision, 10, 16, 16, (2, 2))
        check(precision, 2, 20, 37, (5, 6), (3, 3, 2, 2, 1, 1, 1, 1), None, "gelu")


@pytest.mark.parametrize("isa", ["portable", "avx2", "avx512_bf16"])
def test_other_processors(isa, monkeypatch):
    """With AVX-512, the bfloat16 kernels run as they are built, but for their one instruction,
    and the integer ones without VNNI. Without it, only their tiling does."""
    here = targets.cpu_isa()
    if isa == here or (isa == "avx2" and here == "portable"):
        pytest.skip("the other tests run it" if isa == here else "needs AVX2")
    flags = ()
    if isa == "avx512_bf16" and here.startswith("avx512") and "CXX" not in os.environ:
        model = Path(__file__).with_name("vdpbf16ps.h")
        flags = "-mno-avx512vnni", "-ffixed-xmm30", "-ffixed-xmm31", "-include", str(model)
    elif isa == "avx512_bf16":
        isa, flags = "portable", ("-DDNC_VECTOR_BYTES=64", "-Wno-psabi")
    target = targets.cpu_target(isa)
    target = dataclasses.replace(
        target,
        sources=tuple(s for s in target.sources if s.stem not in ("augment", "lasso", "probe")),
        compile=(*target.compile, "-O0", *flags),
    )
    monkeypatch.setitem(native.found.libraries, "cpu", build.import_library(build.build(target)))
    check_each_product()
    test_conv_cpu.check_each_kernel()


def convolve(x, weight, precision, options=PLAIN, **more):
    layer = layer_for(x, weight, precision, options, **more)
    return packed_conv(x, weight, None, None, None, None, layer)[0]


@pytest.mark.parametrize("size", [1e-12, 1.0, 1e12])
def test_integer_sums_cannot_overflow(size):
    """Equal values reach the bound on a sum, and a lone value that on an operand."""
    x, weight = torch.full((2, 8192, 1, 1), size), torch.ones(16, 8192, 1, 1)
    x[1, 1:] = weight[1, 1:] = 0
    expected = F.conv2d(x.double(), weight.double())
    found = convolve(x, weight, "int16", (1, 1, 1, 1, 0, 0, 1, 1))
    torch.testing.assert_close(found.double(), expected, rtol=3e-3, atol=0)


def test_int16_rounds_less_than_autocast_even_beside_a_loud_image():
    x, weight = torch.randn(2, 256, 8, 8).relu(), torch.randn(64, 256, 3, 3)
    x[1] *= 1e6
    expected = F.conv2d(x[:1].double(), weight.double(), padding=1)
    rounded = F.conv2d(x[:1].bfloat16().double(), weight.bfloat16().double(), padding=1)
    ours = convolve(x, weight, "int16")[:1]
    assert (ours - expected).norm() < 0.5 * (rounded - expected).norm()


@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_what_is_not_finite_spreads_over_its_tile_and_no_further(precision, value):
    x, weight = torch.randn(2, 16, 12, 12), torch.randn(16, 16, 3, 3)
    x[0, 3, 5, 5] = value
    broken = ~convolve(x, weight, precision).isfinite()
    assert broken[0, :, 4:7, 4:7].all()
    broken[0, :, 4:8, 4:8] = False
    assert not broken.any()


def test_gelu_holds_far_into_both_tails():
    x = torch.cat([torch.linspace(-30, 30, 4000), torch.tensor([-1e20, 1e20] * 8)])
    x = x.view(-1, 16, 1, 1).requires_grad_()
    identity = torch.eye(16)[..., None, None]
    y = convolve(x, identity, "float32", (1, 1, 1, 1, 0, 0, 1, 1), activation="gelu")
    expected = F.gelu(x.double())
    torch.testing.assert_close(y.double(), expected, rtol=5e-7, atol=5e-7)
    grads = [torch.autograd.grad(result.sum(), x)[0] for result in (y, expected)]
    torch.testing.assert_close(*grads, rtol=0, atol=1e-6)


def sample(x, grad, count):
    maps = {"x": rows(x), "grad": rows(grad)}
    few = {f"{name}_sample": torch.empty(count + 1, *t.shape[1:]) for name, t in maps.items()}
    native.launch("sample_images", **maps, **few)
    return [part.permute(0, 3, 1, 2) for part in few.values()]


def filter_gradient(x, grad):
    return torch.einsum("icyx,inyx->nc", x.double(), grad.double())


def test_a_sample_estimates_without_bias_and_with_little_noise():
    """As in a network: inputs share a mean, and a few images have most of the gradient."""
    x = torch.randn(40, 5, 15, 15) + 3 * torch.randn(5, 15, 15)
    grad = torch.randn(40, 3, 15, 15) * torch.randn(40, 1, 1, 1).exp()
    exact, orders = filter_gradient(x, grad), [torch.randperm(40) for _ in range(200)]
    ours, plain = (
        torch.stack([filter_gradient(*take(x[order], grad[order])) for order in orders]) - exact
        for take in (partial(sample, count=10), lambda x, g: (x[:10], 4 * g[:10]))
    )
    assert ours.norm() < 0.3 * plain.norm()
    assert ours.mean(0).norm() < 0.25 * ours.norm() / len(ours) ** 0.5


@pytest.mark.parametrize("loud", [0, 3, 4])
def test_a_sample_is_exact_if_it_can_hold_every_image_with_a_gradient(loud):
    x, grad = torch.randn(12, 7, 3, 3), torch.randn(12, 2, 3, 3)
    grad[loud:] = 0
    found = filter_gradient(*sample(x, grad, 4))
    torch.testing.assert_close(found, filter_gradient(x, grad), atol=1e-5, rtol=0)
    grad[7, 0] = torch.nan
    assert filter_gradient(*sample(x, grad, 4))[0].isnan().all()


def test_a_large_input_is_saved_narrow_only_for_an_estimate():
    x, weight = torch.randn(5, 16, 230, 230), torch.randn(16, 16, 9)
    atoms, grads = torch.randn(9, 3, 3, requires_grad=True), []
    for count, dtype in (0, torch.float32), (4, torch.bfloat16):
        layer = layer_for(x, weight, "float32", sample=count)
        y, _ = packed_conv(x, weight, atoms, None, None, None, layer)
        assert y.grad_fn.saved_tensors[1].dtype == dtype
        grads += torch.autograd.grad(y[:2].square().sum(), atoms)
    assert_near(*grads, 1e-3)


def test_any_change_moves_the_fingerprint():
    values = torch.randn(70_003)
    changed = [values, -values, values.roll(1), values.roll(32), values.roll(1 << 15)]
    for at in (0, 33, 1 << 15, 70_002):
        changed.append(values.clone())
        changed[-1].view(torch.int32)[at] ^= 1
    assert len({operators.fingerprint(tensor) for tensor in changed}) == len(changed)
    assert operators.fingerprint(values.clone()) == operators.fingerprint(values)
    square = values[:64].view(8, 8)
    assert FilterCache().key(square, None) != FilterCache().key(square.T, None)
