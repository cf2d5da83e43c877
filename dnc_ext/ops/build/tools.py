"""Finds the compilers, and explains what they say when they do not suit."""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

from dnc_ext.errors import BuildError, failing_as

_GET_NVCC = "Run pip install 'dnc_ext[cuda]'"
_NEWER_NVCC = f"{_GET_NVCC} and unset CUDA_HOME, or set CUDA_HOME to a newer toolkit"

# What a tool prints, and the cause with its remedy. Trying again cannot help with any of these.
_MISMATCHES = {
    r"unsupported GNU version! gcc versions later than (\d+)": (
        rf"nvcc is too old for the host compiler. Set CXX to g++ \1 or earlier. Or: {_NEWER_NVCC}"
    ),
    r"unsupported clang version! clang version must be less than (\d+)": (
        rf"nvcc is too old for the host compiler. Set CXX to a clang below \1. Or: {_NEWER_NVCC}"
    ),
    r"Unsupported gpu architecture '(?:compute|sm)_(\d+)(\d)": (
        rf"nvcc is too old for a GPU of compute capability \1.\2. {_NEWER_NVCC}"
    ),
    r"Value 'c\+\+20' is not defined for option 'std'": (
        f"nvcc is older than 12, and has no C++20. {_NEWER_NVCC}"
    ),
    r"(unrecognized command.line option|invalid value 'c\+\+20' in) .-std=c\+\+20": (
        "the C++ compiler has no C++20. Set CXX to g++ 11 or clang 14, or a later one"
    ),
}


def host_compiler() -> tuple[str, ...]:
    command = tuple(shlex.split(os.environ.get("CXX") or "c++"))
    if shutil.which(command[0]) is None:
        raise BuildError(
            f"no C++ compiler: '{command[0]}' was not found. Install g++ or clang, "
            "set CXX to one, or build ahead of time with CMake."
        )
    return command


def nvcc() -> Path:
    """That of CUDA_HOME, or else of NVIDIA's wheel, which matches torch, or else the system's."""
    homes = [Path(home)] if (home := os.environ.get("CUDA_HOME")) else []
    if wheels := importlib.util.find_spec("nvidia"):
        for folder in wheels.submodule_search_locations or ():
            homes += sorted(Path(folder).glob("cu[0-9]*"), reverse=True)
    folders = [*(str(home / "bin") for home in homes), *os.get_exec_path(), "/usr/local/cuda/bin"]
    if program := shutil.which("nvcc", path=os.pathsep.join(folders)):
        return Path(program)
    raise BuildError(
        f"no CUDA compiler: nvcc was not found, and torch's wheels hold none. {_GET_NVCC} beside "
        "a torch for CUDA 13, or set CUDA_HOME to a toolkit of version 12 or later."
    )


def version(program: tuple[str, ...]) -> str:
    return _ask([*program, "--version"]).stdout


def has_openmp(command: tuple[str, ...]) -> bool:
    """clang takes -fopenmp even where its runtime, which brings the header, is not installed."""
    probe = [*command, "-x", "c++", "-E", "-", "-o", os.devnull]
    return _ask(probe, "#include <omp.h>\n").returncode == 0


def mismatch(output: str) -> str | None:
    """The cause and its remedy, if `output` shows that the tools do not suit each other or us."""
    for pattern, message in _MISMATCHES.items():
        if match := re.search(pattern, output):
            return match.expand(message)
    return None


def first_error(output: str) -> str:
    lines = (line for line in output.splitlines() if re.search(r"\b(error|fatal) *:|\bld: ", line))
    return next(lines, "see the log").strip()


def _ask(command: list[str], text: str = "") -> subprocess.CompletedProcess[str]:
    with failing_as(f"cannot run {command[0]}", OSError, kind=BuildError):
        return subprocess.run(command, input=text, capture_output=True, text=True, errors="replace")
