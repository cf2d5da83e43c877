"""Rehearses `make gpu-check` without a card."""

import sys
from functools import partial

import pytest
import torch

from bench import gpu_check, gpu_job, test_cuda_layers, test_cuda_step
from bench.gpu_check import Part
from dnc_ext.layers.fast_path import FastPath
from dnc_ext.ops.conv.kernel import ConvShape
from tests import simulator
from tests.pictures import class_folders


def python(code):
    return sys.executable, "-c", code


def test_a_part_that_fails_or_hangs_does_not_stop_the_others(tmp_path):
    stages = [
        [
            Part("fails", python("print('the cause'); exit(3)"), 30),
            Part("hangs", python("import time; print('so far'); time.sleep(60)"), 1),
        ],
        [Part("missing", ("no-such-sanitizer",), 30)],
        [Part("passes", python("print('noise'); print('the result')"), 30)],
    ]
    out = tmp_path / "report.txt"
    assert not gpu_check.check(stages, out)
    report = out.read_text()
    verdicts = [line.split(" after")[0] for line in report.splitlines()[:4]]
    missing = "missing: NOT RUN: no-such-sanitizer is not installed"
    assert verdicts == ["fails: FAILED", "hangs: STOPPED", missing, "passes: passed"]
    assert "[fails]\nthe cause\n" in report
    assert report.endswith("[passes]\nthe result\n")
    assert gpu_check.check(stages[-1:], out)
    assert not gpu_check.check(stages[-1:], out, seconds=0)


@pytest.mark.parametrize("workers", ["0", "1"])
def test_a_test_that_never_ends_is_named(workers, tmp_path, capsys):
    lost = "def test_lost(): time.sleep(0.5); os.killpg(0, 9)"  # the part has a group of its own
    (tmp_path / "test_two.py").write_text(f"import os, time\ndef test_fine(): pass\n{lost}")
    command = (
        *gpu_check.PYTEST,
        "-p",
        "no:benchmark",
        "-n",
        workers,
        str(tmp_path / "test_two.py"),
    )
    assert not gpu_check.check([[Part("tests", command, 120)]], out := tmp_path / "report.txt")
    assert out.read_text().count("never ended") == 1
    assert out.read_text().endswith("test_two.py::test_lost\n")
    assert "test_two.py::test_fine\n" in capsys.readouterr().out


def test_the_files_that_it_names_exist():
    words = {word for stage in gpu_check.stages() for part in stage for word in part.command}
    files = {word.replace(".", "/") + ".py" for word in words if word.startswith("bench.")}
    files |= {word for word in words if word.endswith(".py")}
    assert len(files) > 8
    assert [name for name in files if not (gpu_check.ROOT / name).exists()] == []


@pytest.mark.parametrize("peer", ["cuDNN", "paper"])
def test_the_layers_race_in_the_simulator(monkeypatch, peer):
    def race(table, case, runners, notes, **options):
        assert notes["auto"].endswith("composed + composed")
        ran.extend(name for name, run in runners.items() if run() is None)

    ran, device = [], simulator.install(monkeypatch, "hopper")
    shape = ConvShape(1, 8, 8, (4, 4), (3, 3), 2, (1, 1), (1, 1), (1, 1), 1, torch.bfloat16)
    test_cuda_layers.race_auto(race, "a table", shape, device, peer=peer, ratio=1)
    assert ran == ["auto", peer]


def test_the_stock_step_is_a_fair_peer(monkeypatch):
    monkeypatch.setattr(test_cuda_step, "IMAGES", 4)
    make = partial(test_cuda_step.make_step, 64, device="cpu")
    ours = make()
    ours.student.network = FastPath(ours.student.model)  # exact: a CPU would estimate the gradient
    test_cuda_step.check(ours, make(stock=True))


def test_the_job_compares_two_paths(tmp_path, capsys):
    images = class_folders(tmp_path, classes=5, images=70)
    options = "--model test_resnet.r160_in1k --size 16 --steps 2 --device cpu"
    gpu_job.main([*options.split(), "--images", str(images)])
    lines = capsys.readouterr().out.splitlines()[-3:]
    assert [line.split(":")[0] for line in lines] == ["un-adapted", "default", "composed float32"]
