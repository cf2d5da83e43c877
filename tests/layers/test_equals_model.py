"""The fast path gives what the model gives, whatever its forward does."""

import copy
import operator
import random

import pytest
import torch
from torch import nn

from dnc_ext.layers.fast_path import FastPath
from tests.layers.test_fast_path import shaken


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.stem, self.conv = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 16, 3, padding=1)
        self.bn, self.dropout, self.body = nn.BatchNorm2d(16), nn.Dropout(), body
        self.flatten = Flatten()

    def forward(self, x):
        return self.body(self, self.stem(x))

    def block(self, x):
        return self.bn(self.conv(x))


class Flatten(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1)


def writes_to_an_alias(self, x):
    skip = self.dropout(x)
    return self.block(x) + skip.relu_()


def assigning(operation):
    def body(self, x):
        operation(y := self.block(x), 2)
        return y

    return body


def sets_data(self, x):
    y = self.block(x)
    y.data = y.data * 2
    return y


TRACED = {
    "alias": writes_to_an_alias,
    "power": assigning(operator.ipow),
    "remainder": assigning(lambda y, n: operator.imod(y.abs_(), n / 4)),
    "view": lambda self, x: self.block(x).view(x.size(0), -1),
}
PLAIN = {
    "isinstance": lambda self, x: self.block(x) + (x if isinstance(x, torch.Tensor) else 0),
    "is_tensor": lambda self, x: self.block(x) + (x if torch.is_tensor(x) else 0),
    "type": lambda self, x: self.block(x) + (x if type(x) is torch.Tensor else 0),
    "hasattr": lambda self, x: h.logits if hasattr(h := self.block(x), "logits") else h,
    "view in a leaf": lambda self, x: self.flatten(self.block(x)),
    "view, untraceable": lambda self, x: self.block(x).view(len(x), -1),
    "data": sets_data,
}


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("name", [*TRACED, *PLAIN])
def test_forwards_that_fx_misreads(name, gradients):
    model, x = shaken(Net((TRACED | PLAIN)[name])), torch.randn(3, 3, 8, 8)
    network = FastPath(model)
    with torch.set_grad_enabled(gradients):
        found = network(x.to(memory_format=torch.channels_last))
        torch.testing.assert_close(found, model(x), rtol=1e-3, atol=1e-3)
    assert bool(network.coverage.packed) == (name in TRACED)


def test_a_blank_first_batch_hides_nothing():
    model, x = Net(PLAIN["type"]).eval(), torch.randn(3, 3, 8, 8)
    nn.init.zeros_(model.stem.bias)
    network = FastPath(model)
    network(torch.zeros_like(x))
    torch.testing.assert_close(network(x), model(x))


@pytest.mark.parametrize("name", ["alias", "type"])
def test_comparing_in_training_leaves_no_trace(name):
    model, x = Net((TRACED | PLAIN)[name]).train(), torch.randn(4, 3, 8, 8)
    plain, calls, results = copy.deepcopy(model), [], []
    model.conv.register_forward_pre_hook(lambda *_: calls.append(random.random()))
    for run in FastPath(model), plain:
        torch.manual_seed(1)
        results.append((run(x), torch.rand(1)))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert len(calls) == 1


@torch.no_grad()
def test_auto_gives_up_integers_that_one_huge_channel_spoils():
    model, x = shaken(Net(Net.block)), torch.randn(3, 3, 8, 8)
    model.stem.weight[0] *= 1e4
    model.conv.weight[:, 0] /= 1e4
    network = FastPath(model, "auto")
    assert (network(x) - model(x)).norm() < 1e-4 * model(x).norm()
    assert (network.precision, network.coverage.packed) == ("float32", 1)
