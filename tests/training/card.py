"""A stand-in for a CUDA card, whose tensors lie on the CPU and which has none of our kernels.

As on a card, a graph replays the recorded operations on the recorded memory and runs no Python, a
wait for the device spoils a capture, and a spoilt capture does not give the stream back.
"""

from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dnc_ext.layers import fast_path
from dnc_ext.ops import native, precision
from dnc_ext.training import loop

aten = torch.ops.aten
WAITS = (aten._local_scalar_dense, aten.nonzero, aten._unique2, aten.equal, aten.masked_select)


class Operations(TorchDispatchMode):
    """Lists what runs, as (operation, arguments, keywords, results)."""

    def __init__(self):
        super().__init__()
        self.ran = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        results = func(*args, **kwargs or {})
        if func.namespace != "profiler":
            self.ran.append((func, args, kwargs or {}, results))
        return results

    def waits(self):
        return [func for func, *_ in self.ran if func.overloadpacket in WAITS]

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, recorded in self.ran:
            if not func.is_view:
                results = tree_leaves(func(*args, **kwargs))
                for old, new in zip(tree_leaves(recorded), results, strict=True):
                    if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                        old.data.copy_(new)


class Stream:
    def wait_stream(self, other):
        pass


class Card:
    def __init__(self, monkeypatch, capability=(9, 0)):
        self.stream = self.first_stream = Stream()
        self.capturing = self.generator_spoilt = False
        self.sync_mode = 0
        generator = SimpleNamespace(
            clone_state=lambda: self.generator_spoilt,
            graphsafe_set_state=lambda state: setattr(self, "generator_spoilt", state),
        )
        for name, value in {
            "Stream": Stream,
            "CUDAGraph": Operations,
            "current_stream": lambda: self.stream,
            "current_device": lambda: 0,
            "default_generators": [generator],
            "stream": self.on_stream,
            "graph": self.capture,
            "get_sync_debug_mode": lambda: self.sync_mode,
            "set_sync_debug_mode": lambda mode: setattr(self, "sync_mode", mode),
            "get_device_capability": lambda device=None: capability,
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)
        monkeypatch.setattr(native, "available", lambda device: False)
        monkeypatch.setattr(loop, "has_graphs", lambda device: True)
        monkeypatch.setattr(
            fast_path,
            "resolve_precision",
            lambda name, device: precision.resolve_precision(name, torch.device("cuda")),
        )

    @contextmanager
    def on_stream(self, stream):
        before, self.stream = self.stream, stream
        try:
            yield
        finally:
            self.stream = before

    @contextmanager
    def capture(self, graph, stream):
        before, self.stream = self.stream, stream
        self.capturing = self.generator_spoilt = spoilt = True
        try:
            with graph:
                yield
            spoilt = bool(graph.waits())
        finally:
            self.capturing = False
            if spoilt:
                raise RuntimeError("operation failed due to a previous error during capture")
        self.stream, self.generator_spoilt = before, False
