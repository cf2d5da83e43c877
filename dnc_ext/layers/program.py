"""Runs an fx graph with less work for each node than fx's interpreter does."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

from torch import Tensor, fx, nn
from torch.fx.node import map_arg


class Program:
    """A graph of one input. Unlike a GraphModule, it reads the holder's tensors at each call."""

    def __init__(self, holder: nn.Module, graph: fx.Graph) -> None:
        self._input, *nodes, self._output = graph.nodes
        last_readers = {source: node for node in graph.nodes for source in node.all_input_nodes}
        self._lines = [
            (
                node,
                _function(holder, node),
                [source for source in node.all_input_nodes if last_readers[source] is node],
            )
            for node in nodes
        ]

    def __call__(self, x: Tensor) -> Any:
        values: dict[fx.Node, Any] = {self._input: x}
        read = values.__getitem__
        for node, function, spent in self._lines:
            values[node] = function(*map_arg(node.args, read), **map_arg(node.kwargs, read))
            for source in spent:
                del values[source]
        return map_arg(self._output.args[0], read)


def _function(holder: nn.Module, node: fx.Node) -> Callable[..., Any]:
    if callable(target := node.target):
        return target
    if node.op == "call_module":
        return holder.get_submodule(target)
    if node.op == "get_attr":
        return partial(attrgetter(target), holder)
    if target in ("view", "view_as"):
        return partial(_view, target)
    return lambda subject, *args, **kwargs: getattr(subject, target)(*args, **kwargs)


def _view(method: str, subject: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Our maps are channels-last, where the model's author may have counted on torch's order."""
    try:
        return getattr(subject, method)(*args, **kwargs)
    except RuntimeError:
        return getattr(subject.contiguous(), method)(*args, **kwargs)
