"""The CUDA convolution kernels against float64: in the simulator, and on a GPU if there is one."""

import pytest
import torch
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from dnc_ext import atom_conv2d
from dnc_ext.errors import InputError
from dnc_ext.ops import native
from dnc_ext.ops.conv import cuda
from dnc_ext.ops.conv.kernel import Backward, ConvShape
from tests import simulator

KERNELS = {kernel.name: kernel for kernel in cuda.KERNELS}
DTYPES = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "tf32": torch.float32,
    "float32": torch.float32,
}
# The largest error, as a share of the largest value.
TOLERANCES = {"bfloat16": 8e-3, "float16": 1e-3, "tf32": 1.5e-3, "float32": 4e-6}
WGMMA = ["bfloat16", "float16", "tf32"]

reusing_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def gpu_fixture(simulated_card):
    @pytest.fixture(params=["simulator", "cuda"])
    def gpu(request, monkeypatch):
        # Fresh memory holds NaNs, so that an output or a partial sum left unwritten shows.
        new_empty = torch.Tensor.new_empty

        def poisoned(tensor, *size, **options):
            memory = new_empty(tensor, *size, **options)
            return memory.fill_(torch.nan if memory.is_floating_point() else 255)

        monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
        if request.param == "simulator":
            return simulator.install(monkeypatch, simulated_card)
        if simulated_card == "hopper" and torch.cuda.get_device_capability() != (9, 0):
            pytest.skip("needs a Hopper GPU")
        return torch.device("cuda")

    return gpu


gpu, hopper = gpu_fixture("ampere"), gpu_fixture("hopper")


@pytest.fixture(autouse=True)
def restore_tf32():
    before = torch.backends.cudnn.conv.fp32_precision
    yield
    torch.backends.cudnn.conv.fp32_precision = before


def layer(batch, c, n, size, kernel=3, m=None, stride=1, padding=None, dilation=1, groups=1):
    def pair(value):
        return value if isinstance(value, tuple) else (value, value)

    kernel = pair(kernel)
    padding = (kernel[0] // 2, kernel[1] // 2) if padding is None else padding
    geometry = pair(stride), pair(padding), pair(dilation), groups
    return ConvShape(batch, c, n, pair(size), kernel, m or kernel[0] * kernel[1], *geometry, None)


def depthwise(batch, c, size, kernel, **options):
    return layer(batch, c, c, size, kernel, groups=c, **options)


def at(precision, shape):
    torch.backends.cudnn.conv.fp32_precision = "tf32" if precision == "tf32" else "ieee"
    return shape._replace(dtype=DTYPES[precision])


def tensors(shape, device):
    """dY, x, the atoms, the coefficients and the bias."""
    grad_y = torch.randn(shape.batch, *shape.out_size, shape.out_channels).to(shape.dtype)
    x = torch.randn(shape.batch, *shape.size, shape.in_channels).to(shape.dtype)
    atoms = torch.randn(shape.num_atoms, *shape.kernel_size) / shape.num_atoms**0.5
    mix = torch.randn(shape.out_channels, shape.in_channels // shape.groups, shape.num_atoms) / 8
    return [t.to(device) for t in (grad_y, x, atoms, mix, torch.randn(shape.out_channels))]


def exact(shape, *inputs):
    grad_y, x, atoms, mix, bias = (tensor.cpu().double() for tensor in inputs)
    kernel = torch.einsum("nck,kij->ncij", mix, atoms.requires_grad_())
    y = F.conv2d(x.requires_grad_().permute(0, 3, 1, 2), kernel, bias, **shape.options)
    y = y.permute(0, 2, 3, 1)
    return y.detach(), *torch.autograd.grad(y, (x, atoms), grad_y)


def compute(name, shape, grad_y, x, atoms, mix, bias):
    kernel = KERNELS[name]
    y = kernel.forward(x, atoms, mix, bias, shape)
    return y, *kernel.backward(Backward(grad_y, x, atoms, mix, shape))


def check(name, shape, precision, device):
    shape = at(precision, shape)
    inputs = tensors(shape, device)
    results = zip(compute(name, shape, *inputs), exact(shape, *inputs), strict=True)
    for part, (result, expected) in zip(["y", "dX", "dD"], results, strict=True):
        assert result.dtype == (torch.float32 if part == "dD" else shape.dtype)
        assert result.shape == expected.shape
        error = (result.cpu() - expected).abs().max()
        assert error <= TOLERANCES[precision] * expected.abs().max(), part


def cases(precisions, **shapes):
    """The first shape at every precision, and the others at each in turn."""
    (first, shape), *others = shapes.items()
    runs = [(first, shape, precision) for precision in precisions]
    runs += [(*other, precisions[i % len(precisions)]) for i, other in enumerate(others)]
    params = [pytest.param(shape, p, id=f"{name}-{p}") for name, shape, p in runs]
    return pytest.mark.parametrize(("shape", "precision"), params)


@cases(
    list(DTYPES),
    plain=layer(2, 16, 40, 9),
    several_images_in_a_tile=layer(13, 8, 8, 7),
    several_tiles=layer(1, 8, 8, (31, 30)),
    odd_channels=layer(2, 5, 11, (6, 9)),
    stride_2=layer(1, 8, 16, (31, 34), stride=2),
    odd_channels_16_bit=layer(2, 3, 13, 8, stride=(1, 2)),
    deep=layer(1, 104, 72, 3),
    dilated=layer(1, 4, 4, 30, dilation=(5, 2), padding=4),
    twelve_atoms=layer(2, 8, 8, 5, m=12),
    one_atom=layer(2, 8, 8, 5, m=1),
    non_square=layer(2, 8, 8, (7, 12), kernel=(2, 5), padding=(0, 3)),
    narrow_groups=layer(2, 24, 24, 6, groups=6),
    wide_groups=layer(1, 72, 40, 4, groups=2),
    depthwise=depthwise(1, 12, 8, 5),
    multiplier=layer(2, 6, 18, 5, groups=6),
    stride_past_kernel=layer(1, 4, 4, (40, 70), kernel=2, stride=(3, 40), padding=0),
    padding_past_kernel=layer(1, 4, 4, 2, padding=(1, 45)),
    one_pixel=layer(300, 8, 8, 1),
)
def test_fused(gpu, shape, precision):
    check("fused", shape, precision, gpu)


@pytest.mark.parametrize(("kilobytes", "resident"), [(99, 1), (163, 2), (227, 2)])
def test_fused_launches_as_many_blocks_as_fit_the_card(monkeypatch, kilobytes, resident):
    """An 8.6 card, an A100 and an H100. The driver keeps 1 KB for each block."""
    device = simulator.install(monkeypatch)
    simulator.configure(shared_bytes=kilobytes * 1024)
    check("fused", layer(1, 16, 16, (28, 57), m=2), "bfloat16", device)
    native.launch("specimen_largest_launch", out=(out := torch.zeros(2, dtype=torch.int64)))
    shared_bytes, blocks = out.tolist()
    assert blocks == resident * simulator.CARDS["ampere"]["multiprocessors"]
    assert resident * (shared_bytes + 1024) <= (kilobytes + 1) * 1024


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@reusing_fixtures
@given(st.data())
def test_fused_on_any_shape(gpu, data):
    groups, (c, n) = data.draw(st.integers(1, 3)), data.draw(pairs(1, 6))
    options = {"stride": pairs(1, 3), "padding": pairs(0, 3), "dilation": pairs(1, 3)}
    options |= {"size": pairs(5, 12), "kernel": pairs(1, 4), "m": st.integers(2, 11)}
    shape = layer(
        2, c * groups, n * groups, groups=groups, **data.draw(st.fixed_dictionaries(options))
    )
    assume(min(shape.out_size) > 0)
    check("fused", shape, "float32", gpu)


@cases(
    ["float32", "bfloat16", "float16"],
    convnext=depthwise(2, 40, (9, 15), 7),
    many_strips_for_a_warp=depthwise(19, 33, (3, 16), 3),
    five=depthwise(2, 8, 12, 5, m=6),
    three_by_2=depthwise(2, 8, (12, 17), 3, stride=2),
    five_by_2=depthwise(2, 8, (13, 16), 5, stride=2),
    seven_by_2=depthwise(2, 8, (16, 31), 7, stride=2, m=52),
    one_pixel=depthwise(3, 70, 1, 7),
)
def test_depthwise(gpu, shape, precision):
    check("depthwise", shape, precision, gpu)


@reusing_fixtures
@given(size=pairs(1, 18), kernel=pairs(1, 7), padding=pairs(0, 8), stride=st.integers(1, 2))
def test_depthwise_on_any_shape(gpu, size, kernel, padding, stride):
    shape = depthwise(2, 5, size, kernel, m=4, stride=stride, padding=padding)
    assume(min(shape.out_size) > 0)
    check("depthwise", shape, "float32", gpu)


@cases(
    WGMMA,
    quadrants=layer(2, 40, 72, 14),
    four_images=layer(5, 72, 16, 7),
    channels_in_rounds=layer(3, 136, 8, (9, 13)),
    small_images=layer(9, 72, 8, (2, 5), m=1),
    overlapping_tiles=layer(1, 8, 8, (15, 27), m=4),
    exact_tiles=layer(1, 8, 8, (26, 3), m=12),
    widest_tf32=layer(1, 8, 256, 4, m=3),
    widest=layer(1, 8, 512, 8, m=2),
)
def test_patch(hopper, shape, precision):
    check("patch", shape, precision, hopper)


@cases(
    WGMMA,
    resident_weights=layer(1, 16, 24, (15, 17)),
    two_images_in_a_tile=layer(2, 72, 72, (3, 12), m=12),
    four_images_in_a_tile=layer(4, 8, 8, (14, 10), m=1),
    eight_images_in_a_tile=layer(15, 72, 8, (2, 1)),
    streamed_weights=layer(1, 136, 8, (2, 56)),
    ring_wraps=layer(1, 8, 8, (29, 56), m=2),
    stride_2=layer(1, 16, 24, (29, 31), stride=2),
    stride_2_even=layer(2, 72, 136, (4, 8), stride=2),
    stride_2_narrow=layer(23, 8, 8, 2, stride=2),
    stride_2_tf32=layer(3, 12, 36, (7, 6), stride=2),
)
def test_tiled(hopper, shape, precision):
    check("tiled", shape, precision, hopper)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("tiled", layer(1, 64, 64, 28)),
        ("patch", layer(1, 512, 512, 7)),
        ("depthwise", depthwise(1, 384, 14, 7)),
        ("fused", layer(1, 64, 128, 14, stride=2)),
    ],
)
def test_real_layers_on_a_whole_card(hopper, name, shape):
    if hopper.type == "cuda":
        shape = shape._replace(batch=128)
    else:
        simulator.configure("hopper", multiprocessors=132)
    check(name, shape, "bfloat16", hopper)


EXAMPLES = {
    "fused": layer(3, 8, 8, (9, 30), stride=2),
    "depthwise": depthwise(9, 8, 15, 3),
    "patch": layer(3, 72, 8, 9, m=3),
    "tiled": layer(2, 8, 8, (15, 16)),
}


@pytest.fixture(params=list(KERNELS))
def name(request):
    return request.param


def test_results_are_bit_identical_in_any_order(hopper, name):
    shape = at("bfloat16", EXAMPLES[name])
    inputs = tensors(shape, hopper)
    assert all(map(torch.equal, compute(name, shape, *inputs), compute(name, shape, *inputs)))


def test_either_gradient_alone(hopper, name):
    shape = at("bfloat16", EXAMPLES[name]._replace(batch=1))
    both = Backward(*tensors(shape, hopper)[:4], shape)
    grad_x, grad_atoms = KERNELS[name].backward(both)
    alone = KERNELS[name].backward(both._replace(need_atoms=False))
    torch.testing.assert_close(alone, (grad_x, None))
    alone = KERNELS[name].backward(both._replace(need_x=False))
    torch.testing.assert_close(alone, (None, grad_atoms), rtol=1e-5, atol=1e-4)


def test_a_view_at_an_odd_address_without_bias(hopper, name):
    shape = at("float16", EXAMPLES[name]._replace(batch=1))
    grad_y, x, atoms, mix, bias = tensors(shape, hopper)
    shifted = [F.pad(t.flatten(), (1, 0))[1:].view_as(t) for t in (grad_y, x)]
    results = compute(name, shape, *shifted, atoms, mix, None)
    assert all(map(torch.equal, results, compute(name, shape, grad_y, x, atoms, mix, 0 * bias)))


def test_float32_obeys_torchs_tf32_switch(gpu):
    shape = layer(1, 16, 16, 6)._replace(dtype=torch.float32)
    inputs = tensors(shape, gpu)
    expected = exact(shape, *inputs)[0]
    errors = {}
    for allowed in (True, False):
        torch.backends.cudnn.allow_tf32 = allowed
        y = KERNELS["fused"].forward(*inputs[1:], shape)
        errors[allowed] = (y.cpu() - expected).norm() / expected.norm()
    torch.backends.cudnn.allow_tf32 = True
    assert errors[False] < 1e-6
    assert 1e-4 < errors[True] < 5e-4


@pytest.mark.parametrize(
    ("name", "shape", "precision", "reason"),
    [
        ("depthwise", layer(1, 8, 8, 8), "float32", "depthwise layers"),
        ("depthwise", depthwise(1, 8, 9, 9), "float32", "up to 7×7"),
        ("depthwise", depthwise(1, 8, 9, 3, dilation=2), "float32", "no dilation"),
        ("patch", layer(1, 8, 8, 8, stride=2), "float16", "stride 1"),
        ("patch", layer(1, 8, 520, 8), "float16", "up to 512 channels"),
        ("tiled", layer(1, 8, 12, 8), "float16", "multiples of 8"),
        ("tiled", layer(1, 8, 8, 8, padding=0), "float16", "padding 1"),
        ("tiled", layer(1, 8, 8, (1, 8), stride=2), "float16", "2×2 or more"),
        ("tiled", layer(1, 8, 8, 8), "float32", "TF32"),
    ],
)
def test_refusals_say_why(hopper, name, shape, precision, reason):
    assert reason in KERNELS[name].refusal(at(precision, shape), hopper)


def test_fused_refuses_float64(gpu):
    x, atoms, mix = (torch.ones(s).double().to(gpu) for s in [(1, 2, 4, 4), (1, 3, 3), (2, 2, 1)])
    with pytest.raises(InputError, match=r"not torch\.float64"):
        atom_conv2d(x, atoms, mix, algorithm="fused")


@pytest.mark.parametrize("name", ["patch", "tiled"])
def test_hopper_kernels_refuse_other_cards(monkeypatch, name):
    device = simulator.install(monkeypatch, "ampere")
    with pytest.raises(ValueError, match=r"compute capability 9\.0"):
        check(name, EXAMPLES[name], "bfloat16", device)


@pytest.mark.parametrize(
    ("simulated_card", "size", "entry"),
    [("hopper", 7, "conv_patch"), ("hopper", 4, "conv_fused"), ("ampere", 7, "conv_fused")],
)
def test_fused_uses_wgmma_where_it_suits(monkeypatch, simulated_card, size, entry):
    device = simulator.install(monkeypatch, simulated_card)
    launched, launch = [], native.launch
    monkeypatch.setattr(native, "launch", lambda k, **args: launched.append(k) or launch(k, **args))
    check("fused", layer(1, 8, 8, size, m=2), "bfloat16", device)
    assert launched == [entry, entry]
