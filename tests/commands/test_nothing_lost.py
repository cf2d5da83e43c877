"""Kills, full disks and bad adapters."""

import json
import multiprocessing
import random
import signal
import subprocess
import sys
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from unittest.mock import Mock

import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from dnc_ext.commands import adapt as adapting
from dnc_ext.commands import run as running
from dnc_ext.recipes import RECIPES
from tests.commands import victim
from tests.disk import full_disk
from tests.pictures import class_folders

KILLS = 20


@pytest.fixture
def training(data, support, weights):
    """The arguments of a short `dnc adapt` or `dnc run` that writes into a folder."""

    def arguments(command, folder):
        quick = "--model", weights, "--size", 16, "--steps", 4, "--batch-size", 4, "--device", "cpu"
        if command == "adapt":
            return "adapt", support, "--out", folder / "adapter.safetensors", *quick
        return "run", data, "--out", folder, "--unlabeled", 9, *quick

    return arguments


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_twenty_kills_end_in_the_same_adapter(training, tmp_path):
    server = multiprocessing.get_context("forkserver")
    server.set_forkserver_preload([victim.__name__])

    def attempt(command, folder, **options):
        folder.mkdir(exist_ok=True)
        arguments = training(command, folder), folder
        process = server.Process(target=victim.run, args=arguments, kwargs=options)
        process.start()
        process.join(120)
        process.kill()
        return process.exitcode

    moments = defaultdict(list)
    for command in "adapt", "run":
        assert attempt(command, tmp_path / command, record=tmp_path / "phases") == 0
        for (start, phase), (stop, _) in pairwise(json.loads((tmp_path / "phases").read_text())):
            moments[command, phase].append(stop - start)

    # Each kill is in another phase, so that the brief ones between two writes get their share.
    rng, left = random.Random(0), []
    for number, (command, phase) in enumerate(rng.sample(sorted(moments), KILLS)):
        folder, whole = tmp_path / str(number), tmp_path / command
        moment = phase, rng.randrange(moments[command, phase][0])
        kind, status = (signal.SIGINT, 130) if number % 4 == 3 else (signal.SIGKILL, -9)
        assert attempt(command, folder, moment=moment, signal_number=kind) == status, phase
        left.append(victim.files_in(folder))
        finished = left[-1] == victim.files_in(whole)  # and so refused, as any earlier result is
        assert attempt(command, folder) == finished, phase
        assert victim.files_in(folder) == victim.files_in(whole), phase
        adapters = {(each / "adapter.safetensors").read_bytes() for each in (folder, whole)}
        assert len(adapters) == 1, phase
    assert len(set(left)) >= 8
    assert any("partial" in files for files in left)
    assert any("adapter.safetensors" in files.split() and "checkpoint" in files for files in left)


def test_an_unfinished_checkpoint_does_not_allow_overwriting(dnc, training, tmp_path, monkeypatch):
    monkeypatch.setattr(RECIPES["neighbors"], "begin", Mock(side_effect=KeyboardInterrupt))
    status, _, lines = dnc(*training("adapt", tmp_path))
    assert (status, "The same command resumes" in lines[-1]) == (130, True)
    (tmp_path / "adapter.safetensors").write_text("another")
    assert victim.files_in(tmp_path) == "adapter.checkpoint adapter.safetensors"
    assert "already exists" in dnc(*training("adapt", tmp_path)).refusal


def test_a_file_that_appears_during_training_is_never_overwritten(
    dnc, training, tmp_path, monkeypatch
):
    other = tmp_path / "adapter.safetensors"
    monkeypatch.setattr(RECIPES["neighbors"], "begin", lambda _: other.write_text("another"))
    for _ in range(2):
        assert "already exists" in dnc(*training("adapt", tmp_path)).refusal
    assert other.read_text() == "another"
    other.unlink()
    assert dnc(*training("adapt", tmp_path)).status == 0
    assert not other.read_bytes().startswith(b"another")


@pytest.fixture
def using(data, support, tmp_path):
    """The arguments of each command that takes an adapter, but for that."""
    return {
        "eval": ("eval", data, "--episodes", 2),
        "predict": ("predict", support, "--support", support, "--out", tmp_path / "out.csv"),
        "embed": ("embed", support, "--out", tmp_path / "out.npz"),
        "export": ("export", "--out", tmp_path / "out"),
        "meta-train": ("meta-train", data, "--split", "2/2/2", "--out", tmp_path / "out"),
    }


@pytest.mark.parametrize("command", ["predict", "embed", "export"])
def test_full_disk_leaves_nothing(dnc, using, adapter, tmp_path, command):
    with full_disk(100):
        ending = dnc(*using[command], "--adapter", adapter)
    assert ending.refusal.startswith(f"error: cannot write {tmp_path}/out")
    assert ending.refusal.endswith("File too large")
    assert not contents(tmp_path)


@pytest.mark.parametrize("command", ["adapt", "run"])
def test_full_disk_keeps_the_checkpoint(dnc, training, tmp_path, monkeypatch, command):
    arguments = *training(command, tmp_path), *(["--classifier", "centroid"] * (command == "run"))
    with full_disk(100):
        assert "cannot write" in dnc(*arguments).refusal
    assert not contents(tmp_path)

    def save_on_a_full_disk(*arguments, save=adapting.save_adapter):
        with full_disk(100):
            save(*arguments)

    with monkeypatch.context() as patch:
        for module in adapting, running:
            patch.setattr(module, "save_adapter", save_on_a_full_disk)
        assert "adapter.safetensors: File too large" in dnc(*arguments).refusal
    status, _, log = dnc(*arguments)
    assert (status, any(line.endswith("after step 4") for line in log)) == (0, True)


@pytest.mark.parametrize("flags", [(), ("--json",)])
@pytest.mark.parametrize("command", ["predict", "eval"])
def test_full_standard_output(dnc, using, adapter, monkeypatch, command, flags):
    with Path("/dev/full").open("w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        line = dnc(*using[command][:4], "--adapter", adapter, *flags).refusal
    assert line == "error: cannot write to standard output: No space left on device"


def test_python_adds_nothing_to_that_line_as_it_exits():
    command = [sys.executable, "-m", "dnc_ext", "benchmark", "quick", "--show"]
    with Path("/dev/full").open("w") as full:
        ending = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (ending.returncode, len(ending.stderr.splitlines())) == (1, 1)


@pytest.mark.parametrize("command", ["eval", "predict", "embed", "export", "meta-train"])
def test_bad_adapters(dnc, using, adapter, weights, tmp_path, command):
    arguments = list(using[command])
    if command == "meta-train":
        arguments[1] = class_folders(tmp_path / "six", classes=6, images=1)
    (tmp_path / "cut").write_bytes(adapter.read_bytes()[:-1])
    with safe_open(adapter, "pt") as file:
        ((key, manifest),) = file.metadata().items()
    newer = {key: json.dumps(json.loads(manifest) | {"format": 99})}
    save_file(load_file(adapter), tmp_path / "newer", newer)
    other = load_file(weights)
    other["bn1.bias"] += 1
    save_file(other, tmp_path / "other.safetensors")
    before = contents(tmp_path)
    for flags, cause in {
        (tmp_path / "cut",): "is cut off",
        (tmp_path / "newer",): "upgrade dnc_ext",
        (adapter, "--weights", tmp_path / "other.safetensors"): "made for other weights",
    }.items():
        ending = dnc(*arguments, "--adapter", *flags)
        assert cause in ending.refusal
        # predict builds its model only once it has found features missing from the cache.
        assert len(ending.log) <= 1 + (command == "predict")
    assert contents(tmp_path) == before
