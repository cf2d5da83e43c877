"""Traces a model down to the layers that we run, and leaves everything else to run as it is."""

import builtins
import operator
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx, nn

from dnc_ext.layers.atom_conv import AtomConv2d
from dnc_ext.layers.atom_linear import AtomLinear, AtomPointwise
from dnc_ext.layers.recognising import recognised
from dnc_ext.layers.replacing import is_timms, is_watched
from dnc_ext.layers.updated import UpdatedLayer
from dnc_ext.ops.conv.cpu import LEAST_CHANNELS


class UntraceableError(Exception):
    """Says why a graph could not stand in for the model."""


def is_packable(module: Any) -> bool:
    """A dense convolution or a linear layer, which `packed_conv` can run."""
    if type(module) in (nn.Linear, AtomLinear, AtomPointwise):
        channels = module.in_features, module.out_features
    elif type(module) in (nn.Conv2d, AtomConv2d):
        if module.groups > 1 or module.padding_mode != "zeros" or isinstance(module.padding, str):
            return False
        channels = module.in_channels, module.out_channels
    else:
        return False
    return min(channels) >= LEAST_CHANNELS and not is_watched(module)


def cuts_patches(module: Any) -> bool:
    """A transformer's first convolution, which `packed_conv` can run despite its few channels."""
    return (
        type(module) is nn.Conv2d
        and module.stride == module.kernel_size
        and (module.padding, module.dilation, module.groups) == ((0, 0), (1, 1), 1)
        and not is_watched(module)
    )


def is_frozen_norm(module: nn.Module) -> bool:
    return (
        (type(module) is nn.BatchNorm2d or is_timms(module, "BatchNormAct2d"))
        and not module.training
        and all(v is not None for v in (module.running_mean, module.weight, module.bias))
        and not is_watched(module)
    )


def trace(model: nn.Module, packing: bool) -> tuple[nn.Module, fx.Graph]:
    """The holder of the model against which names resolve, and a graph of `model(x)`.

    A node that calls a frozen norm stands for its normalisation alone, without timm's activation.
    With `packing`, the graph also reaches each packable layer and each block that we know.
    """
    holder = nn.Sequential(model)  # fx stores constants on the root, which must not be the user's
    attributes = {module: dict(vars(module)) for module in model.modules()}
    generators = torch.get_rng_state(), random.getstate()
    try:
        with torch.enable_grad(), _refusing_type_tests():
            graph = _Tracer(packing).trace(holder)
    except Exception as error:  # a forward may raise anything when it is given a proxy
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise UntraceableError(f"torch.fx cannot trace it: {reason}") from error
    finally:
        changed = [module for module, saved in attributes.items() if _restore(module, saved)]
        drew = not torch.get_rng_state().equal(generators[0]) or random.getstate() != generators[1]
        torch.set_rng_state(generators[0])
        random.setstate(generators[1])
    if drew:
        raise UntraceableError("its forward draws random numbers, which a graph would fix")
    if changed:
        raise UntraceableError(f"{type(changed[0]).__name__} sets attributes in its forward")
    return holder, graph


def _restore(module: nn.Module, saved: dict[str, Any]) -> bool:
    """Undoes what a forward stored on its module, and says whether there was anything."""
    now = vars(module)
    changed = now.keys() != saved.keys() or any(now[name] is not saved[name] for name in saved)
    if changed:
        now.clear()
        now.update(saved)
    return changed


@contextmanager
def _refusing_type_tests() -> Iterator[None]:
    """A proxy is no Tensor, so a forward that asks would be traced down the wrong branch.

    Python gives the proxy no say in `isinstance`, so the function itself is replaced meanwhile.
    """
    usual, tensor = builtins.isinstance, torch.empty(0)

    def watchful(value: Any, kinds: Any) -> bool:
        if usual(value, kinds):
            return True
        if usual(value, fx.Proxy) and usual(tensor, kinds):
            caller = sys._getframe(1)
            in_torch = caller.f_globals.get("__name__", "").partition(".")[0] == "torch"
            if not in_torch or caller.f_code is torch.is_tensor.__code__:
                raise UntraceableError("its forward asks whether a value is a tensor")
        return False

    vars(builtins)["isinstance"] = watchful
    try:
        yield
    finally:
        vars(builtins)["isinstance"] = usual


def _contexts() -> tuple[bool, int]:
    """Whether gradients are on, and how many autocast blocks are open."""
    torch.autocast_increment_nesting()
    return torch.is_grad_enabled(), torch.autocast_decrement_nesting()


def _in_place(function: Callable[[Any, Any], Any]) -> Callable[[fx.Proxy, Any], fx.Proxy]:
    return lambda self, other: self.tracer.create_proxy(
        "call_function", function, (self, other), {}
    )


class _Proxy(fx.Proxy):
    """fx records `a += b` as `a + b`, which differs where `a` has another name."""

    __iadd__ = _in_place(operator.iadd)
    __isub__ = _in_place(operator.isub)
    __imul__ = _in_place(operator.imul)
    __itruediv__ = _in_place(operator.itruediv)
    __ifloordiv__ = _in_place(operator.ifloordiv)
    __imod__ = _in_place(operator.imod)
    __ipow__ = _in_place(operator.ipow)
    __iand__ = _in_place(operator.iand)
    __ior__ = _in_place(operator.ior)
    __ixor__ = _in_place(operator.ixor)
    __ilshift__ = _in_place(operator.ilshift)
    __irshift__ = _in_place(operator.irshift)

    def __getattr__(self, name: str) -> Any:
        """A proxy has every attribute, so `hasattr` would always say yes."""
        if not (name.startswith("_") or hasattr(torch.Tensor, name)):
            raise UntraceableError(f"its forward looks for '{name}', which a tensor lacks")
        return super().__getattr__(name)


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True  # or what is computed from a buffer would be frozen

    def __init__(self, packing: bool) -> None:
        super().__init__()
        self.packing, self.contexts = packing, _contexts()

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        if _contexts() != self.contexts:
            raise UntraceableError("its forward enters no_grad or autocast, which a graph forgets")
        return super().create_node(*args, **kwargs)

    def call_module(self, m: Any, forward: Any, args: Any, kwargs: Any) -> Any:
        if not is_frozen_norm(m):
            return super().call_module(m, forward, args, kwargs)
        y = self.create_proxy("call_module", self.path_of_module(m), (*args, *kwargs.values()), {})
        return m.act(m.drop(y)) if is_timms(m, "BatchNormAct2d") else y

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        if self.packing and recognised(m):
            return True
        inside = (module for module in m.modules() if module is not m)
        ours = (is_frozen_norm(x) or (self.packing and is_packable(x)) for x in inside)
        return is_watched(m) or isinstance(m, UpdatedLayer) or not any(ours)
