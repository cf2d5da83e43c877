"""FastPath: a faster way to call a model, at a chosen precision."""

from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, fx, nn

from dnc_ext.layers.atom_conv import AtomConv2d
from dnc_ext.layers.chains import join_chains
from dnc_ext.layers.tracing import UntraceableError, is_watched, trace
from dnc_ext.ops.precision import check_precision, resolve_precision


@dataclass(frozen=True)
class Coverage:
    norms: int  # how many BatchNorm calls are joined with their neighbours
    refusal: str | None = None  # if none is, why


class FastPath(nn.Module):
    """Calls `model` through a graph, traced anew when its modules, modes or hooks change.

    The model's modules are shared and left as they are; those with hooks run as themselves.
    `estimate` lets the atoms' gradient come from a part of the batch.
    """

    def __init__(
        self, model: nn.Module, precision: str = "float32", estimate: bool = False
    ) -> None:
        super().__init__()
        check_precision(precision)
        self.model, self.estimate, self._asked = model, estimate, precision
        self.training = model.training
        self._state: list[tuple[nn.Module, bool, bool]] = []
        self._traced: tuple[nn.Module, fx.Graph] | None = None
        self._coverage = Coverage(0)

    @property
    def precision(self) -> str:
        """What the precision that was asked for means on the model's device."""
        return resolve_precision(self._asked, self._device)

    @property
    def dtype(self) -> torch.dtype:
        """The best dtype for inputs. float32 always serves."""
        narrow = {"bfloat16": torch.bfloat16, "float16": torch.float16}
        return narrow.get(self.precision, torch.float32)

    @property
    def kernels(self) -> dict[str, int]:
        """How many layers each kernel served in the last training call, or else the last call."""
        plans = (m.plan for m in self.model.modules() if isinstance(m, AtomConv2d) and m.plan)
        return dict(Counter(name for plan in plans for name in dict.fromkeys(plan)))

    @property
    def coverage(self) -> Coverage:
        """What is joined in the model as it stands."""
        self._refresh()
        return self._coverage

    fusion = coverage  # its name in release 0.1

    def forward(self, x: Tensor) -> Any:
        self._refresh()
        with self._autocast():
            if self._traced is None:
                return self.model(x)
            holder, graph = self._traced
            interpreter = fx.Interpreter(holder, graph=graph)
            interpreter.extra_traceback = False  # a layer's error keeps its own words
            return interpreter.run(x)

    @property
    def _device(self) -> torch.device:
        first = next(chain(self.model.parameters(), self.model.buffers()), None)
        return torch.device("cpu") if first is None else first.device

    def _autocast(self) -> AbstractContextManager[Any]:
        if self.dtype == torch.float32:
            return nullcontext()
        # A CUDA graph must hold the casts of the weights, so autocast may not keep them.
        return torch.autocast(self._device.type, self.dtype, cache_enabled=False)

    def _refresh(self) -> None:
        state = [(module, module.training, is_watched(module)) for module in self.model.modules()]
        if state == self._state:
            return
        self._state, self._traced = state, None
        try:
            holder, graph = trace(self.model)
        except UntraceableError as error:
            self._coverage = Coverage(0, str(error))
            return
        if norms := join_chains(holder, graph):
            self._traced, self._coverage = (holder, graph), Coverage(norms)
        else:
            reason = "it calls no BatchNorm2d in eval mode that is free of hooks"
            self._coverage = Coverage(0, reason)
