import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st

from dnc_ext.ops import native
from dnc_ext.ops.norm import Norm, Window, frozen_norm, frozen_norm_reference
from dnc_ext.ops.stem import can_pool_stem, pooled_stem

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def random_norm(channels, device="cpu", dtype=torch.float32):
    weight, bias, mean = torch.randn(3, channels).to(device, dtype)
    variance = torch.rand(channels).to(device, dtype) + 0.5
    return Norm(weight.requires_grad_(), bias.requires_grad_(), mean, variance, 1e-3)


def random_map(shape, device="cpu", dtype=torch.float32):
    return torch.randn(shape).to(device, dtype, memory_format=torch.channels_last).requires_grad_()


def widened(value):
    if not isinstance(value, torch.Tensor):
        return value
    return value.detach().cpu().double().requires_grad_(value.requires_grad)


def pooled_norm_reference(x, norm, residual=None, relu=False, pool=None):
    y = frozen_norm_reference(x, norm, residual, relu)
    return F.max_pool2d(y, *pool) if pool else y


def pooled_stem_reference(x, kernel, weight, stride, padding, window):
    sign = torch.where(weight < 0, -1, 1)[:, None, None]
    return sign * F.max_pool2d(sign * F.conv2d(x, kernel, None, stride, padding), *window)


def check(x, norm, residual, **options):
    """Values and gradients against float64, with a different gradient for each alias."""
    y, alias = frozen_norm(x, norm, residual, **options)
    wide = widened(x), Norm(*map(widened, norm)), widened(residual)
    expected = pooled_norm_reference(*wide, **options)
    grads = [torch.randn(y.shape).to(y) for _ in range(2)]

    def leaves(x, norm, residual):
        return [t for t in (x, *norm[:2], residual) if t is not None and t.requires_grad]

    found = torch.autograd.grad((y, alias), leaves(x, norm, residual), grads)
    wanted = torch.autograd.grad(expected, leaves(*wide), sum(map(widened, grads)))
    assert y.dtype == x.dtype
    for ours, exact in zip((y, alias, *found), (expected, expected, *wanted), strict=True):
        tolerance = TOLERANCE[x.dtype] * exact.abs().max().item()
        torch.testing.assert_close(widened(ours), exact, atol=tolerance, rtol=0)


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (3, 19, 7, 9), (2, 24, 5, 3), (2, 264, 2, 3)])
@pytest.mark.parametrize(("add", "relu"), [(0, False), (0, True), (1, False), (1, True)])
def test_matches_float64(device, shape, add, relu):
    residual = random_map(shape, device) if add else None
    check(random_map(shape, device), random_norm(shape[1], device), residual, relu=relu)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("channels", [5, 16])
def test_half_maps(device, dtype, channels):
    x, residual = (random_map((2, channels, 9, 8), device, dtype) for _ in range(2))
    norm = random_norm(channels, device)
    if native.backend(device) == "cuda":  # torch rounds before it adds, which moves the ReLU
        check(x, norm, residual, relu=True)
    check(x.detach(), norm, None, relu=True, pool=Window(3, 2, 1))


@pytest.mark.parametrize("window", [Window(3, 2, 1), Window(2, 2, 0), Window(3, 1, 1)])
@pytest.mark.parametrize("channels", [3, 20])
@pytest.mark.parametrize("frozen", [True, False])
def test_pooling(device, window, channels, frozen):
    x = random_map((2, channels, 7, 10), device).requires_grad_(not frozen)
    check(x, random_norm(channels, device), None, relu=True, pool=window)


def test_a_frozen_stem_keeps_only_the_pooled_map(device):
    sizes = []
    x = random_map((2, 8, 12, 12), device).detach()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), lambda _: x):
        frozen_norm(x, random_norm(8, device), relu=True, pool=Window(3, 2, 1))
    assert [size for size in sizes if size > 8] == [x.numel() // 4]


def test_any_layout_and_alignment(device):
    shape = (2, 8, 3, 5)
    shifted = torch.randn(241, device=device)[1:].view(2, 3, 5, 8).permute(0, 3, 1, 2)
    sliced = torch.randn(2, 16, 3, 5, device=device)[:, ::2]
    expanded = torch.randn(1, 8, 1, 1, device=device).expand(shape)
    for x in (shifted, sliced, expanded, torch.randn(shape, device=device)):
        check(x.requires_grad_(), random_norm(8, device), sliced.detach(), relu=True)


def test_a_broadcast_residual_and_frozen_vectors(device):
    x, norm = random_map((2, 4, 3, 3), device), random_norm(4, device)
    check(x, norm, random_map((1, 4, 1, 1), device), relu=True)
    check(x, norm._replace(weight=norm.weight.detach(), bias=norm.bias.detach()), None, relu=True)


@pytest.mark.parametrize("pool", [None, Window(3, 2, 1)])
def test_nan_is_kept(device, pool):
    x, norm = random_map((1, 4, 6, 6), device).detach(), random_norm(4, device)
    x[0, 1, 2, 3] = torch.nan
    y, _ = frozen_norm(x, norm, relu=True, pool=pool)
    assert torch.equal(y.isnan(), pooled_norm_reference(x, norm, relu=True, pool=pool).isnan())


def test_gradcheck_and_double_backward():
    x, residual = (random_map((2, 5, 3, 2), dtype=torch.float64) for _ in range(2))
    norm = random_norm(5, dtype=torch.float64)

    def run(x, residual, weight, bias):
        return frozen_norm(x, norm._replace(weight=weight, bias=bias), residual, relu=True)

    assert torch.autograd.gradcheck(run, (x, residual, *norm[:2]))
    (grad,) = torch.autograd.grad(
        run(x, residual, *norm[:2])[0].square().sum(), x, create_graph=True
    )
    with pytest.raises(RuntimeError, match="once_differentiable"):
        grad.sum().backward()


def test_gradients_do_not_depend_on_threads_or_runs(device):
    x, norm = random_map((4, 8, 15, 15), device), random_norm(8, device)
    before, grads = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            grads.append(torch.autograd.grad(frozen_norm(x, norm)[0], norm[:2], x.detach()))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*grads, atol=0, rtol=0)


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


@given(
    pairs(1, 24),
    pairs(1, 7),
    pairs(1, 3),
    pairs(0, 3),
    st.sampled_from([(1, 1), (3, 19), (4, 40)]),
    st.sampled_from([Window(3, 2, 1), Window(3, 1, 1), Window(1, 2, 0), Window(5, 3, 2)]),
)
def test_pooled_stem_matches_float64(size, kernel_size, stride, padding, channels, window):
    x, kernel = torch.randn(3, channels[0], *size), torch.randn(*channels[::-1], *kernel_size)
    x[2, 0, 0, 0] = torch.nan
    tensors = x, kernel, torch.randn(channels[1])
    assume(can_pool_stem(*tensors, padding, window))
    expected = pooled_stem_reference(*map(widened, tensors), stride, padding, window)
    found = pooled_stem(*tensors, stride, padding, window)
    torch.testing.assert_close(found.double(), expected, atol=1e-4, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("float32", 1e-6), ("bfloat16", 5e-3), ("int16", 1e-3)]
)
@pytest.mark.parametrize(("channels", "side", "stride"), [(3, 7, 2), (1, 3, 1)])
def test_a_tall_stem_at_each_precision(precision, tolerance, channels, side, stride):
    x, kernel = torch.randn(3, channels, 150, 21), torch.randn(40, channels, side, side)
    x[1] = kernel[1] = 1e6  # the longest patch, beside quiet images
    tensors = x, kernel, torch.randn(40)
    options = (stride, stride), (side // 2, side // 2), Window(3, 2, 1)
    expected = pooled_stem_reference(*map(widened, tensors), *options)
    error = pooled_stem(*tensors, *options, precision) - expected
    for part in (0, slice(2, None)), (1, 1):
        assert error[part].norm() < tolerance * expected[part].norm()


def test_a_window_that_does_not_fit_is_torchs_error(device):
    x = random_map((1, 4, 1, 1), device).detach()
    with pytest.raises(RuntimeError, match="too small"):
        frozen_norm(x, random_norm(4, device), pool=Window(2, 2, 0))
