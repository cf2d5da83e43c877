"""The CUDA libraries compile, link and import with nvcc alone: no GPU and no driver."""

from dataclasses import replace

import pytest

from dnc_ext.errors import BuildError
from dnc_ext.ops import build
from dnc_ext.ops.build import targets, tools
from tests import simulator

NO_SPILLS = "-Xptxas=--warn-on-spills,--warning-as-error"


def test_the_libraries_build_without_spills_and_have_every_kernel(monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.5;8.0;9.0")
    try:
        tools.nvcc()
    except BuildError:
        pytest.skip("needs nvcc")
    names = sorted({"cuda", *targets.convolution_libraries().values()})
    wanted = [targets.cuda_target(name) for name in names]
    paths = build.build_all([replace(t, compile=(*t.compile, NO_SPILLS)) for t in wanted])
    assert not [path for path in paths if isinstance(path, BuildError)]
    found = {
        kernel: name
        for name, path in zip(names, paths, strict=True)
        for kernel in build.import_library(path).kernels()
    }
    kernels = {name for name in simulator.library().kernels() if not name.startswith("specimen")}
    expected = dict.fromkeys(kernels - {"configure_simulator"}, "cuda")
    assert found == expected | targets.convolution_libraries()
