"""The lasso against scikit-learn's, and dividing all of ResNet-18."""

import copy

import pytest
import torch
from sklearn.linear_model import Lasso
from threadpoolctl import threadpool_limits

from dnc_ext import divide, lasso
from dnc_ext.models import load_backbone


@pytest.fixture(scope="module")
def resnet18():
    return load_backbone("resnet18.a1_in1k")


@pytest.fixture
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with threadpool_limits(1):
        yield
    torch.set_num_threads(threads)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("layer", ["layer1.0.conv1", "layer2.0.conv1"])
def test_lasso(race, resnet18, one_thread, layer):
    l1 = 1e-2
    signals = resnet18.get_submodule(layer).weight.detach().reshape(-1, 9)
    atoms = torch.randn(12, 9, generator=torch.Generator().manual_seed(0))
    atoms /= atoms.norm(dim=1, keepdim=True)
    x, dictionary = signals.double(), atoms.double()
    peer = Lasso(alpha=l1 / 9, fit_intercept=False, precompute=True)
    runners = {
        "lasso": lambda: lasso(signals, atoms, l1),
        "scikit-learn": lambda: torch.from_numpy(peer.fit(dictionary.T.numpy(), x.T.numpy()).coef_),
    }

    def objective(codes):
        return ((x - codes @ dictionary).square().sum() / 2 + l1 * codes.abs().sum()).item()

    objectives = {name: objective(run().double()) for name, run in runners.items()}
    assert objectives["lasso"] <= objectives["scikit-learn"] * (1 + 1e-6)
    race(
        "lasso: 12 atoms, l1 = 1e-2, one thread",
        f"{layer}, {len(x)} rows",
        runners,
        ours="lasso",
        peer="scikit-learn",
        ratio=100,
        rounds=3,
        notes={name: f"objective {value:.6f}" for name, value in objectives.items()},
    )


@pytest.mark.filterwarnings("ignore::dnc_ext.errors.DncWarning")
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("num_atoms", "l1", "error"),
    [(9, 1e-6, 1e-4), (6, 1e-6, 0.4), (12, 1e-6, 1e-4), (12, 1e-2, 0.05)],
)
def test_divide(race, resnet18, device, num_atoms, l1, error):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    rounds = 3
    models = [copy.deepcopy(resnet18).to(device) for _ in range(rounds + 2)]
    worst = max(layer.error for layer in divide(models.pop(), num_atoms, l1).divided)
    assert worst < error
    default = num_atoms == 9
    race(
        f"divide ResNet-18 on {device}{'' if default else ', other settings'}",
        f"{num_atoms} atoms, l1 = {l1:g}",
        {"divide": lambda: divide(models.pop(), num_atoms, l1)},
        ours="divide",
        limit={"cpu": 3.0, "cuda": 0.2}[device] if default else None,
        rounds=rounds,
        notes={"divide": f"largest relative error {worst:.1e}"},
    )
