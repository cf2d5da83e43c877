"""Swapping layers inside a model: giving them low-rank updates, and making them plain again."""

from collections import Counter
from collections.abc import Mapping
from typing import Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from dnc_ext.errors import InputError
from dnc_ext.layers import AtomConv2d, AtomLayer, AtomLinear, UpdatedLayer
from dnc_ext.layers.low_rank import Update
from dnc_ext.models.info import note, origin_of

Model = TypeVar("Model", bound=nn.Module)
Role = Literal["spatial", "1×1", "linear", "coefficients"]


def merge(model: Model) -> Model:
    """Adds each low-rank update to its weight, and makes each divided layer plain, in place.

    The model's state dict then loads into the source architecture without this library. Save
    the adapter first if you want one: a merged model counts as a new source.

    Returns:
        `model`.

    Raises:
        InputError: `model` is a single layer.

    Example:
        >>> torch.save(merge(model).state_dict(), "plain.pt")
    """
    if isinstance(model, AtomConv2d):
        raise InputError("merge works in place on a whole model; for one layer, call to_conv()")
    if isinstance(model, AtomLinear):
        raise InputError("merge works in place on a whole model; for one layer, call to_linear()")
    if isinstance(model, UpdatedLayer):
        raise InputError("merge works in place on a whole model; for one layer, call fold()")
    updated = [module for module in model.modules() if isinstance(module, UpdatedLayer)]
    replace_modules(model, {layer: layer.fold() for layer in updated})
    layers = [module for module in model.modules() if isinstance(module, AtomConv2d)]
    replace_modules(model, {layer: layer.to_conv() for layer in layers})
    linear = [module for module in model.modules() if isinstance(module, AtomLinear)]
    replace_modules(model, {layer: layer.to_linear() for layer in linear})
    for module in filter(origin_of, model.modules()):
        note(module, origin=None)
    return model


def atoms_of(model: nn.Module) -> dict[str, Tensor]:
    """A copy of each layer's atoms. Take one between `prepare` and training, for the report."""
    return {
        name.removesuffix(".base"): layer.atoms.detach().to("cpu", torch.float32, copy=True)
        for name, layer in model.named_modules()
        if isinstance(layer, AtomLayer)
    }


def replace_modules(model: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> None:
    """Swaps each module under every name that it has, so that a shared one stays shared."""
    modules = dict(model.named_modules(remove_duplicate=False))
    for name, module in modules.items():
        if module in replacements:
            parent, _, child = name.rpartition(".")
            setattr(modules[parent], child, replacements[module])
            # transformers compares the input with a count that it keeps beside its stem.
            old, new = (getattr(each, "in_channels", 0) for each in (module, replacements[module]))
            for outer, holder in modules.items() if old != new else ():
                if name.startswith(outer) and vars(holder).get("num_channels") == old:
                    vars(holder)["num_channels"] = new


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
    """A block's linear layer sits among convolutions or attention. A head's does not."""
    part = model.get_submodule(name.partition(".")[0])
    return not any(
        isinstance(module, nn.Conv2d | AtomConv2d) or "Attention" in type(module).__name__
        for module in part.modules()
    )
