"""A transformer's kernels against torch's operations in float64."""

from functools import partial
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from dnc_ext.ops.blocks import compose_blocks, compose_on_cpu
from dnc_ext.ops.precision import INT8, PRODUCTS, SMALL_INT8
from dnc_ext.ops.tokens import Chain, LayerNorm, Linear, attention, pack_matrix, token_chain
from dnc_ext.ops.tokens.statistics import token_statistics

TOLERANCE = {"float32": 1e-5, "bfloat16": 3e-2, "int16": 1e-3}  # of the largest value
TRACE_TOLERANCE = 1e-2  # narrow products leave a bfloat16 trace
FUNCTIONS = {
    "gelu": F.gelu,
    "tanh_gelu": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


def assert_near(found, expected, tolerance):
    bound = tolerance * expected.abs().max().item() + 1e-12
    torch.testing.assert_close(found.double(), expected.double(), rtol=0, atol=bound)


def linear(inputs, outputs, precision):
    weight = (torch.randn(outputs, inputs) / inputs**0.5).requires_grad_()
    bias = torch.randn(outputs, requires_grad=True)
    return Linear(outputs, PRODUCTS.index(precision), partial(pack_matrix, weight), weight, bias)


def chain_of(precision, channels, normed=True, **options):
    norm = LayerNorm(*(torch.randn(channels[0], requires_grad=True) for _ in "wb"), 1e-3)
    layers = [linear(c, n, precision) for c, n in pairwise(channels)]
    return Chain(norm if normed else None, *layers, **options)


def reference(x, chain):
    x = x.double()
    if norm := chain.norm:
        x = F.layer_norm(x, x.shape[-1:], norm.weight.double(), norm.bias.double(), norm.eps)
    for layer in chain.layers:
        x = FUNCTIONS[chain.activation](x) if layer is chain.second else x
        x = F.linear(x, layer.weight.double(), layer.bias.double())
    return x


def leaves_of(chain):
    return [*(chain.norm or ())[:2], *(t for layer in chain.layers for t in layer[3:5])]


def check_chain(precision, tokens, channels, normed=True, residual=None, activation="gelu"):
    chain = chain_of(precision, channels, normed, activation=activation)
    x = (torch.randn(tokens, channels[0]) + 1).requires_grad_()
    other = torch.randn(tokens, channels[-1], requires_grad=True)
    added = {"x": x, "other": other, None: None}[residual]
    y, alias = token_chain(x, chain, added)
    with torch.no_grad():
        assert token_chain(x, chain, added)[0].equal(y)
    expected = reference(x, chain) + (0 if added is None else added)
    assert_near(y, expected, TOLERANCE[precision])
    leaves = [x, *leaves_of(chain), *[other] * (residual == "other")]
    grads = torch.randn_like(y), torch.randn_like(x)
    found = torch.autograd.grad((y, alias), leaves, grads)
    wanted = torch.autograd.grad((expected, x.double()), leaves, [g.double() for g in grads])
    traced = precision != "float32" and chain.second is not None
    for ours, theirs in zip(found, wanted, strict=True):
        assert_near(ours, theirs, 2 * TOLERANCE[precision] + traced * TRACE_TOLERANCE)


CHAINS = [
    (1, (32, 32), False),
    (197, (96, 288)),
    (601, (544, 64), False, "other"),
    (83, (64, 1056, 64), True, "x"),
    (7, (544, 96, 544), True, "other", "tanh_gelu"),
    (100, (32, 544, 32), False, "x", "quick_gelu"),
]


@pytest.mark.parametrize("precision", TOLERANCE)
def test_a_chain_matches_float64(precision, threads):
    for case in CHAINS:
        check_chain(precision, *case)


def check_attention(precision, images, tokens, heads, width, scale=None):
    qkv = torch.randn(images, tokens, 3, heads, width, requires_grad=True)
    y = attention(qkv, scale or width**-0.5, PRODUCTS.index(precision))
    parts = qkv.double().permute(2, 0, 3, 1, 4)
    expected = F.scaled_dot_product_attention(*parts, scale=scale).transpose(1, 2).flatten(2)
    grad = torch.randn_like(y)
    tolerance = TOLERANCE[precision] * (8 if scale else 1)
    assert_near(y, expected, tolerance)
    assert_near(*(torch.autograd.grad(out, qkv, grad)[0] for out in (y, expected)), 2 * tolerance)


@pytest.mark.parametrize("precision", TOLERANCE)
def test_attention_matches_float64(precision, threads):
    for case in (
        (2, 82, 2, 64),
        (1, 257, 1, 72),
        (1, 530, 1, 16),
        (3, 1, 2, 8),
        (1, 40, 1, 104, 2.0),
    ):
        check_attention(precision, *case)


@given(st.sampled_from(list(TOLERANCE)), st.integers(1, 130), st.integers(3, 40))
def test_random_shapes(precision, tokens, width):
    check_attention(precision, 2, tokens, 2, width)
    check_chain(precision, tokens, (32 * (1 + width % 3), 32 * width, 64))


def check_bytes(channels):
    """One channel is a hundred times as large as the others, and has little weight."""
    chain = chain_of("int8", channels, normed=False)
    x = torch.randn(50, channels[0])
    with torch.no_grad():
        x[:, 3] *= 100
        chain.first.weight[:, 3] /= 100
        found, expected = token_chain(x, chain)[0], reference(x, chain)
    return (found - expected).norm() / expected.norm()


@pytest.mark.parametrize("channels", [(384, 96), (128, 576, 32), (1056, 64)])
def test_8_bits_bear_a_huge_channel(channels, threads):
    assert 1e-3 < check_bytes(channels) < 0.06  # without the rotation, 0.15 and more


def check_rough_gradients(product, channels, bound):
    """Gradients of any size. Some lie along a column of the weight, and so fill the sums."""
    chain, x = chain_of("int16", channels, backward=product), torch.randn(70, channels[0])
    grad = torch.randn(70, channels[-1])
    grad[:8] = chain.layers[-1].weight.detach().T[:8] * torch.tensor([1, -1] * 4)[:, None]
    grad *= 10.0 ** torch.randint(-6, 6, (70, 1))
    leaves = x.requires_grad_(), chain.first.weight
    found, wanted = (
        torch.autograd.grad(y, leaves, grad)
        for y in (token_chain(x, chain)[0], reference(x, chain))
    )
    errors = (found[0] - wanted[0]).norm(dim=1) / wanted[0].norm(dim=1)
    assert 1e-3 < errors.max() < bound
    assert (found[1] - wanted[1]).norm() < bound * wanted[1].norm()


@pytest.mark.parametrize("channels", [(64, 32), (96, 1536), (384, 576, 384)])
@pytest.mark.parametrize(("product", "bound"), [(INT8, 0.025), (SMALL_INT8, 0.07)])
def test_8_bit_gradients_are_within_a_few_percent(product, bound, channels, threads):
    check_rough_gradients(product, channels, bound)


def check_each_product():
    check_rough_gradients(SMALL_INT8, (64, 576, 64), 0.07)
    assert check_bytes((128, 576, 32)) < 0.06
    for precision in TOLERANCE:
        check_chain(precision, 19, (64, 544, 64), True, "x")
        check_attention(precision, 1, 101, 2, 24)
    test_composing_and_its_gradient(8)


@pytest.mark.parametrize("precision", TOLERANCE)
def test_what_is_not_finite_stays_in_its_image(precision):
    qkv = torch.randn(2, 9, 3, 1, 32)
    qkv[0, 4, 1, 0, 7] = torch.nan  # a key
    mixed = attention(qkv, 0.2, PRODUCTS.index(precision))
    for y in mixed, token_chain(mixed, chain_of(precision, (32, 64, 32)))[0]:
        assert y[0].isnan().all()
        assert y[1].isfinite().all()


@pytest.mark.parametrize("backward", [None, INT8, SMALL_INT8])
def test_a_sample_of_the_tokens_estimates_without_bias_and_with_little_noise(backward):
    """As in a network: tokens share a mean, and a few have most of the gradient."""
    chain = chain_of("int16", (32, 64, 32), share=0.25, backward=backward)
    x, grad = torch.randn(256, 32) + 2 * torch.randn(32), torch.randn(256, 32)
    grad *= torch.randn(256, 1).exp()
    weights = [layer.weight for layer in chain.layers]

    def gradient(y, grad):
        return torch.cat([g.flatten() for g in torch.autograd.grad(y, weights, grad)])

    exact, orders = gradient(reference(x, chain), grad), [torch.randperm(256) for _ in range(64)]
    ours = torch.stack([gradient(token_chain(x[o], chain)[0], grad[o]) - exact for o in orders])
    plain = torch.stack(
        [gradient(reference(x[o[:64]], chain), 4 * grad[o[:64]]) - exact for o in orders]
    )
    assert 0.01 * plain.norm() < ours.norm() < 0.3 * plain.norm()
    assert ours.mean(0).norm() < 0.3 * ours.norm() / len(ours) ** 0.5


@pytest.mark.parametrize("side", [1, 3, 8, 11])
def test_composing_and_its_gradient(side):
    atoms = torch.randn(side**2, side, side, requires_grad=True)
    coefficients = torch.randn(5, 13, side**2)
    found = compose_on_cpu(atoms, coefficients)
    expected, grad = compose_blocks(atoms.double(), coefficients.double()), torch.randn_like(found)
    assert_near(found, expected, 1e-5)
    assert_near(*(torch.autograd.grad(out, atoms, grad)[0] for out in (found, expected)), 1e-5)


@pytest.mark.parametrize("channels", [24, 96])
def test_statistics(channels, threads):
    tokens = torch.randn(4, 21, channels) * torch.rand(4, 21, 1) + 3
    plain = F.layer_norm(tokens.double(), (channels,))
    expected = plain[:, 0], plain[:, 5:].mean(1), plain[:, 5:].std(1, correction=0)
    assert_near(torch.stack(token_statistics(tokens, 5)), torch.stack(expected), 1e-4)
