"""What a layer that stands in for one of torch's must check and copy."""

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from dnc_ext.ops.private_torch import has_global_hooks, has_hooks


def hidden_behaviour(layer: nn.Module, base: type[nn.Module]) -> str | None:
    """What `layer` does that a plain `base` with its weight would not, if anything."""
    if parametrize.is_parametrized(layer):
        return "its weight is parametrized"
    if isinstance(layer.weight, nn.UninitializedParameter):
        return "it is lazy, and has no weight yet"
    if has_hooks(layer):
        return "it has hooks"
    overrides = any(
        name in vars(layer) or getattr(type(layer), name, None) is not getattr(base, name, None)
        for name in ("forward", "_conv_forward")
    )
    if overrides and not is_timms(layer, "Conv2dSame"):
        return f"{type(layer).__name__} has its own forward"
    return None


def is_watched(module: nn.Module) -> bool:
    """Whether hooks or a patched `forward` need this very module to be called.

    The fast path runs a convolution's or a LayerNorm's forward pre-hooks itself, unless they take
    keywords. That is how a read-out sees the inner layers.
    """
    ours = (
        type(module) is nn.Conv2d or type(module).__name__ == "AtomConv2d" or is_layer_norm(module)
    )
    hooked = has_hooks(module, plain_pre_hooks=not ours)
    return hooked or "forward" in vars(module) or has_global_hooks()


def is_layer_norm(module: nn.Module) -> bool:
    return type(module) is nn.LayerNorm or is_timms(module, "LayerNorm", "LayerNorm2d")


def is_timms(module: object, *names: str) -> bool:
    """Whether it is of such a class of timm's. A model of the user's own need not import timm."""
    return type(module).__name__ in names and type(module).__module__.startswith("timm.")


def copy_as_parameter(values: Tensor, like: Tensor, trains: bool) -> nn.Parameter:
    copy = values.detach().to(like, copy=True, memory_format=torch.contiguous_format)
    return nn.Parameter(copy, trains)
