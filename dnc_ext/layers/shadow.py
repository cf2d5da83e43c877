"""Calls a model that cannot be traced, with other functions in the place of some modules."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from dnc_ext.ops.private_torch import with_children


class Shadow:
    """Each call goes through shallow copies of those modules and their owners, which share all
    else with the model. So the model stays as it is, also for another thread."""

    def __init__(self, model: nn.Module, forwards: Mapping[nn.Module, Callable[..., Any]]) -> None:
        self._model, self._forwards = model, forwards
        self._copied = {m for m in model.modules() if not forwards.keys().isdisjoint(m.modules())}

    def __call__(self, x: Tensor) -> Any:
        copies: list[tuple[nn.Module, nn.Module, dict[str, Any]]] = []

        def copied(module: nn.Module) -> nn.Module:
            if module not in self._copied:
                return module
            clone = with_children(module, copied)
            if module in self._forwards:
                vars(clone)["forward"] = self._forwards[module]
            copies.append((module, clone, dict(vars(clone))))
            return clone

        output = copied(self._model)(x)
        for module, clone, before in copies:  # what a forward has stored on its module
            now = vars(clone).items()
            vars(module).update({k: v for k, v in now if k not in before or before[k] is not v})
        return output
