"""Dense: one or several linear layers of a block, as the one matrix that a chain multiplies by."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dnc_ext.layers.atom_linear import AtomLinear, AtomPointwise
from dnc_ext.layers.updated import UpdatedLayer
from dnc_ext.ops.blocks import compose_on_cpu
from dnc_ext.ops.packed import FilterCache
from dnc_ext.ops.tokens import RUN, Linear, pack_matrix


def is_dense(module: Any) -> bool:
    """Whether it is a plain linear map of each token's channels, in sizes that a chain takes."""
    module = module.base if type(module) is UpdatedLayer else module
    if type(module) in (nn.Conv2d, AtomPointwise):
        geometry = module.kernel_size, module.stride, module.padding, module.groups
        if geometry != ((1, 1), (1, 1), (0, 0), 1):
            return False
    elif type(module) not in (nn.Linear, AtomLinear):
        return False
    return all(count and count % RUN == 0 for count in channels_of(module))


def channels_of(module: Any) -> tuple[int, int]:
    """In and out."""
    if hasattr(module, "in_features"):
        return module.in_features, module.out_features
    return module.in_channels, module.out_channels


class Dense:
    """The outputs of `modules` side by side, times a layer scale, which is (its owner, its name).

    The modules are read at each call, so they may train.
    """

    def __init__(self, modules: Sequence[Any], scale: tuple[nn.Module, str] | None = None) -> None:
        self.modules, self._scale = modules, scale
        self.inputs = channels_of(modules[0])[0]
        self.outputs = sum(channels_of(module)[1] for module in modules)
        self.divided = all(isinstance(module, AtomLinear) for module in modules)

    @property
    def scale(self) -> Tensor | None:
        return getattr(*self._scale) if self._scale else None

    def linear(self, product: int, cache: FilterCache) -> Linear:
        factors = [
            p for m in self.modules for name, p in m.named_parameters() if "bias" not in name
        ]
        factors += [] if self.scale is None else [self.scale]
        if torch.is_grad_enabled() and any(factor.requires_grad for factor in factors):
            weight = self._weight()
            return Linear(self.outputs, product, partial(pack_matrix, weight), weight, self._bias())
        key = cache.key(*factors)

        def packed(product: int, backward: bool) -> Tensor:
            return cache.kept(
                backward, (product, key), lambda: pack_matrix(self._weight(), product, backward)
            )

        return Linear(self.outputs, product, packed, None, self._bias())

    def _weight(self) -> Tensor:
        parts = [
            compose_on_cpu(m.atoms, m.coefficients) if isinstance(m, AtomLinear) else m.weight
            for m in self.modules
        ]
        weight = (torch.cat(parts) if parts[1:] else parts[0]).flatten(1)
        return weight if self.scale is None else weight * self.scale[:, None]

    def _bias(self) -> Tensor | None:
        parts = [module.bias for module in self.modules]
        if parts[0] is None:
            return None
        bias = torch.cat(parts) if parts[1:] else parts[0].contiguous()
        return bias if self.scale is None else bias * self.scale
