"""Adapt a pretrained ConvNet to a new image domain from unlabeled images."""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from dnc_ext import moved as moved

if TYPE_CHECKING:
    from dnc_ext.adapt import Adapters as Adapters
    from dnc_ext.adapt import divide as divide
    from dnc_ext.adapt import load_adapter as load_adapter
    from dnc_ext.adapt import merge as merge
    from dnc_ext.adapt import prepare as prepare
    from dnc_ext.adapt import save_adapter as save_adapter
    from dnc_ext.data import load_images as load_images
    from dnc_ext.fewshot import evaluate as evaluate
    from dnc_ext.inference import embed as embed
    from dnc_ext.inference import predict as predict
    from dnc_ext.layers import AtomConv2d as AtomConv2d
    from dnc_ext.ops.conv import atom_conv2d as atom_conv2d
    from dnc_ext.ops.lasso import lasso as lasso
    from dnc_ext.recipes import conform as conform

__version__ = "0.1.0"

# Each name is imported on first use, so that `dnc --help` does not wait for torch.
_HOMES = {
    "Adapters": "adapt",
    "AtomConv2d": "layers",
    "atom_conv2d": "ops.conv",
    "conform": "recipes",
    "divide": "adapt",
    "embed": "inference",
    "evaluate": "fewshot",
    "lasso": "ops.lasso",
    "load_adapter": "adapt",
    "load_images": "data",
    "merge": "adapt",
    "predict": "inference",
    "prepare": "adapt",
    "save_adapter": "adapt",
}
__all__ = list(_HOMES)


class _Package(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
        vars(self)[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return vars(self)[name]

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the old package `conform` would otherwise hide the function of that name.
        if not (name in _HOMES and isinstance(value, ModuleType)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *_HOMES})


sys.modules[__name__].__class__ = _Package
