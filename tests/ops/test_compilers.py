"""The CPU kernels from clang, without OpenMP, and on Arm. docs/build.md has the long form."""

import copy
import shutil
import sys
from dataclasses import replace

import pytest
import torch
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from torch import nn

from dnc_ext import lasso, prepare
from dnc_ext.layers.fast_path import FastPath
from dnc_ext.ops import augment, build, native, probe
from dnc_ext.ops.build import targets, tools
from tests import arm
from tests.ops import test_augment, test_lasso, test_packed_conv, test_probe

QUICKLY = "-O1"


def check_a_step(block):
    channels = (16, 16, 24, 24)
    model = nn.Sequential(
        ResNet(block, (1, 1, 1, 1), channels=channels, num_classes=0, zero_init_last=False)
    )
    prepare(model.eval())
    exact, x = copy.deepcopy(model).double(), torch.randn(3, 3, 40, 40)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native, "available", lambda device: False)
        (expected := exact(x.double())).square().sum().backward()
    (found := FastPath(model)(x)).square().sum().backward()
    pairs = zip(model.parameters(), exact.parameters(), strict=True)
    for ours, theirs in [
        (found, expected),
        *((a.grad, b.grad) for a, b in pairs if a.requires_grad),
    ]:
        assert (ours - theirs).norm() <= 1e-3 * theirs.norm()


def check_the_kernels():
    for block in BasicBlock, Bottleneck:
        check_a_step(block)
    test_packed_conv.check_each_product()
    views = (*test_augment.case(17), test_augment.AFFINE)
    expected = augment.augment_reference(*views)
    torch.testing.assert_close(augment.augment(*views), expected, atol=1e-4, rtol=0)
    signals, atoms = test_lasso.problem(40, 9, 12)
    assert test_lasso.violation(signals, atoms, lasso(signals, atoms, 0.02), 0.02) < 1e-5
    probes = (*test_probe.problem(3, 5, 2, 16, 5), probe.Sgd())
    torch.testing.assert_close(probe.train_probes(*probes), probe.train_probes_reference(*probes))


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_clang_without_openmp(monkeypatch, two_threads):
    if not shutil.which("clang++"):
        pytest.skip("needs clang")
    monkeypatch.setenv("CXX", "clang++")
    monkeypatch.setattr(tools, "has_openmp", lambda command: False)
    target = native.target("cpu")
    assert "-fopenmp" not in target.compile + target.link
    path = build.build(replace(target, compile=(*target.compile, QUICKLY)))
    monkeypatch.setitem(native.found.libraries, "cpu", build.import_library(path))
    check_the_kernels()


def test_arm_with_neon(tmp_path, two_threads):
    with arm.installed(tmp_path, QUICKLY) as library:
        check_the_kernels()
    assert {"augment", "lasso", "train_probes"} < library.launched  # and the step's


def test_macos_links_neither_python_nor_a_second_openmp(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    for found in True, False:
        monkeypatch.setattr(tools, "has_openmp", lambda command, found=found: found)
        target = targets.cpu_target("portable")
        assert target.link[-2:] == ("-undefined", "dynamic_lookup")
        assert "-fopenmp" not in target.link
        assert ("-Xclang -fopenmp" in " ".join(target.compile)) == found
