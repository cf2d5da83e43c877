"""Swapping layers inside a model."""

from collections.abc import Mapping
from typing import TypeVar

from torch import nn

from dnc_ext.errors import InputError
from dnc_ext.layers import AtomConv2d, UpdatedLayer
from dnc_ext.models.info import note, origin_of

Model = TypeVar("Model", bound=nn.Module)


def merge(model: Model) -> Model:
    """Adds each low-rank update to its weight, and makes each `AtomConv2d` plain, in place.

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
    if isinstance(model, UpdatedLayer):
        raise InputError("merge works in place on a whole model; for one layer, call fold()")
    updated = [module for module in model.modules() if isinstance(module, UpdatedLayer)]
    replace_modules(model, {layer: layer.fold() for layer in updated})
    layers = [module for module in model.modules() if isinstance(module, AtomConv2d)]
    replace_modules(model, {layer: layer.to_conv() for layer in layers})
    for module in filter(origin_of, model.modules()):
        note(module, origin=None)
    return model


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
