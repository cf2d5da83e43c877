"""The import paths of version 0.1, which programs and pickled models still name."""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# An old module, and the modules that hold its names now.
MOVED = {
    "backbones": ["models"],
    "backbones.few_shot": ["models.few_shot"],
    "backbones.preprocessing": ["models.input_spec", "models"],
    "conform": ["recipes", "training"],
    "conform.loop": ["training.loop"],
    "conform.recipe": ["training.recipe"],
    "fewshot.embedding": ["inference.embedding"],
    "fewshot.prediction": ["inference.prediction"],
}


class OldPaths(MetaPathFinder, Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        if package == __package__ and old in MOVED:
            return ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        for home in MOVED[module.__name__.partition(".")[2]]:
            names = vars(importlib.import_module(f"{__package__}.{home}"))
            vars(module).update({k: v for k, v in names.items() if not k.startswith("__")})


sys.meta_path.append(OldPaths())
