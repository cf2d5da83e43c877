"""Runs each frozen BatchNorm, with the residual, ReLU and max-pool after it, as one operation."""

import operator
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from dnc_ext.layers.atom_conv import AtomConv2d
from dnc_ext.layers.tracing import is_frozen_norm, is_watched
from dnc_ext.layers.updated import UpdatedLayer
from dnc_ext.ops.norm import Norm, Window, frozen_norm
from dnc_ext.ops.stem import can_pool_stem, pooled_stem

ADDS = (operator.add, operator.iadd, torch.add, "add", "add_")
RELUS = (F.relu, F.relu_, torch.relu, torch.relu_, "relu", "relu_")


def join_chains(holder: nn.Module, graph: fx.Graph) -> int:
    """Rewrites the graph in place, and returns the number of BatchNorm calls that it took over."""
    return _Rewriter(holder, graph).run()


def _run_norm(
    module: Any, x: Tensor, residual: Tensor | None, relu: bool, pool: Window | None
) -> tuple[Tensor, Tensor]:
    norm = Norm(module.weight, module.bias, module.running_mean, module.running_var, module.eps)
    return frozen_norm(x, norm, residual, relu=relu, pool=pool)


def _run_stem(conv: Any, norm: Any, x: Tensor, relu: bool, pool: Window) -> tuple[Tensor, Tensor]:
    if can_pool_stem(x, conv.weight, norm.weight, conv.padding, pool):
        pooled = pooled_stem(x, conv.weight, norm.weight, conv.stride, conv.padding, pool)
        return _run_norm(norm, pooled, None, relu, None)
    return _run_norm(norm, conv(x), None, relu, pool)


class _Rewriter:
    def __init__(self, holder: nn.Module, graph: fx.Graph) -> None:
        self.holder, self.graph = holder, graph

    def run(self) -> int:
        for node in list(self.graph.nodes):
            if type(self._module(node)) is nn.Identity and len(node.args) == 1:
                node.replace_all_uses_with(node.all_input_nodes[0])
                self.graph.erase_node(node)
        outputs = [self._join(node) for node in list(self.graph.nodes) if self._is_norm(node)]
        for output in outputs:
            self._fork(output)
        return len(outputs)

    def _join(self, norm: fx.Node) -> fx.Node:
        """Makes [stem →] norm [→ add] [→ ReLU] [→ max-pool] one call, and returns its output."""
        chain, residual, relu, pool = [norm], None, False, None
        if (add := self._next(chain)) and (residual := self._residual(add, norm)):
            chain.append(add)
        if (node := self._next(chain)) and (relu := self._is_relu(node)):
            chain.append(node)
        if (node := self._next(chain)) and (pool := self._window(node)):
            chain.append(node)
        (source,) = norm.all_input_nodes
        stem = pool and residual is None and self._is_stem(source, chain)
        with self.graph.inserting_before(chain[-1]):
            module = self.graph.get_attr(str(norm.target))
            if stem:
                chain.insert(0, source)
                conv = self.graph.get_attr(str(source.target))
                call = self.graph.call_function(_run_stem, (conv, module, *source.args, relu, pool))
            else:
                call = self.graph.call_function(_run_norm, (module, source, residual, relu, pool))
            output = self.graph.call_function(operator.getitem, (call, 0))
        chain[-1].replace_all_uses_with(output)
        for node in reversed(chain):
            self.graph.erase_node(node)
        return output

    def _fork(self, output: fx.Node) -> None:
        """Gives the second of two readers the output's twin, if neither writes to it."""
        if len(output.users) == 2 and all(map(self._only_reads, output.users)):
            with self.graph.inserting_after(output):
                twin = self.graph.call_function(operator.getitem, (output.args[0], 1))
            max(output.users).replace_input_with(output, twin)

    def _next(self, chain: list[fx.Node]) -> fx.Node | None:
        """The only reader of the chain's end, if the whole chain can wait until it runs."""
        if len(chain[-1].users) != 1:
            return None
        (reader,) = chain[-1].users
        inputs = {source for node in chain for source in node.all_input_nodes} - set(chain)
        between = (user for source in inputs for user in source.users if chain[0] < user < reader)
        return reader if all(user in chain or self._only_reads(user) for user in between) else None

    def _module(self, node: fx.Node) -> nn.Module | None:
        """The module that a node calls, unless that call must stay."""
        if node.op != "call_module":
            return None
        module = self.holder.get_submodule(str(node.target))
        return None if is_watched(module) else module

    def _is_norm(self, node: fx.Node) -> bool:
        module = self._module(node)
        return module is not None and is_frozen_norm(module)

    def _is_stem(self, node: fx.Node, chain: list[fx.Node]) -> bool:
        """A plain convolution that only the chain reads, with nothing else run in between."""
        conv = self._module(node)
        return (
            type(conv) is nn.Conv2d
            and (conv.groups, conv.dilation, conv.padding_mode) == (1, (1, 1), "zeros")
            and conv.bias is None
            and not isinstance(conv.padding, str)
            and len(node.users) == len(node.args) == 1
            and all(link.next is after for link, after in pairwise([node, *chain]))
        )

    def _only_reads(self, node: fx.Node) -> bool:
        module = self._module(node)
        if isinstance(module, UpdatedLayer) and not is_watched(module.base):
            module = module.base
        return node.target is _run_norm or type(module) in (nn.Conv2d, AtomConv2d)

    def _is_relu(self, node: fx.Node) -> bool:
        return type(self._module(node)) is nn.ReLU or _calls(node, RELUS)

    def _residual(self, add: fx.Node, norm: fx.Node) -> fx.Node | None:
        if not _calls(add, ADDS) or add.kwargs or len(add.all_input_nodes) != 2:
            return None
        first, second = add.all_input_nodes
        if first is norm:
            return second
        return None if add.target in (operator.iadd, "add_") else first  # it writes to `first`

    def _window(self, node: fx.Node) -> Window | None:
        pool = self._module(node)
        if type(pool) is not nn.MaxPool2d or pool.ceil_mode or pool.return_indices:
            return None
        size, stride, padding = pool.kernel_size, pool.stride, pool.padding
        if isinstance(size, int) and isinstance(stride, int) and isinstance(padding, int):
            return Window(size, stride, padding) if pool.dilation == 1 else None
        return None


def _calls(node: fx.Node, targets: tuple[Any, ...]) -> bool:
    return node.op in ("call_function", "call_method") and node.target in targets
