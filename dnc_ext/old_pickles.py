"""All that is kept so that what earlier releases pickled still opens: models, and results.

A pickle names each class by its module, so a class that moves gets a line in `MOVED`. Programs are
not meant to import these paths. Each of our own file formats has a version, and its reader opens
the earlier ones.
"""

import sys
from collections.abc import MutableMapping
from dataclasses import replace
from importlib import import_module
from types import ModuleType
from typing import Any

# A module that is gone, the one that holds its classes now, and those classes.
MOVED: dict[str, tuple[str, tuple[str, ...]]] = {
    "adapt.origin": ("models.info", ("ClosedForm", "Origin")),
    "backbones.few_shot": ("models.few_shot", ("Conv4", "DropBlock", "ResNet12", "_Block")),
    "conform.loop": ("training", ("Training",)),
    "fewshot.prediction": ("inference", ("Predictions",)),
    "ops.conv_kernel": ("ops.conv.kernel", ("Plan",)),
}
GONE_PACKAGES = "backbones", "conform"  # Python imports a module's package first
# Version 0.1 noted each of these in an attribute of its own, `_dnc_NAME`, on the model.
NOTES = "name", "weights", "timm_options", "preprocessing", "origin"


class _OldModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        home, classes = MOVED[self.__name__.removeprefix("dnc_ext.")]
        if name not in classes:
            raise AttributeError(f"module '{self.__name__}' has no attribute '{name}'")
        return getattr(import_module(f"dnc_ext.{home}"), name)


def register_modules() -> None:
    """They count as imported from now on, so the package `conform` never hides that function."""
    for names, kind in (GONE_PACKAGES, ModuleType), (MOVED, _OldModule):
        sys.modules.update({f"dnc_ext.{name}": kind(f"dnc_ext.{name}") for name in names})


def old_notes(attributes: MutableMapping[str, Any]) -> dict[str, Any]:
    """The fields of a `ModelInfo`, from the attributes of a model that version 0.1 pickled."""
    from dnc_ext.models.input_spec import InputSpec  # `import dnc_ext` does not wait for torch

    notes = {name: attributes[f"_dnc_{name}"] for name in NOTES if f"_dnc_{name}" in attributes}
    if values := notes.pop("preprocessing", None):
        spec = replace(InputSpec(*values), scale="image" if notes.get("origin") else "fitted")
        notes["input_spec"] = vars(spec)
    return notes


def drop_old_notes(attributes: MutableMapping[str, Any]) -> None:
    for name in NOTES:
        attributes.pop(f"_dnc_{name}", None)
