"""Checks one CUDA kernel against float64, and times it against cuDNN. Runs as a child process.

Reads a JSON request on stdin, and prints one JSON line for each shape.
"""

import faulthandler
import json
import math
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from dnc_ext.ops.conv import composed
from dnc_ext.ops.conv.kernel import Backward, ConvShape, Costs, Kernel
from dnc_ext.ops.conv.table import find_kernel

CALLS, ROTATED_BYTES, MOST_INPUTS, ROUNDS = 20, 200e6, 40, 7
TOLERANCE = 3e-2  # of the largest value: above bf16's rounding, far below a misplaced tap
MARGIN = 1.03  # a smaller gain is noise

Results = Sequence[Tensor | None]
Way = Callable[[Backward], Callable[[], Results]]  # prepares, untimed, the call that is timed


class WrongResultError(Exception):
    pass


class Trial:
    """Random inputs for a layer, enough of them that a run reads from memory and not from L2."""

    def __init__(self, shape: ConvShape, device: torch.device) -> None:
        self.shape, self.device = shape, device
        first = self._draw()
        count = math.ceil(ROTATED_BYTES / sum(tensor.nbytes for tensor in first[:4]))
        count = min(count, MOST_INPUTS) if device.type == "cuda" else 1
        self.inputs = [first, *(self._draw() for _ in range(count - 1))]
        self.calls = max(CALLS, count) if device.type == "cuda" else 1

    def _draw(self) -> Backward:
        shape, m = self.shape, self.shape.num_atoms
        width = shape.in_channels // shape.groups
        with self.device:
            return Backward(
                torch.randn(shape.batch, *shape.out_size, shape.out_channels, dtype=shape.dtype),
                torch.randn(shape.batch, *shape.size, shape.in_channels, dtype=shape.dtype),
                torch.randn(m, *shape.kernel_size) / m**0.5,
                torch.randn(shape.out_channels, width, m) / (width * m) ** 0.5,
                shape,
            )

    @cached_property
    def exact(self) -> Results:
        """y, dX and dD of the first inputs, in float64."""
        grad_y, x, atoms, coefficients = (tensor.double() for tensor in self.inputs[0][:4])
        call = Backward(grad_y, x, atoms, coefficients, self.shape)
        return *forward(composed.KERNEL)(call)(), *composed.KERNEL.backward(call)

    def errors(self, way: Way) -> list[float]:
        """Relative L2 errors of y, of (dX, dD) or of all three. Raises if a value is far off."""
        results = way(self.inputs[0])()
        exact = {1: self.exact[:1], 2: self.exact[1:], 3: self.exact}[len(results)]
        errors = []
        for found, true in zip(results, exact, strict=True):
            assert found is not None
            assert true is not None
            if not (found - true).abs().max() <= TOLERANCE * true.abs().max():
                raise WrongResultError
            errors.append(float((found - true).norm() / true.norm()))
        return errors

    def runner(self, way: Way) -> Callable[[], None]:
        """Makes `self.calls` calls, as one replay of a CUDA graph."""
        calls = [way(self.inputs[i % len(self.inputs)]) for i in range(self.calls)]

        def run() -> None:
            for call in calls:
                call()

        if self.device.type != "cuda":
            return run
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            calls[0]()  # cuDNN's autotuning cannot be captured
            graph.capture_begin()
            run()
            graph.capture_end()
        torch.cuda.current_stream().wait_stream(side)

        def replay(inputs: object = calls) -> None:  # they must outlive the graph
            graph.replay()

        return replay

    def seconds(self, *ways: Way) -> list[float]:
        """Each way's median time for one call. They take turns, so that they share the heat."""
        runs = [self.runner(way) for way in ways]
        rounds = [[self._seconds(run) for run in runs] for _ in range(ROUNDS)]
        return [statistics.median(times) / self.calls for times in zip(*rounds, strict=True)]

    def _seconds(self, run: Callable[[], None]) -> float:
        wait = torch.get_device_module(self.device).synchronize
        wait()
        start = time.perf_counter()
        run()
        wait()
        return time.perf_counter() - start

    def costs(self, kernel: Kernel) -> Costs:
        """Checks the kernel, then times it with all its packing and summing."""
        ours = forward(kernel), backward(kernel)
        for way in ours:
            self.errors(way)
        peers = forward(composed.KERNEL), cudnn_forward, cudnn_backward
        ahead, back, composing, convolving, peer_back = self.seconds(*ours, *peers)
        # If cuDNN keeps the backward pass, K is composed anyway: ours must beat the product alone.
        peer_ahead = composing if back * MARGIN < peer_back else convolving
        return round(MARGIN * ahead / peer_ahead, 3), round(MARGIN * back / peer_back, 3)


def forward(kernel: Kernel) -> Way:
    return lambda call: lambda: (kernel.forward(*call[1:4], None, call.shape),)


def backward(kernel: Kernel) -> Way:
    return lambda call: lambda: kernel.backward(call)


def cudnn_forward(call: Backward) -> Callable[[], Results]:
    kernel = composed.weight_for(call.x.permute(0, 3, 1, 2), call.atoms, call.coefficients)
    return lambda: (composed.forward_with(kernel, call.x, None, call.shape),)


def cudnn_backward(call: Backward) -> Callable[[], Results]:
    """With K left over from the forward pass. It still pays for Aᵀ·dK."""
    kernel = composed.weight_for(call.x.permute(0, 3, 1, 2), call.atoms, call.coefficients)
    return lambda: composed.backward_with(kernel, call)


def main() -> None:
    request = json.load(sys.stdin)
    device = torch.device(request["device"])
    torch.backends.cudnn.benchmark = True
    for precision, *sizes in request["shapes"]:
        # A kernel that never ends holds the GIL's thread; this timer needs neither.
        faulthandler.dump_traceback_later(request["seconds"], exit=True)
        settings = torch.backends.cudnn.conv  # type: ignore[attr-defined]
        settings.fp32_precision = "tf32" if precision == "tf32" else "ieee"
        dtype = getattr(torch, precision.replace("tf32", "float32"))
        shape = ConvShape._make([*(tuple(s) if isinstance(s, list) else s for s in sizes), dtype])
        try:
            with torch.cuda.device(device if device.type == "cuda" else -1):
                kernel = find_kernel(request["kernel"], shape, device)
                answer: object = Trial(shape, device).costs(kernel)
        except WrongResultError:
            answer = "wrong"
        except torch.OutOfMemoryError:
            answer = None  # not the kernel's fault
        print(json.dumps({"answer": answer}), flush=True)
        if answer == "wrong":
            break
    faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    main()
