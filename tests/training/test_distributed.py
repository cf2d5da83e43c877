import os
import socket
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

from dnc_ext import distributed
from dnc_ext.adapt import load_adapter
from dnc_ext.data import load_digits
from dnc_ext.errors import InputError
from tests.recipes.test_conform import each_recipe, state
from tests.training import two_ranks


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    """Where one pair of gloo processes, in the environment that torchrun makes, left results."""
    out = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    shared |= {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.training.two_ranks", out],
            cwd=Path(__file__).parents[2],
            env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank},
        )
        for rank in "01"
    ]
    try:
        assert [process.wait(600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return out


@pytest.fixture(scope="module")
def ranks(out):
    return [torch.load(out / f"results{rank}") for rank in (0, 1)]


@pytest.fixture(scope="module")
def alone():
    return two_ranks.first_steps(load_digits().split(20)[0])


@each_recipe
def test_two_ranks_give_the_gradient_and_statistics_of_one(ranks, alone, recipe):
    first, second = (results["first steps"][recipe] for results in ranks)
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    torch.testing.assert_close(first["state"], alone[recipe]["state"], atol=1e-5, rtol=1e-5)
    assert first["losses"] == pytest.approx(alone[recipe]["losses"], rel=1e-5)
    floor = 1e-6 * max(gradient.norm() for gradient in alone[recipe]["gradients"])
    for ours, expected in zip(first["gradients"], alone[recipe]["gradients"], strict=True):
        assert (ours - expected).norm() < 1e-4 * expected.norm() + floor


def test_each_rank_saves_an_adapter_with_the_factorisation_of_rank_0(out, ranks):
    own = [two_ranks.model_of(rank)[2].coefficients for rank in (0, 1)]
    assert not own[0].equal(own[1])
    for rank in (0, 1):
        loaded = load_adapter(two_ranks.source_model(), out / f"adapter{rank}")
        assert loaded[2].coefficients.equal(own[0])
        torch.testing.assert_close(state(loaded), ranks[0]["state"], atol=0, rtol=0)


def test_rank_0_alone_shows_and_writes_but_any_rank_can_interrupt(out, ranks):
    assert "Conforming 4/4" in ranks[0]["shown"]
    assert not ranks[1]["shown"]
    assert [path.name for path in out.glob("checkpoint*")] == ["checkpoint0"]
    for results in ranks:
        assert results["ranks"] == 2
        assert results["resumed"]["taken"] == [1, 2, 143, 3, 4]
        torch.testing.assert_close(results["resumed"]["state"], ranks[0]["state"], atol=0, rtol=0)


def test_two_ranks_pretrain_as_one_and_rank_0_alone_reports(ranks, tmp_path):
    assert ranks[0]["pretrained"] == pytest.approx(two_ranks.pretrain(tmp_path), rel=1e-3)
    assert not any(ranks[1]["pretrained"].values())


def test_a_step_sends_no_frozen_weight(ranks):
    trained = sum(p.numel() for p in two_ranks.model_of(0).parameters() if p.requires_grad)
    sums, copies = (Counter(two) - Counter(one) for one, two in zip(*ranks[0]["sent"], strict=True))
    # The features of 16 views each way, and the gradients.
    assert sums == {16 * 128: 2, trained: 1}
    # The rate and the batch: its images, targets and draws.
    assert copies == {4: 1, 16 * 8: 1, 16 * 16 * 4: 1, 16 * 13 * 4: 1}


def test_ranks_that_differ_are_refused_on_all(ranks):
    for results in ranks:
        differences = [message.partition("differ in ")[2] for message in results["refusals"]]
        assert differences == ["seed", "the model's tensors"]


def test_joining_alone_or_without_the_gpu(monkeypatch):
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    with distributed.joined(torch.device("cpu")) as device:
        assert (device.type, distributed.ranks(), distributed.leads()) == ("cpu", 1, True)
    monkeypatch.setenv("WORLD_SIZE", "100")
    monkeypatch.setenv("LOCAL_RANK", "99")
    with pytest.raises(InputError, match="needs GPU 99"), distributed.joined(torch.device("cuda")):
        pass
