"""Proves the GPU path on this card, offline, and writes one short file for a bug report.

python -m bench.gpu_check [--out FILE] [--images CLASS_FOLDERS] [--weights RESNET18] [PART ...]
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from bench.naming import ENDED, STARTED

SECONDS = 530  # for everything
LAST_WORDS_SECONDS = 5
ROOT = Path(__file__).parents[1]
PYTHON = (sys.executable, "-m")
PYTEST = (
    *PYTHON,
    "pytest",
    "-q",
    "--tb=line",
    "--show-capture=no",
    "--disable-warnings",
    "-p",
    "bench.naming",
)
KERNEL_TESTS = [
    f"tests/ops/test_{name}.py" for name in ("conv_cuda", "augment", "norm", "lasso", "probe")
]
SMALL = "not any_shape and not real_layers and not graph"  # a sanitizer slows kernels 100-fold
BENCHMARKS = [f"bench/test_{name}.py" for name in ("cuda_layers", "cuda_step", "divide", "probe")]
TRANSFORMER = "--model=vit_small_patch14_dinov2", "--size=126", "--steps=40"
SANITIZER = (
    "compute-sanitizer",
    "--error-exitcode=1",
    "--print-limit=5",
    "--kernel-name",
    "kns=dnc",
)


class Part(NamedTuple):
    name: str
    command: tuple[str, ...]
    seconds: int
    lines: int = 1  # of its output that the report keeps, if it passes
    environment: tuple[tuple[str, str], ...] = ()


def stages(images: Sequence[str] = (), weights: Sequence[str] = ()) -> list[list[Part]]:
    """The parts of a stage run side by side. Whatever is timed has the card to itself."""
    dnc, tests = (*PYTHON, "dnc_ext"), (*PYTEST, "-p", "no:benchmark", "-m", "gpu")
    small = (*tests, "-k", SMALL, *KERNEL_TESTS)
    exact_bounds = (("PYTORCH_NO_CUDA_MEMORY_CACHING", "1"),)
    benchmarks = (*PYTEST, "--benchmark-only", "--benchmark-quiet", "-k", "cuda", *BENCHMARKS)
    return [
        [Part("build", (*PYTHON, "bench.gpu_build"), 150, 12)],
        [
            Part("tests", (*tests, "-n", "8", "tests"), 180, 1, (("OMP_NUM_THREADS", "1"),)),
            Part("memcheck", (*SANITIZER, "--tool", "memcheck", *small), 150, 2, exact_bounds),
            Part("racecheck", (*SANITIZER, "--tool", "racecheck", *small), 150, 2),
        ],
        [Part("tune", (*dnc, "tune"), 120, 40)],
        [Part("tune-depthwise", (*dnc, "tune", "--model=convnext_tiny"), 90, 25)],
        [Part("job", (*PYTHON, "bench.gpu_job", *images, *weights), 90, 4)],
        [Part("job-transformer", (*PYTHON, "bench.gpu_job", *images, *TRANSFORMER), 60, 4)],
        [Part("benchmarks", benchmarks, 180, 110)],
    ]


def run_part(part: Part, deadline: float) -> tuple[str, str]:
    """Its verdict and output. Everything that it started ends with it."""
    start = time.monotonic()
    if (limit := min(part.seconds, deadline - start)) <= 0:
        return "NOT RUN: no time was left", ""
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    try:
        child = subprocess.Popen(
            part.command,
            cwd=ROOT,
            env=environment | dict(part.environment),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )
    except FileNotFoundError:
        return f"NOT RUN: {part.command[0]} is not installed", ""
    with child, ThreadPoolExecutor(1) as reader:
        output = reader.submit(follow, part.name, child.stdout or ())
        try:
            verdict = "FAILED" if child.wait(limit) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "STOPPED"
            child.send_signal(signal.SIGINT)  # pytest then says what has failed so far
            with suppress(subprocess.TimeoutExpired):
                child.wait(LAST_WORDS_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
    return f"{verdict} after {time.monotonic() - start:.0f} s", output.result()


def follow(name: str, lines: Iterable[str]) -> str:
    """Shows each test as it starts. Gives the other output, and last the tests that never ended."""
    kept, running = [], {}
    for line in lines:
        if line.startswith(STARTED):
            print(f"{name}: {line}", end="", flush=True)
            running[line.removeprefix(STARTED)] = None
        elif line.startswith(ENDED):
            running.pop(line.removeprefix(ENDED), None)
        elif line.strip(" .s\n"):  # not pytest's marks of progress
            kept.append(line)
    return "".join([*kept, *(f"never ended: {test}" for test in running)])


def check(stages: list[list[Part]], out: Path, seconds: float = SECONDS) -> bool:
    """Whether every part passed. The report is rewritten after each stage."""
    deadline, verdicts, details = time.monotonic() + seconds, [], []
    for stage in stages:
        with ThreadPoolExecutor() as pool:
            results = list(pool.map(lambda part: run_part(part, deadline), stage))
        for part, (verdict, output) in zip(stage, results, strict=True):
            verdicts.append(f"{part.name}: {verdict}")
            print(verdicts[-1], flush=True)
            kept = part.lines if verdict.startswith("passed") else part.lines + 25
            lines = [line[:200] for line in output.splitlines() if line.strip()]
            details += ["", f"[{part.name}]", *lines[-kept:]]
        out.write_text("\n".join([*verdicts, *details, ""]), encoding="utf-8")
    return all(": passed" in verdict for verdict in verdicts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="default: all")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.txt"))
    parser.add_argument("--images", type=Path, help="for the main job; default: the digits")
    parser.add_argument("--weights", type=Path, help="ResNet-18's; default: the model cache")
    options = parser.parse_args()
    given = {"images": options.images, "weights": options.weights}.items()
    everything = stages(*([f"--{name}={path.absolute()}"] if path else [] for name, path in given))
    names = [part.name for stage in everything for part in stage]
    if set(options.parts) - set(names):
        parser.error(f"the parts are {', '.join(names)}")
    chosen = [[p for p in stage if p.name in (options.parts or names)] for stage in everything]
    if not torch.cuda.is_available():  # every test would skip, and so pass
        sys.exit(f"torch {torch.__version__} finds no CUDA GPU")
    passed = check(chosen, options.out)
    print(f"wrote {options.out}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
