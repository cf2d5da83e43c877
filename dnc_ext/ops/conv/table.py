"""The table of kernels, and the one chooser: for each pass, the cheapest row that accepts it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from dnc_ext.errors import InputError, require_one_of
from dnc_ext.ops import native
from dnc_ext.ops.conv import composed, cpu, cuda
from dnc_ext.ops.conv.kernel import ConvShape, Kernel, Plan
from dnc_ext.ops.private_torch import under_torch_func

ALGORITHMS = ("auto", "fused", "composed")
COMPOSED = Plan("composed", "composed")

KERNELS: dict[str, dict[str, Kernel]] = {
    backend: {kernel.name: kernel for kernel in (composed.KERNEL, *rows)}
    for backend, rows in {"cpu": cpu.KERNELS, "cuda": cuda.KERNELS}.items()
}

_recorded: ContextVar[list[ConvShape] | None] = ContextVar("recorded", default=None)


def check_algorithm(algorithm: str) -> None:
    require_one_of("algorithm", algorithm, ALGORITHMS)


def make_plan(algorithm: str, shape: ConvShape, device: torch.device) -> Plan:
    """The kernels that `algorithm` stands for, among those that can be built here."""
    check_algorithm(algorithm)
    if algorithm == "composed" or device.type == "meta":
        return COMPOSED
    if under_torch_func():
        if algorithm == "fused":
            raise InputError("the fused kernel cannot run under torch.func: use algorithm='auto'")
        return COMPOSED
    if algorithm == "fused":
        return Plan("fused", "fused")
    if not native.available(device):
        return COMPOSED
    if not torch.compiler.is_compiling() and (shapes := _recorded.get()) is not None:
        shapes.append(shape)
    plan = choose(shape, device)
    if native.backend(device) == "cuda" and not cuda.can_build(*plan, shape.dtype):
        return COMPOSED
    return plan


def choose(shape: ConvShape, device: torch.device) -> Plan:
    """Builds and launches nothing. A tie goes to the earlier row, and composing is the first."""
    names, costs = ["composed", "composed"], [1.0, 1.0]
    for kernel in KERNELS[native.backend(device)].values():
        if kernel.refusal(shape, device) is None:
            for which, cost in enumerate(kernel.cost(shape, device)):
                if cost < costs[which]:
                    names[which], costs[which] = kernel.name, cost
    return Plan(*names)


def find_kernel(name: str, shape: ConvShape, device: torch.device) -> Kernel:
    if name == "composed" or 0 in (shape.batch, *shape.size):  # ours take no empty map
        return composed.KERNEL
    backend = native.backend(device)
    native.library(backend)  # raises with the remedy
    kernel = KERNELS[backend][name]
    if reason := kernel.refusal(shape, device):
        raise InputError(f"the {name} kernel cannot run this convolution on {backend}: {reason}")
    return kernel


@contextmanager
def recording_shapes() -> Iterator[list[ConvShape]]:
    """Collects the shape of each call that `auto` decides on, which is what a tuning must time."""
    shapes: list[ConvShape] = []
    token = _recorded.set(shapes)
    try:
        yield shapes
    finally:
        _recorded.reset(token)
