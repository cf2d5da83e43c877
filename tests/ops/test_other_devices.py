"""Without our kernels, on a device that has no float64 and is slow to wait for, as Apple's is."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from dnc_ext import lasso
from dnc_ext.ops import native
from dnc_ext.ops.augment import augment
from dnc_ext.ops.probe import Sgd, train_probes
from tests.ops import test_augment, test_lasso, test_probe

DEVICE = torch.device("meta")  # the one other device that every build of torch can name


class Remote(torch.Tensor):
    """A tensor that says it lies on DEVICE."""

    def __new__(cls, values):
        assert values.dtype != torch.float64, "this device has no float64"
        layout = {"strides": values.stride(), "dtype": values.dtype, "device": DEVICE}
        tensor = cls._make_wrapper_subclass(cls, values.shape, **layout)
        tensor.values_ = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, *_, **__):
        raise AssertionError("used outside StandIn")


class StandIn(TorchDispatchMode):
    """Computes on the host, and counts operations, and crossings between host and device."""

    def __init__(self):
        super().__init__()
        self.operations = self.crossings = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        sides = {isinstance(tensor, Remote) for tensor in tensors}
        remote = True in sides
        args, kwargs = tree_map_only(Remote, lambda tensor: tensor.values_, (args, kwargs or {}))
        if kwargs.get("device") is not None:
            remote, kwargs["device"] = kwargs["device"].type == DEVICE.type, torch.device("cpu")
        waits = {torch.Tag.data_dependent_output} & set(op.tags)
        self.operations += 1
        self.crossings += bool(waits) or len(sides | {remote}) > 1
        result = op(*args, **kwargs)
        return tree_map_only(torch.Tensor, Remote, result) if remote else result


@pytest.fixture(autouse=True)
def no_warning(monkeypatch):
    monkeypatch.setattr(native.found, "warned", {DEVICE.type})


@pytest.mark.parametrize(("size", "views"), [(3, 1), (33, 12), (224, 6)])
def test_augmentation_is_a_few_operations_that_never_wait(size, views):
    inputs = (*test_augment.case(size, views), test_augment.AFFINE)
    remote = list(map(Remote, inputs))
    with StandIn() as device:
        found = augment(*remote)
    assert device.operations < 100
    assert device.crossings == 0
    assert found.values_.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(found.values_, augment(*inputs), atol=2e-4, rtol=0)


def test_the_lasso_answers_on_the_device():
    inputs = test_lasso.problem(30, 9, 12)
    remote = list(map(Remote, inputs))
    with StandIn() as device:
        codes = lasso(*remote, 0.02)
    assert torch.equal(codes.values_, lasso(*inputs, 0.02))
    assert device.crossings > 0


def test_probes_train_without_waiting():
    inputs = test_probe.problem(2, 5, 2, 16, 3)
    remote = list(map(Remote, inputs))
    with StandIn() as device:
        weights = train_probes(*remote, Sgd())
    assert device.crossings == 0
    torch.testing.assert_close(weights.values_, train_probes(*inputs, Sgd()))
