"""The build on first use, the build ahead of time, and the wheel."""

import json
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import time
import warnings
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from dnc_ext import AtomConv2d
from dnc_ext.errors import BuildError, DncWarning
from dnc_ext.ops import build, native
from dnc_ext.ops.build import targets, tools
from dnc_ext.ops.build.sources import source_digest
from dnc_ext.ops.status import status

ROOT = Path(__file__).parents[2]


@pytest.fixture
def cache(monkeypatch, tmp_path):
    """An empty cache, in a process that has loaded nothing."""
    folder = tmp_path / "a cache $x"
    monkeypatch.setenv("DNC_EXT_CACHE", str(folder))
    monkeypatch.setattr(build.sources, "PREBUILT", tmp_path / "prebuilt")
    monkeypatch.setattr(native, "found", native.Found())
    return folder


@pytest.fixture
def fake_compiler(cache, monkeypatch, tmp_path):
    """Installs a compiler that logs its calls, runs a shell snippet, and writes its output."""

    def install(snippet="", version="1", probe=0, name="cxx"):
        script = tmp_path / name
        script.parent.mkdir(parents=True, exist_ok=True)
        script.write_text(
            "#!/bin/sh\nfor last; do :; done\n"
            f'case "$*" in --version) echo {version}; exit;; *" -E "*) exit {probe};; esac\n'
            f'echo "$@" >> {tmp_path}/calls\n{snippet}\n'
            'echo whole > "$last"\n'
        )
        script.chmod(0o755)
        if name == "cxx":
            monkeypatch.setenv("CXX", str(script))
        return tmp_path / "calls"

    return install


def test_builders_that_start_together_compile_once(fake_compiler, capsys):
    calls = fake_compiler("sleep 0.02")
    with ThreadPoolExecutor(4) as pool:
        paths = set(pool.map(build.build, [native.target("cpu")] * 4))
    assert [path.read_text() for path in paths] == ["whole\n"]
    assert calls.read_text().count("-shared") == 1
    assert capsys.readouterr().err.count("building the cpu_") == 1


def test_a_killed_build_is_redone(fake_compiler, cache, tmp_path):
    fake_compiler(f'case "$*" in *-shared*) touch "$last" {tmp_path}/linking; sleep 3;; esac')
    code = "from dnc_ext.ops import native; native.library('cpu')"
    builder = subprocess.Popen([sys.executable, "-c", code], cwd=ROOT)
    while not (tmp_path / "linking").exists():
        assert builder.poll() is None
        time.sleep(0.02)
    builder.send_signal(signal.SIGKILL)
    builder.wait()
    assert not list(cache.glob("*.so"))
    fake_compiler()
    assert build.build(native.target("cpu")).read_text() == "whole\n"
    assert not list(cache.glob("*.tmp*"))


@pytest.mark.parametrize("jobs", ["many", "0", "-1"])
def test_a_bad_count_of_jobs_is_named(fake_compiler, monkeypatch, jobs):
    fake_compiler()
    monkeypatch.setenv("MAX_JOBS", jobs)
    with pytest.raises(BuildError, match="MAX_JOBS must be"):
        build.build(native.target("cpu"))


def test_a_compile_error_is_kept_and_raised_again(fake_compiler):
    calls = fake_compiler("echo 'x.cpp:1: error: no such header'; exit 1")
    for _ in range(2):
        with pytest.raises(BuildError, match=r"did not compile: .*no such header.*\.log"):
            native.library("cpu")
        calls.unlink(missing_ok=True)
    assert not calls.exists()


@pytest.mark.parametrize(
    ("printed", "advice"),
    [
        (
            "crt/host_config.h:143:2: error: #error -- unsupported GNU version! gcc versions later "
            "than 12 are not supported!",
            r"too old for the host compiler. Set CXX to g\+\+ 12 or earlier",
        ),
        (
            "nvcc fatal   : Unsupported gpu architecture 'compute_120'",
            r"too old for a GPU of compute capability 12\.0.*dnc_ext\[cuda\]",
        ),
        ("nvcc fatal   : Value 'c++20' is not defined for option 'std'", "older than 12"),
    ],
)
def test_an_old_nvcc_is_explained_and_not_tried_again_until_a_tool_changes(
    fake_compiler, monkeypatch, tmp_path, printed, advice
):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "12.0")
    calls = fake_compiler()
    fake_compiler(f'echo "{printed}" >&2; exit 1', name="bin/nvcc")

    def tries():
        calls.write_text("")
        with pytest.raises(BuildError, match=advice):
            build.build(native.target("cuda"))
        return bool(calls.read_text())

    assert [tries(), tries()] == [True, False]
    fake_compiler(version="2")
    assert [tries(), tries()] == [True, False]
    fake_compiler(version="2", name="bin/nvcc")
    assert build.build(native.target("cuda")).exists()


def test_one_broken_library_stops_no_other_and_is_tried_again(fake_compiler, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0")
    broken, *others = names = sorted(set(targets.convolution_libraries().values()))
    fake_compiler()
    full = f'case "$*" in *{broken}.cu*) echo "nvcc fatal   : No space left"; exit 1;; esac'
    fake_compiler(full, name="bin/nvcc")
    ((name, failure),) = native.prepare(names).items()
    assert name == broken
    assert "No space left" in failure
    assert all(native.target(name).path.exists() for name in others)
    fake_compiler(name="bin/nvcc")
    assert native.prepare(names) == {}


def test_the_wheels_nvcc_is_found_without_a_variable(fake_compiler, monkeypatch, tmp_path):
    monkeypatch.delenv("CUDA_HOME", raising=False)
    monkeypatch.delitem(sys.modules, "nvidia", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path / "system"), prepend=os.pathsep)
    for name in "nvidia/cu13/bin/nvcc", "system/nvcc", "chosen/bin/nvcc":
        fake_compiler(name=name)
    assert tools.nvcc() == tmp_path / "nvidia/cu13/bin/nvcc"
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "chosen"))
    assert tools.nvcc() == tmp_path / "chosen/bin/nvcc"


def test_without_openmp_it_builds_and_says_so(fake_compiler, monkeypatch):
    calls = fake_compiler(probe=1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    monkeypatch.setattr(build, "import_library", lambda path: path)
    with pytest.warns(DncWarning, match="one thread.*libomp-dev"):
        assert native.library("cpu").exists()
    assert "-fopenmp" not in calls.read_text().split()


@pytest.mark.parametrize(
    ("capability", "vnni", "bf16", "isa"),
    [
        ("AVX512", True, True, "avx512_bf16"),
        ("AVX512", True, False, "avx512_vnni"),
        ("AVX512", False, False, "avx512"),
        ("AVX2", True, True, "avx2"),
        ("SVE256", False, False, "portable"),
    ],
)
def test_the_processors_flags_choose_the_library(monkeypatch, capability, vnni, bf16, isa):
    flags = {"avx512_vnni": vnni, "avx512_bf16": bf16}
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: flags)
    assert targets.cpu_isa() == isa


def test_a_damaged_library_is_named(fake_compiler):
    fake_compiler()
    with pytest.raises(BuildError, match=r"cannot load .*delete it"):
        native.library("cpu")


def test_an_unusable_cache_names_its_variable(cache):
    cache.touch()
    with pytest.raises(BuildError, match="set DNC_EXT_CACHE"):
        native.library("cpu")


def test_without_a_compiler_auto_warns_once_and_fused_raises(cache, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    layer, x = AtomConv2d(16, 16, 3, padding=1), torch.randn(1, 16, 4, 4)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            torch.testing.assert_close(layer(x), layer.to_conv()(x))
    assert [warning.category for warning in caught] == [DncWarning]
    assert layer.plan == ("composed", "composed")
    assert "no C++ compiler" in status()["cpu"]["library"]
    layer.algorithm = "fused"
    with pytest.raises(BuildError, match=r"Install g\+\+"):
        layer(x)


def test_only_what_a_change_reaches_is_compiled_again(fake_compiler, tmp_path):
    calls, folder = fake_compiler(), tmp_path / "sources"
    texts = {"a.cpp": '#include "outer.h"', "outer.h": "#include <inner.h>", "inner.h": ""}
    folder.mkdir()
    for name, text in (texts | {"b.cpp": "", "unused.h": ""}).items():
        (folder / name).write_text(text)

    def compiled(folder, *flags):
        calls.write_text("")
        sources, compiler = tuple(sorted(folder.glob("*.cpp"))), tools.host_compiler()
        build.build(build.Target("pair", sources, (*compiler, *flags), compiler, (folder,)))
        return sorted(re.findall(r"(\w+)\.cpp|-shared", calls.read_text()))  # "" is the link

    assert compiled(folder) == ["", "a", "b", "bindings"]
    for changed, expected in ("unused.h", []), ("inner.h", ["", "a"]), ("b.cpp", ["", "b"]):
        (folder / changed).write_text("// changed")
        assert compiled(folder) == expected
    assert compiled(folder, "-g") == ["", "a", "b"]
    assert compiled(shutil.copytree(folder, tmp_path / "moved")) == []


def test_cuda_architectures(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (9, 0))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0+PTX")  # as an older image may set it
    assert targets.cuda_architectures() == ["80", "90a"]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.5;9.0 8.6+PTX")
    assert targets.cuda_architectures() == ["75", "86", "90a"]
    assert targets.cuda_architectures(least=80) == ["86", "90a"]
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "Ampere")
    with pytest.raises(BuildError, match="holds 'Ampere'"):
        targets.cuda_architectures()
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST")
    with pytest.raises(BuildError, match="set TORCH_CUDA_ARCH_LIST"):
        targets.cuda_architectures()


def test_info_tells_built_from_unbuilt(request):
    assert status(build_now=True)["cpu"]["library"].startswith("built")
    request.getfixturevalue("cache")
    report = status()["cpu"]
    assert report["library"].startswith("not built yet")
    assert report["3x3, 64 channels"] == "packed_winograd forward, packed_winograd backward"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 compiler")
def test_the_avx512_form_compiles():
    target = targets.cpu_target("avx512_bf16")
    subprocess.run(
        [*target.compile, f"-I{build.CSRC}", "-fsyntax-only", *target.sources], check=True
    )


def test_a_wheel_with_a_cmake_library_runs_without_a_compiler(tmp_path):
    """The wheel holds every source; CMake's portable library serves it, outside the checkout."""
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in "dnc_ext", "csrc":
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("prebuilt"))
    for file in "CMakeLists.txt", "LICENSE", "README.md", "pyproject.toml", "setup.py":
        shutil.copy(ROOT / file, source)

    def run(*command, cwd=tmp_path, **environment):
        result = subprocess.run(
            command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    code = f"from setuptools import build_meta; build_meta.build_wheel({str(tmp_path)!r})"
    run(sys.executable, "-c", code, cwd=source, CXX="false", CC="false")
    (wheel,) = tmp_path.glob("*-none-any.whl")
    zipfile.ZipFile(wheel).extractall(site)
    assert source_digest(site / "dnc_ext/csrc") == source_digest()
    ours, shipped = ({f.name for f in at.glob("dnc_ext/labeling/static/*")} for at in (ROOT, site))
    assert shipped == ours

    import cmake

    program = Path(cmake.CMAKE_BIN_DIR) / "cmake"
    options = f"-DPython_EXECUTABLE={sys.executable}", "-DDNC_ISAS=portable", "-DDNC_OPTIMIZE=-O0"
    run(program, "-S", source, "-B", "build", *options, PYTHONPATH=str(site))
    run(program, "--build", "build", "-j", "2")
    run(program, "--install", "build")

    check = """
import torch, dnc_ext.cli
layer, x = dnc_ext.AtomConv2d(20, 20, 3, padding=1), torch.randn(2, 20, 6, 6)
for layer.algorithm in "auto", "fused":
    torch.testing.assert_close(layer(x), layer.to_conv()(x), rtol=0, atol=1e-4)
dnc_ext.cli.main(["info", "--json"])
"""
    bare = {"PYTHONPATH": str(site), "CXX": "no-such-compiler", "ATEN_CPU_CAPABILITY": "default"}
    report = json.loads(run(sys.executable, "-c", check, **bare))
    assert report["cpu"]["library"].startswith(f"built ahead of time: {site}")
