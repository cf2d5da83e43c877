"""Runs a whole block of a transformer or a ConvNeXt on our kernels. `recognising.py` finds them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dnc_ext.layers.dense import Dense
from dnc_ext.layers.steps import SAMPLING, Packing, after_pre_hooks, can_pack
from dnc_ext.ops.conv.functional import atom_conv2d
from dnc_ext.ops.private_torch import pre_hooks
from dnc_ext.ops.tokens import Chain, LayerNorm, attention, token_chain


@dataclass(frozen=True)
class Link:
    """The modules of one `token_chain`."""

    norm: Any  # a LayerNorm, or None
    layers: tuple[Dense, ...]
    activation: str = "gelu"

    def chain(self, packing: Packing, images: int) -> Chain:
        linears = []
        for dense in self.layers:
            owner = dense.modules[0]
            linears.append(dense.linear(packing.product(owner), packing.cache(owner)))
            packing.ran.update(dict.fromkeys(dense.modules, "packed_chain"))
        estimates = packing.sample(images) and all(dense.divided for dense in self.layers)
        return Chain(
            self.norm and LayerNorm(self.norm.weight, self.norm.bias, float(self.norm.eps)),
            linears[0],
            linears[1] if linears[1:] else None,
            self.activation,
            1 / SAMPLING if estimates else 1,
            packing.rough,
        )


@dataclass(frozen=True)
class Block(ABC):
    module: nn.Module
    links: tuple[Link, ...]

    @property
    def layers(self) -> int:
        return sum(len(dense.modules) for link in self.links for dense in link.layers)

    def run(self, packing: Packing, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """What the module's forward gives. A mask, or any other option, is left to that."""
        plain = all(option is None or option is False for option in (*args, *kwargs.values()))
        if plain and can_pack(x, *self.module.parameters()) and self._takes(x):
            return self._run(packing, x)
        return self.module.forward(x, *args, **kwargs)

    @abstractmethod
    def _takes(self, x: Tensor) -> bool: ...

    @abstractmethod
    def _run(self, packing: Packing, x: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class TransformerBlock(Block):
    """Its links are norm → queries, keys and values; the projection; and norm → MLP."""

    heads: int
    scale: float

    def _takes(self, x: Tensor) -> bool:
        return x.shape[2:] == (self.links[0].layers[0].inputs,) and not pre_hooks(
            self.links[2].norm
        )

    def _run(self, packing: Packing, x: Tensor) -> Tensor:
        seen = after_pre_hooks(self.links[0].norm, x)
        to_qkv, projection, mlp = (link.chain(packing, len(x)) for link in self.links)
        qkv, alias = token_chain(seen, to_qkv)
        mixed = attention(qkv.unflatten(2, (3, self.heads, -1)), self.scale, packing.product())
        del qkv  # before the next maps take memory
        middle, _ = token_chain(mixed, projection, alias if seen is x else x)
        return token_chain(middle, mlp, middle)[0]


@dataclass(frozen=True)
class ConvNeXtBlock(Block):
    """A depthwise convolution, and one link: norm → MLP, on each pixel."""

    depthwise: Any

    def _takes(self, x: Tensor) -> bool:
        channels = self.links[0].layers[0].inputs
        return x.shape[1:-2] == (channels,) and not pre_hooks(self.links[0].norm)

    def _run(self, packing: Packing, x: Tensor) -> Tensor:
        seen, mlp = after_pre_hooks(self.depthwise, x), self.links[0].chain(packing, len(x))

        filtered = self._filtered(seen.contiguous(memory_format=torch.channels_last))
        y, _ = token_chain(filtered.permute(0, 2, 3, 1), mlp, x.permute(0, 2, 3, 1))
        return y.permute(0, 3, 1, 2)

    def _filtered(self, x: Tensor) -> Tensor:
        """A frozen plain layer is a divided one whose atoms are the taps."""
        conv = self.depthwise
        if type(conv) is not nn.Conv2d or (conv.weight.requires_grad and torch.is_grad_enabled()):
            y: Tensor = conv.forward(x)
            return y
        taps = torch.eye(conv.weight.shape[2:].numel()).view(-1, *conv.kernel_size)
        options = conv.stride, conv.padding, conv.dilation, conv.groups
        return atom_conv2d(x, taps, conv.weight.flatten(2), conv.bias, *options)
