"""Runs a whole block of a transformer or a ConvNeXt on our kernels. `recognising.py` finds them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dnc_ext.layers.atom_conv import AtomConv2d
from dnc_ext.layers.dense import Dense
from dnc_ext.layers.steps import SAMPLING, Packing, after_pre_hooks, can_pack
from dnc_ext.ops.conv.autograd import shape_of
from dnc_ext.ops.conv.functional import atom_conv2d
from dnc_ext.ops.conv.table import choose, find_kernel
from dnc_ext.ops.private_torch import pre_hooks
from dnc_ext.ops.tokens import Chain, LayerNorm, attention, token_chain

# Without gradients, a block takes so many bytes of tokens for each thread at a time, so that the
# maps inside it stay in the caches.
WAVE_BYTES = 3 << 18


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
            packing.coarse,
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

        def run(part: Tensor, skip: Tensor, out: Tensor | None = None) -> Tensor:
            qkv, twin = token_chain(part, to_qkv)
            heads = qkv.unflatten(2, (3, self.heads, -1))
            mixed = attention(heads, self.scale, packing.product())
            middle, _ = token_chain(mixed, projection, twin if seen is x else skip)
            return token_chain(middle, mlp, middle, out)[0]

        if torch.is_grad_enabled():
            return run(seen, x)
        y = x.new_empty(x.shape)
        for parts in _waves(seen, x, y):
            run(*parts)
        return y


@dataclass(frozen=True)
class ConvNeXtBlock(Block):
    """A depthwise convolution, and one link: norm → MLP, on each pixel."""

    depthwise: Any

    def _takes(self, x: Tensor) -> bool:
        channels = self.links[0].layers[0].inputs
        return x.shape[1:-2] == (channels,) and not pre_hooks(self.links[0].norm)

    def _run(self, packing: Packing, x: Tensor) -> Tensor:
        seen, mlp = after_pre_hooks(self.depthwise, x), self.links[0].chain(packing, len(x))

        if torch.is_grad_enabled():
            return token_chain(self._filtered(seen), mlp, _pixels(x))[0].permute(0, 3, 1, 2)
        y, filtered = x.new_empty(_pixels(x).shape), self._filter(packing, seen)
        for part, skip, out in _waves(seen, x, y):
            token_chain(filtered(part), mlp, _pixels(skip), out)
        return y.permute(0, 3, 1, 2)

    def _filtered(self, x: Tensor) -> Tensor:
        """The convolution's result as (N, H, W, C), with its gradients."""
        conv, x = self.depthwise, x.contiguous(memory_format=torch.channels_last)
        if type(conv) is not nn.Conv2d or conv.weight.requires_grad:
            return _pixels(conv.forward(x))
        options = conv.stride, conv.padding, conv.dilation, conv.groups
        return _pixels(atom_conv2d(x, *_factors(conv), conv.bias, *options))

    def _filter(self, packing: Packing, x: Tensor) -> Callable[[Tensor], Tensor]:
        """`_filtered` without gradients, for parts of x. The kernel is chosen once for them all."""
        conv = self.depthwise
        if getattr(conv, "algorithm", "auto") != "auto":
            return self._filtered
        factors = _factors(conv)
        geometry = *conv.stride, *conv.padding, *conv.dilation, conv.groups
        shape = shape_of(x, *factors, geometry)
        kernel = find_kernel(choose(shape, x.device).forward, shape, x.device)
        packing.ran[conv] = kernel.name
        return lambda part: kernel.forward(
            _pixels(part).contiguous(), *factors, conv.bias, shape._replace(batch=len(part))
        )


def _factors(conv: Any) -> tuple[Tensor, Tensor]:
    """The atoms and the coefficients. A plain layer is a divided one whose atoms are the taps."""
    if type(conv) is AtomConv2d:
        return conv.atoms.contiguous(), conv.coefficients.contiguous()
    coefficients = conv.weight.flatten(2).contiguous()
    return torch.eye(coefficients.shape[2]).view(-1, *conv.kernel_size), coefficients


def _pixels(maps: Tensor) -> Tensor:
    return maps.permute(0, 2, 3, 1)


def _waves(*maps: Tensor) -> Any:
    """The maps' parts for a few images at a time."""
    waves = min(len(maps[0]), max(1, maps[0].nbytes // (WAVE_BYTES * torch.get_num_threads())))
    return zip(*(each.tensor_split(waves) for each in maps), strict=True)
