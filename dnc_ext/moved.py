"""The import paths of version 0.1, which programs and pickled models still name."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

# An old module, and the modules that hold its names now.
MOVED = {
    "adapt.origin": ["models.info"],
    "backbones": ["models", "moved"],
    "backbones.few_shot": ["models.few_shot"],
    "backbones.preprocessing": ["models", "moved"],
    "conform": ["recipes", "training"],
    "conform.loop": ["training.loop"],
    "conform.recipe": ["training.recipe"],
    "fewshot.embedding": ["inference.embedding"],
    "fewshot.prediction": ["inference.prediction"],
    "layers.fusion": ["layers.fast_path"],
    "ops.conv_kernel": ["ops.conv.kernel"],
}
RENAMED = {"Preprocessing": "InputSpec", "preprocessing_of": "input_spec_of", "fuse": "FastPath"}


class OldModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if module := sys.modules.get(f"{self.__name__}.{name}"):
            return module
        homes = (import_module(f"dnc_ext.{new}") for new in MOVED[self.__name__.partition(".")[2]])
        if name == "__all__":
            names = [each for home in homes for each in getattr(home, "__all__", ())]
            return [n for n in (*names, *RENAMED, "record_preprocessing") if hasattr(self, n)]
        name = RENAMED.get(name, name)
        for module in () if name.startswith("__") else homes:
            if hasattr(module, name):
                return getattr(module, name)
        raise AttributeError(f"module '{self.__name__}' has no attribute '{name}'")


def record_preprocessing(model: Any, preprocessing: Any) -> None:
    backbones.record_input_spec(model, preprocessing)


# Since they count as imported, `dnc_ext.conform` never hides the function of that name.
sys.modules.update({f"dnc_ext.{old}": OldModule(f"dnc_ext.{old}") for old in MOVED})
backbones = sys.modules["dnc_ext.backbones"]
