"""Finds each library on first use, and launches its kernels by name.

The libraries are "cpu", "cuda", and one for each csrc/cuda/conv_*.cu, such as "conv_tiled".
"""

import sysconfig
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from dnc_ext.errors import BuildError, InputError, first_line, warn
from dnc_ext.ops import build
from dnc_ext.ops.build import sources, targets
from dnc_ext.ops.private_torch import assume_constant_result

Argument = Tensor | int | float | Sequence[int] | None


@dataclass
class Found:
    """What this process has learned. A library's entry may be set beforehand, to stand in."""

    libraries: dict[str, ModuleType | str] = field(default_factory=dict)  # or why it is missing
    card_faults: dict[torch.device, str | None] = field(default_factory=dict)
    warned: set[str] = field(default_factory=set)  # of these backends


found = Found()


def backend(device: torch.device) -> str:
    """Whose kernels serve `device`: "cpu", "cuda", or a name for which we have none."""
    return device.type


def prebuilt_path(name: str) -> Path:
    """Where CMake installs library `name` for these sources and this Python."""
    stem = f"cpu_{targets.cpu_isa()}" if name == "cpu" else name
    suffix = sysconfig.get_config_var("EXT_SUFFIX")
    return sources.PREBUILT / f"{stem}-{sources.source_digest()}{suffix}"


def target(name: str) -> build.Target:
    if name == "cpu":
        return targets.cpu_target(targets.cpu_isa())
    if name == "cuda" or name in targets.convolution_libraries().values():
        return targets.cuda_target(name)
    raise BuildError(f"there are no kernels for '{name}' devices, only for cpu and cuda.")


def library(name: str) -> ModuleType:
    """Library `name`, built if need be. A failure is kept, and raised each time."""
    if name not in found.libraries:
        try:
            prebuilt = prebuilt_path(name)
            path = prebuilt if prebuilt.exists() else _build(target(name))
            found.libraries[name] = build.import_library(path)
        except BuildError as error:
            found.libraries[name] = str(error)
            raise
    if isinstance(loaded := found.libraries[name], str):
        raise BuildError(loaded)
    return loaded


def prepare(names: Iterable[str]) -> dict[str, str]:
    """Builds these libraries side by side, and loads none. Returns why each one failed that did."""
    wanted, failures = {}, {}
    for name in names:
        loaded = not isinstance(found.libraries.get(name, ""), str)
        if not (loaded or prebuilt_path(name).exists()):
            try:
                wanted[name] = target(name)
            except BuildError as error:
                failures[name] = str(error)
    for name, result in zip(wanted, build.build_all(list(wanted.values())), strict=True):
        if isinstance(result, BuildError):
            failures[name] = str(result)
    return failures


@assume_constant_result
def available(device: torch.device) -> bool:
    """Whether our kernels can run on `device`. If not, warns once that torch's will."""
    name = backend(device)
    try:
        library(name)
        if name == "cuda":
            _check_card(device)
    except BuildError as error:
        if name not in found.warned:
            found.warned.add(name)
            warn(f"using torch's slower operations; {error}")
        return False
    return True


def is_plain(tensor: object) -> bool:
    """Whether it is an ordinary float32 tensor on the CPU, and not empty."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and isinstance(tensor, Tensor)
        and tensor.dtype == torch.float32
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and tensor.numel() > 0
    )


def launch(kernel: str, **arguments: Argument) -> None:
    """Runs DNC_KERNEL(kernel) on its tensors' device, with torch's threads or current stream.

    Tensors must be contiguous, and the caller allocates the outputs.
    """
    devices = {value.device for value in arguments.values() if isinstance(value, Tensor)}
    if len(devices) != 1:
        names = " and ".join(sorted(map(str, devices)))
        raise InputError(f"{kernel} needs all its tensors on one device, but got {names}")
    (device,) = devices
    launch_on(device, kernel, arguments)


def launch_on(device: torch.device, kernel: str, arguments: dict[str, Argument]) -> None:
    """As `launch`, for a kernel that takes no tensor, or that answers in one on the host."""
    name = backend(device)
    if name == "cuda":
        name = targets.convolution_libraries().get(kernel, name)
    run = library(name).launch
    if device.type == "cuda":
        with torch.cuda.device(device):
            stream = torch.cuda.current_stream()
            run(kernel, arguments, 1, stream.device.index, stream.cuda_stream)
    else:
        run(kernel, arguments, torch.get_num_threads(), 0, 0)


def _build(target: build.Target) -> Path:
    path = build.build(target)
    if targets.WITHOUT_THREADS in target.compile and torch.get_num_threads() > 1:
        warn(
            f"the CPU kernels run on one thread, since {target.compile[0]} has no OpenMP. "
            "Install it (on Debian, libomp-dev), or set CXX to g++."
        )
    return path


def _check_card(device: torch.device) -> None:
    """A library that loads may still not suit the driver or the card. One launch tells."""
    if device not in found.card_faults:
        try:
            launch_on(device, "ping", {})
            found.card_faults[device] = None
        except RuntimeError as error:
            found.card_faults[device] = first_line(error)
    if fault := found.card_faults[device]:
        raise BuildError(
            f"the CUDA kernels cannot run on {device} ({fault}). They need compute capability 7.5 "
            "or later, and an nvcc no newer than the driver."
        )
