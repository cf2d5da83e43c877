import copy

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from dnc_ext.layers.fast_path import FastPath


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


def test_only_convolutions_and_joined_passes_remain():
    model = tiny_resnet()
    model.conv1.requires_grad_(False)
    network, x = FastPath(model), torch.randn(2, 3, 32, 32)
    with torch.profiler.profile() as profile:
        network(x).sum().backward()
    ran = {event.key for event in profile.key_averages()}
    assert "aten::convolution_backward" in ran
    convolutions = [event for event in profile.events() if event.name == "aten::conv2d"]
    assert len(convolutions) == sum(type(module) is nn.Conv2d for module in model.modules()) - 1
    assert not {name for name in ran if any(map(name.count, ("batch_n", "relu", "max_p", "add")))}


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
