"""The import paths of version 0.1, which programs and pickled models still name."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

# An old module, and the modules that hold its names now.
MOVED = {
    "backbones": ["models"],
    "backbones.few_shot": ["models.few_shot"],
    "backbones.preprocessing": ["models"],
    "conform": ["recipes", "training"],
    "conform.loop": ["training.loop"],
    "conform.recipe": ["training.recipe"],
    "fewshot.embedding": ["inference.embedding"],
    "fewshot.prediction": ["inference.prediction"],
}


class OldModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if module := sys.modules.get(f"{self.__name__}.{name}"):
            return module
        for home in () if name.startswith("__") else MOVED[self.__name__.partition(".")[2]]:
            if hasattr(module := import_module(f"dnc_ext.{home}"), name):
                return getattr(module, name)
        raise AttributeError(f"module '{self.__name__}' has no attribute '{name}'")


# Since they count as imported, `dnc_ext.conform` never hides the function of that name.
sys.modules.update({f"dnc_ext.{old}": OldModule(f"dnc_ext.{old}") for old in MOVED})
backbones = sys.modules["dnc_ext.backbones"]
