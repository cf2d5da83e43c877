import copy
import pickle
from collections import Counter

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from dnc_ext.layers import AtomConv2d
from dnc_ext.layers.fast_path import FastPath
from dnc_ext.ops import native
from dnc_ext.ops.precision import multiplies_bytes, resolve_precision


def shaken(model):
    """In eval mode, with statistics and signs that a wrong rewrite would show."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            for vector in (module.weight, module.bias, module.running_mean):
                vector.detach().normal_(0, 0.7)
            module.running_var.uniform_(0.5, 2)
    return model.eval()


def tiny_resnet():
    options = {"layers": (1, 1, 1, 1), "channels": (8, 8, 16, 16), "num_classes": 0}
    return shaken(timm.models.ResNet(timm.models.resnet.BasicBlock, **options))


class Block(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.conv, self.norm, self.body = nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3), body
        self.register_buffer("offset", torch.ones(3))

    def forward(self, x):
        return self.body(self, self.conv(x))


def assert_same(model, network, size=32, dtype=torch.float64, tolerance=1e-9):
    model.to(dtype)
    x = torch.randn(2, 3, size, size).to(next(model.parameters()))
    parameters = [p for p in model.parameters() if p.requires_grad]
    results = []
    for run in (network, model):
        y = run(x)
        results.append((y, *torch.autograd.grad(y.sin().sum(), parameters, materialize_grads=True)))
    for ours, plain in zip(*results, strict=True):
        torch.testing.assert_close(ours, plain, rtol=0, atol=tolerance * plain.abs().max().item())


@pytest.mark.parametrize("stem_trains", [False, True])
def test_resnet_on_each_device(device, stem_trains, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model = tiny_resnet().to(device)
    model.conv1.requires_grad_(stem_trains)
    assert FastPath(model).coverage.norms == 13
    assert_same(model, FastPath(model), dtype=torch.float32, tolerance=1e-4)


def divided_resnet():
    model = shaken(timm.create_model("resnet18", channels=(16, 16, 32, 32), num_classes=0))
    for name, module in list(model.named_modules()):
        if type(module) is nn.Conv2d and module.kernel_size == (3, 3):
            model.set_submodule(name, AtomConv2d.from_conv(module))
        elif type(module) is nn.Conv2d:
            module.requires_grad_(False)
    return model


def operations(run):
    """How often each of the dispatcher's operations runs, and each of our kernels."""
    counts, launch = Counter(), native.launch

    def counted(kernel, **arguments):
        counts[kernel] += 1
        launch(kernel, **arguments)

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            counts[op.name()] += 1
            return op(*args, **kwargs or {})

    with Recorder(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(native, "launch", counted)
        run()
    return counts


def test_only_our_passes_remain():
    model = divided_resnet()
    network, x = FastPath(model), torch.randn(2, 3, 32, 32)
    network(x)  # the first call also runs the model, to compare
    ran = operations(lambda: network(x).sum().backward())
    assert ran["packed_forward"] == ran["packed_backward"] == 20
    theirs = ("aten::conv", "batch_n", "relu", "max_p", "aten::add")
    assert not {name for name in ran if any(map(name.count, theirs))}
    assert network.kernels == {"pooled_stem": 1, "packed_winograd": 13, "packed_direct": 7}
    assert model.layer1[0].conv2.plan == ("packed_winograd", "packed_winograd")
    assert_same(model, network, dtype=torch.float32, tolerance=1e-4)


@pytest.mark.parametrize(
    "build",
    [
        lambda: timm.create_model("test_convnext", ls_init_value=0.5),
        lambda: timm.create_model("test_convnext2", conv_mlp=True, act_layer="gelu"),
        lambda: timm.create_model("test_resnet", zero_init_last=False),
        lambda: timm.create_model("test_efficientnet"),
        lambda: torchvision.models.squeezenet1_1(num_classes=8),
    ],
)
def test_packed_layers_in_other_families(build):
    model = shaken(build())
    network = FastPath(model)
    assert_same(model, network, dtype=torch.float32, tolerance=1e-3)
    assert network.kernels["packed_direct"] >= 4


def write_by_fused_adam(weight):
    weight.requires_grad_().grad = torch.randn_like(weight)
    torch.optim.AdamW([weight], 0.1, fused=True).step()
    weight.requires_grad_(False).grad = None


@pytest.mark.parametrize(
    "write",
    [write_by_fused_adam, lambda w: w.data.neg_(), lambda w: w.detach().numpy().fill(0.1)],
)
@pytest.mark.parametrize("name", ["conv1.coefficients", "conv2.atoms", "downsample.0.weight"])
def test_filters_are_packed_once_and_never_stale(name, write):
    model = divided_resnet()
    for layer in model.modules():
        if isinstance(layer, AtomConv2d):
            layer.requires_grad_(False)
    network, x = FastPath(model), torch.randn(2, 3, 32, 32)
    packs = [operations(lambda: network(x).sum().backward())["pack_filters"] for _ in "ab"]
    assert packs == [40, 0]
    write(model.layer2[0].get_parameter(name))
    assert_same(model, network, dtype=torch.float32, tolerance=1e-4)


@pytest.mark.parametrize("precision", ["auto", "bfloat16"])
def test_narrow_precisions_are_near_and_named(precision):
    model, x = divided_resnet(), torch.randn(2, 3, 32, 32)
    network = FastPath(model, precision)
    error = (network(x) - model(x)).norm() / model(x).norm()
    expected = {"float32": (0, 1e-5), "int16": (1e-6, 1e-3), "bfloat16": (1e-4, 3e-2)}
    assert network.precision == resolve_precision(precision, x.device)
    assert expected[network.precision][0] <= error < expected[network.precision][1]


def test_the_callers_autocast_is_followed():
    model, x = divided_resnet(), torch.randn(2, 3, 32, 32)
    with torch.autocast("cpu", torch.bfloat16):
        assert FastPath(model)(x).dtype == model(x).dtype == torch.bfloat16


def test_an_estimate_changes_only_the_atoms_gradient_and_little():
    model, x = divided_resnet(), torch.randn(32, 3, 16, 16)
    wanted = model.layer2[0].conv2.atoms, model.layer2[0].conv1.atoms, model.bn1.weight
    estimated, exact = (
        torch.autograd.grad(FastPath(model, estimate=estimate)(x).sum(), wanted)
        for estimate in (True, False)
    )
    errors = [(a - b).norm() / b.norm() for a, b in zip(estimated, exact, strict=True)]
    assert all(0 < error < 0.3 for error in errors[:2])
    assert errors[2] == 0


def test_only_an_estimate_runs_backward_in_8_bits():
    model, x = divided_resnet(), torch.randn(4, 3, 32, 32)
    estimated, exact = (
        torch.autograd.grad(FastPath(model, "auto", estimate)(x).sum(), model.bn1.weight)[0]
        for estimate in (True, False)
    )
    assert (estimated - exact).norm() < 0.1 * exact.norm()
    assert estimated.equal(exact) != multiplies_bytes()


def test_a_convolution_with_a_pre_hook_stays_packed():
    model = divided_resnet()
    network, calls = FastPath(model), []
    model.layer3[0].conv2.register_forward_pre_hook(lambda _, x: calls.append(1) or 2 * x[0])
    assert_same(model, network, dtype=torch.float32, tolerance=1e-4)
    assert (len(calls), network.coverage.packed, sum(network.kernels.values())) == (2, 20, 21)


def test_a_copy_runs_its_own_weights():
    network, x = FastPath(divided_resnet()), torch.randn(2, 3, 32, 32)
    before = network(x)
    for other in copy.deepcopy(network), pickle.loads(pickle.dumps(network)):
        other.model.layer1[0].conv1.atoms.data.neg_()
        torch.testing.assert_close(other(x), other.model(x), rtol=1e-3, atol=1e-3)
        assert network(x).equal(before)


def test_a_fixed_path_looks_at_each_weight_once():
    network, x = FastPath(divided_resnet(), fixed=True), torch.randn(2, 3, 32, 32)
    with torch.no_grad():
        first, second = (operations(lambda: network(x)) for _ in range(2))
    assert first["pack_filters"] == second["packed_forward"] == 20
    assert second["pack_filters"] == second["fingerprint"] == 0


def test_a_wrong_input_gets_torchs_error():
    network = FastPath(nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU()))
    with pytest.raises(RuntimeError, match="to have 8 channels"):
        network(torch.randn(1, 9, 4, 4))
    with pytest.raises(RuntimeError, match="Kernel size can't be greater"):
        network(torch.randn(1, 8, 2, 2))


@pytest.mark.parametrize(
    "build",
    [
        lambda: torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4),
        lambda: torchvision.models.mobilenet_v2(width_mult=0.1, num_classes=3),
        lambda: timm.create_model("test_efficientnet"),
        lambda: timm.create_model("test_byobnet"),
    ],
)
def test_other_families(build):
    model = shaken(build())
    assert FastPath(model).coverage.norms == sum(
        isinstance(m, nn.BatchNorm2d) for m in model.modules()
    )
    assert_same(model, FastPath(model))


def adds_to_an_alias(self, x):
    alias = x = x * 2
    x += self.norm(x * 1)
    return x.relu() * alias


def changes_the_residual_late(self, x):
    other = x * 2
    y = self.norm(x) + other
    other.mul_(3)
    return F.relu(y) + other


@pytest.mark.parametrize(
    "body",
    [
        lambda self, x: torch.relu(x + self.norm(x)),
        lambda self, x: self.norm(self.norm(x).relu()).add(x),
        lambda self, x: (y := self.norm(x)).relu() + y,
        lambda self, x: (y := self.norm(x)) + y,
        lambda self, x: torch.add(self.norm(x), x, alpha=2).relu(),
        lambda self, x: F.relu(self.norm(x) + 1),
        lambda self, x: F.relu(self.norm(x) + x.shape[1]),
        lambda self, x: F.relu(self.norm(x) + self.offset.view(3, 1, 1) + torch.ones(1)),
        lambda self, x: F.relu6(self.norm(x), inplace=True),
        lambda self, x: F.silu(self.norm(x) + x, inplace=True),
        adds_to_an_alias,
        changes_the_residual_late,
    ],
)
def test_unusual_forwards(body):
    model = shaken(Block(body))
    before = set(vars(model))
    network = FastPath(model)
    assert network.coverage.norms > 0
    model.offset += 1
    assert_same(model, network, size=4)
    assert set(vars(model)) == before


@pytest.mark.parametrize("name", ["", "bn1", "act1", "maxpool", "layer2", "layer2.0.conv1"])
def test_hooks_run_even_if_added_later(name):
    model = tiny_resnet()
    network = FastPath(model)
    assert network.coverage.norms == 13
    with model.get_submodule(name).register_forward_hook(lambda module, inputs, y: y * 2):
        assert_same(model, network)
    assert network.coverage.norms == 13
    assert_same(model, network)


def test_global_hooks_see_every_module():
    model, seen = tiny_resnet(), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        FastPath(model)(torch.randn(1, 3, 32, 32))
    assert model.bn1 in seen


def test_live_statistics_move_as_they_would():
    model = tiny_resnet()
    network, x = FastPath(model), torch.randn(4, 3, 32, 32)
    network(x)
    plain = copy.deepcopy(model.train())
    torch.testing.assert_close(network(x), plain(x))
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert "eval mode" in network.coverage.refusal
    assert network.coverage.packed == 12


def stores_its_output(self, x):
    self.last = self.norm(x)
    return self.last


def stops_gradients(self, x):
    with torch.no_grad():
        y = self.norm(x)
    return x * y


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda self, x: self.norm(x) if x.sum() > 0 else -self.norm(x), "cannot trace"),
        (lambda self, x: self.norm(x) + 0 * torch.rand(1).item(), "random numbers"),
        (stores_its_output, "sets attributes"),
        (stops_gradients, "no_grad"),
        (torch.autocast("cpu", enabled=False)(lambda self, x: self.norm(x)), "autocast"),
    ],
)
def test_an_untraceable_model_runs_as_itself_and_says_so(body, reason):
    model = shaken(Block(body))
    network = FastPath(model)
    assert network.coverage.norms == 0
    assert reason in network.coverage.refusal
    assert not hasattr(model, "last")
    assert_same(model, network, size=4)
