"""A module as it would be with a moving average of its weights: a target, or a mean teacher."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

KEPT = 0.99  # of the average, at each step


class MovingAverage(nn.Module):
    """Runs `module`, in its present mode, on averaged weights and on its own statistics.

    Frozen weights are shared. The others are buffers here, so among a recipe's heads they are
    saved, resumed and undone, but never trained.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._followed = (module,)  # in a tuple, or it would become a child
        self._trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
        for name, tensor in (*self._trained.items(), *module.named_buffers()):
            self.register_buffer(name.replace(".", ":"), tensor.detach().clone())

    @torch.no_grad()
    def forward(self, x: Tensor) -> Any:
        return torch.func.functional_call(self._followed[0], self._values(), (x,))

    def follow(self) -> None:
        values = self._values()
        averages = [values[name] for name in self._trained]
        get_ema_multi_avg_fn(KEPT)(averages, list(self._trained.values()), None)

    def _values(self) -> dict[str, Tensor]:
        return {name.replace(":", "."): tensor for name, tensor in self.named_buffers()}
