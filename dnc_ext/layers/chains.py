"""Rewrites a graph so that each chain of layers that one kernel can run is one step."""

import operator
from collections.abc import Callable
from functools import partial, update_wrapper
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from dnc_ext.layers.atom_conv import AtomConv2d
from dnc_ext.layers.atom_linear import AtomLinear, AtomPointwise
from dnc_ext.layers.blocks import Block
from dnc_ext.layers.recognising import recognised
from dnc_ext.layers.replacing import is_timms, is_watched
from dnc_ext.layers.steps import Packing, run_norm, run_packed, run_stem
from dnc_ext.layers.tracing import is_frozen_norm, is_packable
from dnc_ext.layers.updated import UpdatedLayer
from dnc_ext.ops.norm import Window

ADDS = (operator.add, operator.iadd, torch.add, "add", "add_")
RELUS = (F.relu, F.relu_, torch.relu, torch.relu_, "relu", "relu_")
CONVOLUTIONS = (nn.Conv2d, AtomConv2d, AtomPointwise)
# Modules that never write to their input.
READERS = (*CONVOLUTIONS, nn.Linear, AtomLinear, nn.BatchNorm2d, nn.GroupNorm, nn.Identity)
POOLS = (nn.AvgPool2d, nn.MaxPool2d, nn.AdaptiveAvgPool2d)


class Chains:
    """Rewrites `graph` in place. `norms` and `packed` count the calls that steps took over."""

    def __init__(self, holder: nn.Module, graph: fx.Graph, packing: Packing, packs: bool) -> None:
        self.holder, self.graph, self.packing = holder, graph, packing
        self.norms = self.packed = 0
        self.outputs: list[fx.Node] = []
        for node in list(graph.nodes):
            if type(self._module(node)) is nn.Identity and len(node.args) == 1:
                node.replace_all_uses_with(node.all_input_nodes[0])
                graph.erase_node(node)
        for node in graph.nodes:  # which skips the nodes that a chain has erased
            module = self._module(node)
            if packs and module is not None and node.args and (block := recognised(module)):
                self._take_over(node, block)
            elif packs and is_packable(module) and len(node.args) == 1:
                self._join_layer(node)
            elif self._is_norm(node):
                self._join_norm(node)
        for output in self.outputs:
            self._fork(output)

    def _take_over(self, node: fx.Node, block: Block) -> None:
        step = partial(block.run, self.packing)
        node.op, node.target = "call_function", update_wrapper(step, step.func)
        self.packed += block.layers

    def _join_layer(self, layer: fx.Node) -> None:
        """layer → norm [→ add] [→ ReLU], or layer [→ ReLU or GELU]."""
        chain, norm, residual = [layer], None, None
        convolves = type(self._module(layer)) in CONVOLUTIONS
        if convolves and (node := self._next(chain)) and self._is_norm(node):
            chain.append(norm := node)
            residual = self._take_add(chain)
        activation = "relu" if self._take(chain, self._is_relu) else None
        if len(chain) == 1 and self._take(chain, self._is_gelu):
            activation = "gelu"
        self.packed += 1
        self.norms += norm is not None
        step = partial(run_packed, self.packing, self._module(layer), norm and self._module(norm))
        self._replace(chain, step, (layer.args[0], residual, activation))

    def _join_norm(self, norm: fx.Node) -> None:
        """[stem →] norm [→ add] [→ ReLU] [→ max-pool]."""
        chain = [norm]
        residual = self._take_add(chain)
        relu, pool = self._take(chain, self._is_relu) or False, self._take(chain, self._window)
        (source,) = norm.all_input_nodes
        self.norms += 1
        if pool and residual is None and self._is_stem(source, chain):
            step = partial(run_stem, self.packing, self._module(source), self._module(norm))
            self._replace([source, *chain], step, (*source.args, relu, pool))
        else:
            step = partial(run_norm, self._module(norm))
            self._replace(chain, step, (source, residual, relu, pool))

    def _take(self, chain: list[fx.Node], read: Callable[[fx.Node], Any]) -> Any:
        """Lengthens the chain by its next node, if `read` finds something in it."""
        if (node := self._next(chain)) and (found := read(node)):
            chain.append(node)
            return found
        return None

    def _take_add(self, chain: list[fx.Node]) -> Any:
        return self._take(chain, partial(self._residual, norm=chain[-1]))

    def _replace(self, chain: list[fx.Node], step: partial[Any], arguments: Any) -> None:
        with self.graph.inserting_before(chain[-1]):
            call = self.graph.call_function(update_wrapper(step, step.func), arguments)
            self.outputs.append(self.graph.call_function(operator.getitem, (call, 0)))
        call.meta["step"] = True
        chain[-1].replace_all_uses_with(self.outputs[-1])
        for node in reversed(chain):
            self.graph.erase_node(node)

    def _fork(self, output: fx.Node) -> None:
        """Gives the second of two readers the output's alias, if neither writes to it."""
        if len(output.users) == 2 and all(map(self._only_reads, output.users)):
            with self.graph.inserting_after(output):
                alias = self.graph.call_function(operator.getitem, (output.args[0], 1))
            max(output.users).replace_input_with(output, alias)

    def _next(self, chain: list[fx.Node]) -> fx.Node | None:
        """The only reader of the chain's end, if the whole chain can wait until it runs."""
        if len(chain[-1].users) != 1:
            return None
        (reader,) = chain[-1].users
        # Any write in between counts, since the graph does not say which tensors share memory.
        node = chain[0].next
        while node is not reader:
            if node not in chain and self._may_write(node):
                return None
            node = node.next
        return reader

    def _may_write(self, node: fx.Node) -> bool:
        if node.op == "call_module":
            return not (self._is_norm(node) or _never_writes(self._module(node)))
        harmless = getattr, operator.getitem, "size"
        return not (node.op == "get_attr" or "step" in node.meta or _calls(node, harmless))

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
        return "step" in node.meta or type(module) in CONVOLUTIONS

    def _is_relu(self, node: fx.Node) -> bool:
        return type(self._module(node)) is nn.ReLU or _calls(node, RELUS)

    def _is_gelu(self, node: fx.Node) -> bool:
        module = self._module(node)
        return module.approximate == "none" if type(module) is nn.GELU else is_timms(module, "GELU")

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


def _never_writes(module: nn.Module | None) -> bool:
    if module is None or is_watched(module):
        return False
    if isinstance(module, UpdatedLayer):
        return _never_writes(module.base)
    if type(module) is nn.Sequential:
        return all(map(_never_writes, module))
    return type(module) in (*READERS, *POOLS)


def _calls(node: fx.Node, targets: tuple[Any, ...]) -> bool:
    return node.op in ("call_function", "call_method") and node.target in targets
