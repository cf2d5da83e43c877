import signal
from contextlib import nullcontext

import pytest
import torch
from hypothesis import settings

from dnc_ext.ops import native
from tests import arm, simulator

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--arm", action="store_true", help="run the CPU kernels as Arm code, in qemu")


def pytest_itemcollected(item):
    """`-m gpu` selects the tests that need a card: marked ones, and those with a "cuda" case."""
    cases = item.callspec.params.values() if hasattr(item, "callspec") else ()
    if any(isinstance(case, str) and case == "cuda" for case in cases):
        item.add_marker("gpu")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session", autouse=True)
def processor(request, tmp_path_factory):
    on_arm = request.config.getoption("--arm")
    with arm.installed(tmp_path_factory.mktemp("arm")) if on_arm else nullcontext():
        yield


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.fixture(params=["cpu", "simulator", "cuda"])
def device(request, monkeypatch):
    """Each place where our kernels run. A build failure fails the test: nothing falls back."""
    if request.param == "simulator":
        return simulator.install(monkeypatch)
    device = torch.device(request.param)
    native.library(native.backend(device))
    return device


@pytest.fixture(scope="session", autouse=True)
def ctrl_c():
    """A shell's background job starts with SIGINT ignored, and so would the tests' children."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
