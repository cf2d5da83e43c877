"""Measures the CUDA convolution kernels on this card, each in a process that may safely die."""

import json
import logging
import os
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

import torch
from filelock import FileLock

import dnc_ext
from dnc_ext.errors import warn
from dnc_ext.ops import native
from dnc_ext.ops.conv import card, cuda, timings
from dnc_ext.ops.conv.kernel import ConvShape
from dnc_ext.ops.conv.timings import Timings

TRIAL = (sys.executable, "-m", "dnc_ext.ops.conv.trial")
START_SECONDS, SHAPE_SECONDS = 120, 30  # the time limits: to import torch, and for each shape

log = logging.getLogger(__name__)


def candidates(shapes: Iterable[ConvShape], device: torch.device) -> dict[str, list[ConvShape]]:
    """The shapes that each kernel takes. `fused` is the general one: it yields to any other."""
    found: dict[str, list[ConvShape]] = {}
    for shape in dict.fromkeys(shapes):
        names = [kernel.name for kernel in cuda.KERNELS if not kernel.refusal(shape, device)]
        for name in names[:-1] or names:
            found.setdefault(name, []).append(shape)
    return found


def unmeasured(shapes: Iterable[ConvShape], device: torch.device) -> list[ConvShape]:
    """Those that a sound kernel takes, and that were never timed on this kind of card."""
    known = timings.known(card.card_of(device))
    sound = (its for name, its in candidates(shapes, device).items() if name not in known.disabled)
    return list(dict.fromkeys(shape for its in sound for shape in its if not known.covers(shape)))


def promising(shapes: Iterable[ConvShape], device: torch.device) -> list[ConvShape]:
    """Those on whose layer a kernel beat cuDNN in the shipped table for this kind of card."""
    table = timings.shipped(card.card_of(device)).costs
    won = {
        layer
        for layer, batches in table.items()
        if any(min(pair) < 1 for costs in batches.values() for pair in costs.values())
    }
    return [shape for shape in shapes if timings.layer_of(shape) in won]


def tune(shapes: Iterable[ConvShape], device: torch.device, *, again: bool = True) -> Timings:
    """Checks and times each kernel on these shapes, and adds the results to this machine's cache.

    A kernel that crashes, hangs or is wrong is disabled, with a warning. Without `again`, only
    unmeasured shapes are timed.
    """
    gpu = card.card_of(device)
    path = timings.tuned_path(gpu)
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):  # two ranks would spoil each other's times
        work = candidates(shapes if again else unmeasured(shapes, device), device)
        tuned = timings.read(path)
        software = f"torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
        tuned.measured_on = f"{gpu.name}, driver {card.driver()}, {software}"
        needs = {
            name: {"cuda", *(part for shape in its for part in cuda.libraries(name, shape.dtype))}
            for name, its in work.items()
        }
        unbuilt = native.prepare(set().union(*needs.values()))
        for name, its in work.items():
            if failures := [unbuilt[part] for part in sorted(needs[name]) if part in unbuilt]:
                warn(f"the {name} kernel is not timed: {failures[0]}")
            elif again or name not in tuned.disabled:
                log.info("Timing the %s kernel on %d layers and batches", name, len(its))
                _measure(name, its, device, tuned)
                timings.write(path, tuned)
        timings.forget()
    return tuned


def _measure(name: str, shapes: list[ConvShape], device: torch.device, tuned: Timings) -> None:
    listed = [[card.precision(shape.dtype), *shape[:-1]] for shape in shapes]
    request = {"kernel": name, "device": str(device), "shapes": listed, "seconds": SHAPE_SECONDS}
    answers, fault = _ask(request, START_SECONDS + SHAPE_SECONDS * len(shapes))
    if "wrong" in answers:
        answers, fault = answers[:-1], "gave a wrong result"
    if fault:
        shape = shapes[min(len(answers), len(shapes) - 1)]
        tuned.disabled[name] = f"{fault} at batch {shape.batch} of {label(timings.layer_of(shape))}"
        warn(f"the {name} kernel is disabled on this card: it {tuned.disabled[name]}")
        return
    if all(answers):  # it has now passed wherever it was asked
        tuned.disabled.pop(name, None)
    for shape, costs in zip(shapes, answers, strict=True):
        if costs:
            tuned.add(timings.layer_of(shape), shape.batch, {name: (costs[0], costs[1])})
        else:
            what = f"batch {shape.batch} of {label(timings.layer_of(shape))}"
            warn(f"too little free GPU memory to time {what}")


def _ask(request: object, limit: float) -> tuple[list, str | None]:
    """The child's answers so far, and how it ended if that was badly."""
    # The child must import this very package, even if it is not an installed one.
    paths = [str(Path(dnc_ext.__file__).parents[1]), *filter(None, [os.getenv("PYTHONPATH")])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    try:
        child = subprocess.run(
            TRIAL,
            input=json.dumps(request),
            env=environment,
            capture_output=True,
            text=True,
            timeout=limit,
        )
    except subprocess.TimeoutExpired:
        return [], "hung"
    lines = [line for line in child.stdout.splitlines() if line.startswith('{"answer"')]
    answers = [json.loads(line)["answer"] for line in lines]
    if child.returncode == 0:
        return answers, None
    if "Timeout (" in child.stderr:
        return answers, "hung"
    errors = [line for line in child.stderr.splitlines() if "Error: " in line]
    return answers, f"crashed ({errors[-1] if errors else f'exit status {child.returncode}'})"


def label(layer: timings.Layer) -> str:
    """Such as "3×3, 64 to 128 channels, 56×56, stride 2, bfloat16"."""
    shape = ConvShape._make([0, *layer[1:], None])
    channels = "depthwise" if shape.depthwise else f"to {shape.out_channels} channels"
    parts = ["{}×{}".format(*shape.kernel_size), f"{shape.in_channels} {channels}"]
    parts += ["{}×{}".format(*shape.size), *[f"stride {shape.stride[0]}"] * (shape.stride[0] > 1)]
    return ", ".join([*parts, str(layer[0])])


def winners(known: Timings) -> dict[str, str]:
    """For each layer and batch that one of our kernels won: which, and by how much."""
    report = {}
    for layer, batches in sorted(known.costs.items()):
        for batch, costs in batches.items():
            sound = {name: c for name, c in costs.items() if name not in known.disabled}
            best = [min([(1.0, ""), *((c[i], n) for n, c in sound.items())]) for i in (0, 1)]
            if any(name for _, name in best):
                ahead, back = (f"{n} {1 / c:.2f}×" if n else "cuDNN" for c, n in best)
                report[f"{label(layer)}, batch {batch}"] = f"{ahead} forward, {back} backward"
    return report
