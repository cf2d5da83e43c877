"""Which layers can take a low-rank update, and giving them one."""

from collections import Counter
from collections.abc import Mapping
from typing import Literal

import torch
from torch import nn
from torch.nn.utils import parametrize

from dnc_ext.adapt.surgery import replace_modules
from dnc_ext.layers import AtomConv2d, UpdatedLayer
from dnc_ext.layers.low_rank import Update

Role = Literal["spatial", "1×1", "linear", "coefficients"]


def add_updates(
    model: nn.Module, kind: type[Update], ranks: Mapping[Role, int], generator: torch.Generator
) -> tuple[str, ...]:
    """Wraps each layer whose role has a rank, in place, and returns their names."""
    owners = Counter(p for module in model.modules() for p in module.parameters(recurse=False))
    layers = {}
    for name, module in model.named_modules():
        role = _role(model, name, module)
        # An update would untie a weight with two owners, and one with none is set by a hook.
        if role and role in ranks and owners[getattr(module, UpdatedLayer.target(module))] == 1:
            layers[name] = UpdatedLayer(module, kind, ranks[role], generator)
    replace_modules(model, {layer.base: layer for layer in layers.values()})
    return tuple(layers)


def _role(model: nn.Module, name: str, module: nn.Module) -> Role | None:
    if module is model or parametrize.is_parametrized(module):
        return None
    if isinstance(module, AtomConv2d):
        return "coefficients"
    if isinstance(module, nn.Conv2d):
        if module.kernel_size == (1, 1):
            return "1×1"
        return None if module.stride == module.kernel_size else "spatial"
    return "linear" if isinstance(module, nn.Linear) and not is_in_head(model, name) else None


def is_in_head(model: nn.Module, name: str) -> bool:
    """A block's linear layer sits among convolutions. A head's does not."""
    part = model.get_submodule(name.partition(".")[0])
    return not any(isinstance(module, nn.Conv2d | AtomConv2d) for module in part.modules())
