"""Records a step as a CUDA graph, whose replay costs the host one launch."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from dnc_ext.errors import first_line, out_of_memory, warn

WARM_UP_RUNS = 2

Work = Callable[[], Tensor]


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def record_cuda_graph(run: Work) -> Work | None:
    """A function that does the work of `run` again on the current GPU, or None after a warning."""
    caller, stream, graph = torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    stream.wait_stream(caller)
    # After a failure, torch.cuda.graph gives back neither the stream nor the generator.
    with torch.cuda.stream(stream):
        for _ in range(WARM_UP_RUNS):  # builds, checks and packs; creates the optimiser's state
            run()
        unspoilt = generator.clone_state()
        try:
            with _refusing_to_wait():  # finds the usual obstacle before it can spoil a capture
                run()
            with torch.cuda.graph(graph, stream=stream):
                result = run()
        except RuntimeError as error:
            generator.graphsafe_set_state(unspoilt)
            # Ending a spoilt capture raises an error of its own.
            cause = error.__context__ if isinstance(error.__context__, RuntimeError) else error
            if out_of_memory(cause):
                raise cause from None
            warn(f"taking slower, eager steps: no CUDA graph can hold one ({first_line(cause)})")
            return None
        finally:
            caller.wait_stream(stream)

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    usual = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode does not find every wait
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(usual)
