"""Compiles the native libraries on first use, into a cache that processes can share.

Each file in it is named by all that can change it.
"""

import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import pybind11
from filelock import FileLock
from platformdirs import user_cache_path

from dnc_ext.errors import BuildError, failing_as
from dnc_ext.ops.build import tools
from dnc_ext.ops.build.sources import CSRC, content_digest

_BINDINGS_FLAGS = ("-std=c++20", "-O1", "-fPIC", "-fvisibility=hidden")


@dataclass(frozen=True)
class Target:
    """A library: bindings.cpp, and `sources` compiled by `compile`, joined by `link`."""

    name: str
    sources: tuple[Path, ...]
    compile: tuple[str, ...]
    link: tuple[str, ...]
    include: tuple[Path, ...] = (CSRC,)

    @property
    def path(self) -> Path:
        """The library's place in the cache."""
        return _steps(self)[-1].output


@dataclass(frozen=True)
class _Step:
    output: Path
    command: tuple[str, ...]  # without "-o"


def cache_folder() -> Path:
    if folder := os.environ.get("DNC_EXT_CACHE"):
        return Path(folder).expanduser().absolute()
    return user_cache_path("dnc_ext", appauthor=False)


def build(target: Target) -> Path:
    """Returns the library's path, compiling first whatever the cache lacks."""
    (result,) = build_all([target])
    if isinstance(result, BuildError):
        raise result
    return result


def build_all(targets: Sequence[Target]) -> list[Path | BuildError]:
    """Builds side by side. Gives each library's path, or the error that stopped that one alone."""
    plans = {target: _steps(target) for target in targets}
    what, remedy = f"cannot build in {cache_folder()}", "set DNC_EXT_CACHE to a writable folder"
    with failing_as(what, OSError, remedy=remedy, kind=BuildError), ExitStack() as locks:
        for path in sorted({steps[-1].output for steps in plans.values()}):
            if _is_due(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                locks.enter_context(FileLock(path.with_suffix(".lock")))
        due = {target: steps for target, steps in plans.items() if _is_due(steps[-1].output)}
        if due:
            names = ", ".join(target.name for target in due)
            print(f"dnc_ext: building the {names} kernels, once", file=sys.stderr)
            _run_plans(list(due.values()))
        return [_outcome(target.name, plans[target][-1].output) for target in targets]


def import_library(path: Path) -> ModuleType:
    # The name's first part keeps libraries apart; its last part finds the entry point.
    spec = importlib.util.spec_from_file_location(f"{path.stem}.dnc_native", path)
    assert spec is not None
    assert spec.loader is not None
    remedy = "delete it to build it again"
    with failing_as(f"cannot load {path}", ImportError, remedy=remedy, kind=BuildError):
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    return module


def _steps(target: Target) -> list[_Step]:
    """A step for each object, then the link. Only the bindings depend on Python."""
    host = tools.host_compiler()
    host_identity = platform.machine(), tools.version(host)
    identity: list[object] = [host_identity, target.compile[1:]]
    if target.compile[0] != host[0]:  # nvcc, which also reads flags from these variables
        added = [os.environ.get(f"NVCC_{end}_FLAGS") for end in ("PREPEND", "APPEND")]
        identity += [tools.version(target.compile[:1]), added]

    def place(stem: str, suffix: str, *identity: object) -> Path:
        key = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
        return cache_folder() / ("objects" if suffix == ".o" else "") / f"{stem}-{key}{suffix}"

    bindings = CSRC / "bindings.cpp"
    python = pybind11.__version__, sysconfig.get_config_var("EXT_SUFFIX")
    python_includes = f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"
    command = (*host, *_BINDINGS_FLAGS)
    output = place("bindings", ".o", content_digest(bindings), host_identity, command[1:], python)
    steps = [_Step(output, (*command, *python_includes, "-c", str(bindings)))]

    includes = [f"-I{folder}" for folder in target.include]
    for source in target.sources:
        output = place(source.stem, ".o", content_digest(source, target.include), identity)
        steps.append(_Step(output, (*target.compile, *includes, "-c", str(source))))

    # Relative to the private folder: nvcc's shell would expand a $ in the cache's path.
    objects = [f"../objects/{step.output.name}" for step in steps]
    output = place(target.name, ".so", objects, target.link[1:])
    return [*steps, _Step(output, (*target.link, "-shared", *objects))]


def _is_due(library: Path) -> bool:
    """A mismatch of tools is remembered by its log, whose name changes with their versions."""
    log = library.with_suffix(".log")
    return not library.exists() and not (log.exists() and tools.mismatch(log.read_text("utf-8")))


def _outcome(name: str, library: Path) -> Path | BuildError:
    if library.exists():
        return library
    log = library.with_suffix(".log")
    output = log.read_text("utf-8")
    cause = tools.mismatch(output) or tools.first_error(output)
    return BuildError(f"the {name} kernels did not compile: {cause} (log: {log})")


def _run_plans(plans: list[list[_Step]]) -> None:
    """Leaves a library or a log for each plan."""
    from joblib import cpu_count  # heeds a container's quota, and is slow to import

    jobs = os.environ.get("MAX_JOBS") or str(min(cpu_count(), 8))
    if not jobs.strip().isdecimal() or not int(jobs):
        raise BuildError(f"MAX_JOBS must be a whole number above 0, not {jobs!r}")
    pool = ThreadPoolExecutor(int(jobs))
    try:
        objects = dict.fromkeys(step for steps in plans for step in steps[:-1])
        faults = dict(zip(objects, pool.map(_compile, objects), strict=True))

        def link(steps: list[_Step]) -> None:
            if fault := "".join(faults[step] for step in steps[:-1]) or _run(steps[-1]):
                steps[-1].output.with_suffix(".log").write_text(fault, "utf-8")

        list(pool.map(link, plans))
    finally:
        pool.shutdown(cancel_futures=True)  # after Ctrl-C, start no further compiler


def _compile(step: _Step) -> str:
    step.output.parent.mkdir(exist_ok=True)
    with FileLock(step.output.with_suffix(".lock")):
        return "" if step.output.exists() else _run(step)


def _run(step: _Step) -> str:
    """Makes the step's output, whose lock the caller holds. Returns what went wrong, if anything.

    The file is made in a private folder and renamed into place, so a killed build leaves nothing
    to load. The lock only saves work, and the system frees it when its holder dies.
    """
    folder, prefix = step.output.parent, f"{step.output.stem}.tmp"
    for abandoned in folder.glob(f"{prefix}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=folder) as private:
        command = [*step.command, "-o", step.output.name]
        result = subprocess.run(
            command, cwd=private, capture_output=True, text=True, errors="replace"
        )
        if result.returncode != 0:
            return f"{shlex.join(command)}\n{result.stdout}{result.stderr}"
        Path(private, step.output.name).replace(step.output)
    return ""
