"""UpdatedLayer: a layer that runs with a trained update added to its frozen weight."""

from typing import Any

import torch
from torch import Tensor, nn

from dnc_ext.layers.atom_conv import AtomConv2d
from dnc_ext.layers.low_rank import Update
from dnc_ext.ops.conv.composed import autocast_dtype, compose


class UpdatedLayer(nn.Module):
    """Calls `base` with `update()` added to its weight or, in an `AtomConv2d`, its coefficients.

    The base runs its own forward and hooks, so a subclass that pads or standardises still does.
    Attributes such as `bias` and `stride` are the base's.
    """

    def __init__(
        self, base: nn.Module, kind: type[Update], rank: int, generator: torch.Generator
    ) -> None:
        super().__init__()
        self.base = base
        self.update = kind(self.source.shape, rank, generator).to(self.source)
        self.training = self.update.training = base.training

    @staticmethod
    def target(base: nn.Module) -> str:
        """The name of the parameter that an update changes."""
        return "coefficients" if isinstance(base, AtomConv2d) else "weight"

    @property
    def source(self) -> Tensor:
        """That parameter, without the update."""
        return getattr(self.base, self.target(self.base))

    @property
    def weight(self) -> Tensor:
        """With the update. Composed at each read, so writing to it changes nothing."""
        updated = self._updated()
        return compose(self.base.atoms, updated) if isinstance(self.base, AtomConv2d) else updated

    def forward(self, x: Tensor) -> Tensor:
        return _forward(self, x)

    def fold(self) -> nn.Module:
        """Adds the update into the base, which is returned and replaces this layer."""
        trains = any(factor.requires_grad for factor in self.update.parameters())
        setattr(self.base, self.target(self.base), nn.Parameter(self._updated().detach(), trains))
        return self.base

    def _updated(self) -> Tensor:
        if autocast_dtype(self.source.device) is None:
            return self.source + self.update()
        with torch.autocast(self.source.device.type, enabled=False):
            return self.source + self.update()

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "base" or name.startswith("_"):
                raise
            return getattr(self.base, name)


@torch.fx.wrap  # one node to a tracer, which cannot follow the swap of a parameter
def _forward(layer: UpdatedLayer, x: Tensor) -> Tensor:
    swapped = {layer.target(layer.base): layer._updated()}
    return torch.func.functional_call(layer.base, swapped, (x,), tie_weights=False)
