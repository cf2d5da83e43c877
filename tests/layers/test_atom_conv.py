"""AtomConv2d and atom_conv2d as a drop-in for nn.Conv2d, on every backend."""

import copy
import pickle

import pytest
import torch
from torch import nn

from dnc_ext import atom_conv2d
from dnc_ext.errors import InputError
from dnc_ext.layers import AtomConv2d
from dnc_ext.ops.conv.autograd import backward_op, forward_op

OPTIONS = [
    {"kernel_size": 3, "padding": 1},
    {"kernel_size": 1, "bias": False},
    {"kernel_size": (2, 5), "stride": (2, 1), "padding": (0, 3)},
    {"kernel_size": 3, "dilation": 2, "groups": 2, "padding": "valid"},
    {"kernel_size": 5, "groups": 16, "padding": "same"},
    {"kernel_size": (4, 3), "padding": "same", "dilation": (1, 2)},
    {"kernel_size": 4, "padding": "same", "padding_mode": "reflect"},
    {"kernel_size": 3, "padding": (1, 2), "padding_mode": "circular"},
    {"kernel_size": 3, "stride": 2, "padding": 2, "padding_mode": "replicate"},
]
FORMATS = [torch.contiguous_format, torch.channels_last]


@pytest.fixture(autouse=True)
def no_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def assert_like_conv(layer, x, tolerance=3e-5, run=None):
    """Outputs and gradients equal those of a float64 nn.Conv2d with the composed weight."""
    exact = copy.deepcopy(layer).double()
    conv = exact.to_conv()
    x64 = x.detach().double().requires_grad_()
    expected = torch.func.functional_call(conv, {"weight": exact.weight}, (x64,))
    x = x.detach().requires_grad_()
    y = (layer if run is None else run)(x)
    grad_y = torch.randn_like(y)
    layer.zero_grad()
    y.backward(grad_y)
    expected.backward(grad_y.double())
    pairs = [(y, expected), (x.grad, x64.grad), (layer.atoms.grad, exact.atoms.grad)]
    if layer.bias is not None:
        pairs.append((layer.bias.grad, conv.bias.grad))
    for result, reference in pairs:
        bound = tolerance * reference.abs().max().item()
        torch.testing.assert_close(result.double(), reference, rtol=0, atol=bound)
    assert layer.coefficients.grad is None
    return y


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("algorithm", ["auto", "fused", "composed"])
@pytest.mark.parametrize("options", OPTIONS)
def test_every_option(options, algorithm, device):
    layer = AtomConv2d(16, 16, **options, device=device, num_atoms=5, algorithm=algorithm)
    assert_like_conv(layer, torch.randn(2, 16, 7, 6, device=device))
    if algorithm != "auto":
        assert layer.plan == (algorithm, algorithm)


@pytest.mark.parametrize("memory_format", FORMATS)
def test_output_has_the_format_of_the_input(memory_format, device):
    layer = AtomConv2d(4, 6, 3, algorithm="fused").to(device, memory_format=memory_format)
    x = torch.randn(2, 4, 5, 5, device=device).to(memory_format=memory_format)
    assert assert_like_conv(layer, x).is_contiguous(memory_format=memory_format)


def test_sliced_expanded_unbatched_and_empty_inputs(device):
    layer = AtomConv2d(4, 6, 3, padding=1, device=device, algorithm="fused")
    x = torch.randn(3, 8, 9, 9, device=device)
    for view in x[:, ::2, 1:, ::2], x[:1, :1].expand(2, 4, 9, 9), x[0, :4]:
        assert_like_conv(layer, view)
    layer.zero_grad()
    y = layer(x[:0, :4])
    y.sum().backward()
    assert y.shape == (0, 6, 9, 9)
    assert not layer.atoms.grad.any()


def test_output_can_be_changed_in_place(device):
    layer = AtomConv2d(4, 4, 3, device=device, algorithm="fused")
    x = torch.randn(2, 4, 5, 5, device=device).to(memory_format=torch.channels_last)
    assert_like_conv(layer, x, run=lambda x: layer(x).mul_(2) / 2)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 3e-2), (torch.float16, 4e-3)])
def test_autocast_and_half_models(dtype, tolerance, device):
    layer = AtomConv2d(8, 8, 3, device=device, algorithm="fused")
    x = torch.randn(2, 8, 6, 6, device=device)
    run = torch.autocast(device.type, dtype)(layer)
    assert assert_like_conv(layer, x, tolerance, run).dtype == dtype
    assert layer.atoms.grad.dtype == torch.float32
    assert assert_like_conv(layer.to(dtype), x.to(dtype), tolerance).dtype == dtype


def test_gradcheck_and_no_silent_second_derivative():
    x, atoms, coefficients, bias = (
        torch.randn(size, dtype=torch.float64, requires_grad=True)
        for size in [(1, 2, 4, 4), (3, 3, 3), (2, 2, 3), (2,)]
    )

    def run(x, atoms, bias):
        return atom_conv2d(x, atoms, coefficients, bias, 2, 1, algorithm="fused")

    assert torch.autograd.gradcheck(run, (x, atoms, bias))
    y = run(x, atoms, bias).square().sum()
    grad_x, none = torch.autograd.grad(y, (x, coefficients), create_graph=True, allow_unused=True)
    assert none is None
    with pytest.raises(RuntimeError, match="no autograd formula"):
        grad_x.sum().backward()


def test_torch_func_gives_each_images_gradient():
    layer, x = AtomConv2d(16, 16, 3, padding=1), torch.randn(3, 16, 4, 4)

    def loss(atoms, image):
        return torch.func.functional_call(layer, {"atoms": atoms}, (image,)).square().mean()

    each = torch.func.vmap(torch.func.grad(loss), (None, 0))
    expected = [torch.autograd.grad(loss(layer.atoms, image), layer.atoms)[0] for image in x]
    torch.testing.assert_close(each(layer.atoms, x), torch.stack(expected))
    layer.algorithm = "fused"
    with pytest.raises(InputError, match=r"under torch\.func"):
        each(layer.atoms, x)


def test_inference_mode(device):
    layer = AtomConv2d(4, 4, 3, device=device, algorithm="fused")
    x = torch.randn(2, 4, 5, 5, device=device)
    with torch.inference_mode():
        y = layer(x)
    assert torch.equal(y, assert_like_conv(layer, x))


def test_only_composing_trains_the_coefficients():
    layer = AtomConv2d(16, 16, 3, padding=1).requires_grad_()
    x = torch.randn(1, 16, 4, 4)
    layer(x).sum().backward()
    assert layer.plan == ("composed", "composed")
    assert layer.coefficients.grad.any()
    layer.algorithm = "fused"
    with pytest.raises(InputError, match="no coefficient gradient"):
        layer(x)


def test_saves_only_the_input_and_its_own_weights(device):
    layer = AtomConv2d(4, 4, 3, padding=1, device=device, algorithm="fused")
    x = torch.randn(2, 4, 5, 5, device=device, requires_grad=True)
    saved = layer(x).grad_fn.saved_tensors
    assert [t.data_ptr() for t in saved] == [t.data_ptr() for t in (x, *layer.parameters())][:3]


@pytest.mark.parametrize("memory_format", FORMATS)
def test_opcheck(memory_format, device):
    x = torch.randn(2, 4, 5, 6, device=device).to(memory_format=memory_format)
    atoms, coefficients, bias, grad_y = (
        torch.randn(size, device=device) for size in [(5, 3, 3), (6, 4, 5), (6,), (2, 6, 3, 6)]
    )
    geometry = (2, 1, 1, 1, 1, 1, 1)
    arguments = grad_y, x, atoms, coefficients, geometry, "fused", True, False
    torch.library.opcheck(backward_op, arguments)
    tensors = x.requires_grad_(), atoms.requires_grad_(), coefficients, bias.requires_grad_()
    torch.library.opcheck(forward_op, (*tensors, geometry, "fused", "fused"))


@pytest.mark.parametrize("algorithm", ["auto", "fused"])
def test_compiles_without_graph_breaks(algorithm, device):
    torch.compiler.reset()
    layer = AtomConv2d(16, 16, 3, padding=1, device=device, algorithm=algorithm)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for batch, size in (2, 5), (3, 6):  # the second call traces with symbolic sizes
        assert_like_conv(layer, torch.randn(batch, 16, size, size, device=device), run=compiled)


def test_traces_pickles_and_copies_after_a_forward():
    model = nn.Sequential(AtomConv2d(16, 16, 3, padding=1))
    x = torch.randn(1, 16, 5, 5)
    y = model(x)
    twins = pickle.loads(pickle.dumps(model)), copy.deepcopy(model), torch.fx.symbolic_trace(model)
    for twin in twins:
        assert torch.equal(twin(x), y)


@pytest.mark.parametrize("name", ["atoms", "coefficients"])
def test_a_write_through_data_takes_effect(name, device):
    layer = AtomConv2d(16, 16, 3, padding=1, bias=False, device=device, algorithm="fused")
    x = torch.randn(1, 16, 4, 4, device=device)
    before = layer(x)
    getattr(layer, name).data.mul_(2)
    torch.testing.assert_close(layer(x), 2 * before)


@pytest.mark.parametrize("num_atoms", [None, 4, 14])
def test_initial_weights_vary_as_those_of_conv2d(num_atoms):
    layer = AtomConv2d(64, 64, 3, num_atoms=num_atoms)
    assert layer.weight.std().item() == pytest.approx(
        nn.Conv2d(64, 64, 3).weight.std().item(), 0.03
    )


@pytest.mark.parametrize("num_atoms", [None, 4, 14])
def test_from_conv_is_the_best_approximation(num_atoms):
    conv = nn.Conv2d(6, 8, 3, stride=2, groups=2).eval()
    plain = AtomConv2d.from_conv(conv, num_atoms).to_conv()
    lost = torch.linalg.svdvals(conv.weight.view(-1, 9))[num_atoms or 9 :].norm()
    torch.testing.assert_close((plain.weight - conv.weight).norm(), lost)
    assert repr(plain) == repr(conv)
    assert torch.equal(plain.bias, conv.bias)
    assert not plain.training


@pytest.mark.parametrize("size", [(7, 8), (1, 2)])
def test_timm_same_padding_is_kept(size):
    from timm.layers import Conv2dSame

    conv = Conv2dSame(4, 4, (3, 5), stride=2)
    layer = AtomConv2d.from_conv(conv, algorithm="fused")
    x = torch.randn(2, 4, *size)
    torch.testing.assert_close(layer(x), conv(x))
    torch.testing.assert_close(layer.to_conv()(x), conv(x))


def test_convolutions_that_would_change_are_refused():
    from timm.layers import ScaledStdConv2d, StdConv2d

    hooked = nn.Conv2d(2, 2, 3)
    hooked.register_forward_hook(lambda *arguments: None)
    for conv, reason in [
        (StdConv2d(2, 2, 3), "own forward"),
        (ScaledStdConv2d(2, 2, 3), "own forward"),
        (nn.utils.parametrizations.weight_norm(nn.Conv2d(2, 2, 3)), "parametrized"),
        (nn.ConvTranspose2d(2, 2, 3), "not an nn.Conv2d"),
        (nn.LazyConv2d(2, 3), "lazy"),
        (hooked, "hooks"),
    ]:
        with pytest.raises(InputError, match=reason):
            AtomConv2d.from_conv(conv)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(1, 3, 5, 5)}, "input with 2 channels, got 3"),
        ({"x": torch.ones(1, 2, 2, 5)}, "smaller than a kernel"),
        ({"x": torch.ones(5, 5)}, "expected x"),
        ({"x": torch.ones(1, 2, 5, 5).double()}, "float64 and the weights torch.float32"),
        ({"x": torch.ones(1, 2, 5, 5, device="meta")}, "input is on meta"),
        ({"atoms": torch.ones(3, 3, 3)}, "mix 4 atoms, but there are 3"),
        ({"bias": torch.ones(5)}, "bias of shape"),
        ({"stride": 0}, "stride must be"),
        ({"padding": -1}, "padding must be"),
        ({"padding": "same", "stride": 2}, "'same' with stride 1"),
        ({"groups": 4}, "cannot form 4 groups"),
        ({"algorithm": "fast"}, "unknown algorithm 'fast'"),
    ],
)
def test_bad_arguments_are_named(change, message):
    shapes = {"x": (1, 2, 5, 5), "atoms": (4, 3, 3), "coefficients": (6, 2, 4)}
    arguments = {name: torch.ones(shape) for name, shape in shapes.items()}
    with pytest.raises(InputError, match=message):
        atom_conv2d(**(arguments | {"algorithm": "fused"} | change))
