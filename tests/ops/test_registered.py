"""torch.library knows the kernels: their schemas, fake kernels and tracing agree with them."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dnc_ext import lasso
from dnc_ext.ops.augment import augment
from dnc_ext.ops.probe import Sgd, train_probes
from tests import simulator
from tests.ops import test_augment, test_lasso, test_probe

CALLS = {
    "augment": lambda: augment(*test_augment.case(9, views=3), test_augment.AFFINE),
    "lasso": lambda: lasso(*test_lasso.problem(10, 9, 12), 0.02),
    "train_probes": lambda: train_probes(*test_probe.problem(2, 3, 2, 8, 2), Sgd()),
}


@pytest.mark.parametrize("name", CALLS)
def test_opcheck(name):
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "dnc_ext":
                calls.append((op, args, kwargs))
            return op(*args, **kwargs or {})

    with Recorder():
        CALLS[name]()
    (call,) = calls
    assert call[0].name() == f"dnc_ext::{name}"
    torch.library.opcheck(*call)


def test_the_largest_problems_fit_a_t4(monkeypatch):
    """7.5 has 64 KB of shared memory. tests/ops/test_cuda_build.py compiles for it."""
    problem = test_lasso.problem(35, 130, 128, dtype=torch.float64)
    calls = [*CALLS.values(), lambda: lasso(*problem, 0.01, max_sweeps=4)]

    def results():
        torch.manual_seed(0)
        return [call() for call in calls]

    expected = results()
    simulator.install(monkeypatch)
    simulator.configure(capability=75, shared_bytes=64 * 1024)
    torch.testing.assert_close(results(), expected, atol=1e-4, rtol=0)
