"""What the fast path's graph calls. Each step gives an alias of its output: see `frozen_norm`."""

import math
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dnc_ext.layers.atom_conv import AtomConv2d
from dnc_ext.layers.atom_linear import AtomLinear
from dnc_ext.ops import native
from dnc_ext.ops.conv.cpu import LEAST_CHANNELS
from dnc_ext.ops.conv.kernel import ConvShape, Plan
from dnc_ext.ops.conv.table import choose
from dnc_ext.ops.norm import Norm, Window, frozen_norm
from dnc_ext.ops.packed import FilterCache, Form, Layer, packed_conv
from dnc_ext.ops.packed.form import DIRECT, WINOGRAD
from dnc_ext.ops.precision import INT8, PRODUCTS, SMALL_INT8, multiplies_bytes
from dnc_ext.ops.private_torch import pre_hooks, under_torch_func
from dnc_ext.ops.stem import can_pool_stem, pooled_stem

SAMPLING, LEAST_SAMPLE = 4, 4  # an estimate takes one image in so many, if that leaves enough
POINTWISE = (1, 1), (1, 1), (0, 0), (1, 1)  # a kernel's size, stride, padding and dilation

Aliased = tuple[Tensor, Tensor]


@dataclass
class Packing:
    """What the packed layers of one fast path share."""

    estimate: bool
    fixed: bool
    precision: str = "float32"  # of our kernels' products
    caches: dict[nn.Module, FilterCache] = field(default_factory=dict)
    ran: dict[nn.Module, str] = field(default_factory=dict)  # each layer's kernel in this call
    composed: dict[nn.Module, Tensor] = field(default_factory=dict)  # if the weights are fixed
    candidates: dict[nn.Module, None] = field(default_factory=dict)  # for 8 bits, as they ran
    in_bytes: frozenset[nn.Module] = frozenset()  # those that were given 8 bits

    def cache(self, module: nn.Module) -> FilterCache:
        return self.caches.setdefault(module, FilterCache(self.fixed))

    def product(self, module: nn.Module | None = None) -> int:
        """For a layer that could multiply in 8 bits, or else for any other product."""
        if module is not None and self.precision == "int16" and not torch.is_grad_enabled():
            self.candidates[module] = None
            if module in self.in_bytes:
                return INT8
        return PRODUCTS.index(self.precision)

    def weight(self, module: Any) -> Tensor:
        """An `AtomLinear` composes its weight at each read, which fixed weights need only once."""
        if not (self.fixed and isinstance(module, AtomLinear)) or torch.is_grad_enabled():
            return module.weight
        if module not in self.composed:
            self.composed[module] = module.weight
        return self.composed[module]

    @property
    def coarse(self) -> bool:
        return self.estimate and self.precision == "int16" and multiplies_bytes()

    @property
    def rough(self) -> int | None:
        """The product of a token chain's gradients, if they may be estimates."""
        if not (self.estimate and self.precision == "int16"):
            return None
        return INT8 if multiplies_bytes() else SMALL_INT8

    def sample(self, images: int) -> int:
        return images // SAMPLING if self.estimate and images // SAMPLING >= LEAST_SAMPLE else 0


def run_norm(
    module: Any, x: Tensor, residual: Tensor | None, relu: bool, pool: Window | None
) -> Aliased:
    return frozen_norm(x, _norm_of(module), residual, relu=relu, pool=pool)


def run_stem(
    packing: Packing, conv: Any, norm: Any, x: Tensor, relu: bool, pool: Window
) -> Aliased:
    x = after_pre_hooks(conv, x)
    if not can_pool_stem(x, conv.weight, norm.weight, conv.padding, pool):
        return run_norm(norm, conv.forward(x), None, relu, pool)
    packing.ran[conv] = "pooled_stem"
    options = conv.stride, conv.padding, pool, packing.precision
    pooled = pooled_stem(x, conv.weight, norm.weight, *options)
    return run_norm(norm, pooled, None, relu, None)


def run_packed(
    packing: Packing, module: Any, norm: Any, x: Tensor, residual: Any, activation: str | None
) -> Aliased:
    """activation(norm(module(x)) + residual), for a module that `is_packable`."""
    x = after_pre_hooks(module, x)
    if (both := _packed(packing, module, x, norm, residual, activation)) is not None:
        return both
    y = module.forward(x)
    if norm is not None:
        return run_norm(norm, y, residual, activation == "relu", None)
    y = getattr(F, activation)(y) if activation else y
    return y, y


def run_alone(packing: Packing, module: Any, x: Tensor) -> Tensor:
    """module.forward(x), for one that `is_packable`."""
    both = _packed(packing, module, x, None, None, None)
    return module.forward(x) if both is None else both[0]


def _packed(
    packing: Packing, module: Any, x: Tensor, norm: Any, residual: Any, activation: str | None
) -> Aliased | None:
    """None where torch or another kernel must do it, if only to raise its own error."""
    linear, divided = type(module) in (nn.Linear, AtomLinear), type(module) is AtomConv2d
    weight = module.coefficients if divided else packing.weight(module)
    atoms, norm = module.atoms if divided else None, None if norm is None else _norm_of(norm)
    bias, (channels, sources, *_) = module.bias, weight.shape
    vectors = [v for v in (bias, *(norm or ())[:4]) if v is not None]
    if not (
        can_pack(x, weight, atoms, residual, *vectors)
        and all(v.shape == (channels,) and v.is_contiguous() for v in vectors)
        and (x.shape[-1:] if linear else x.shape[1:-2]) == (sources,)
        and not (divided and (module.algorithm != "auto" or _trains(weight)))
    ):
        return None
    maps = x.reshape(1, -1, 1, sources).permute(0, 3, 1, 2) if linear else x
    shape = _shape_of(None if linear else module, maps, channels, packing.precision)
    out = shape.batch, channels, *shape.out_size
    if min(out) < 1 or (residual is not None and residual.shape != out):
        return None
    if sources < LEAST_CHANNELS:
        maps, weight, shape = _with_rows_as_channels(maps, weight, shape)
    if (kernel := _kernel_for(shape)) not in (DIRECT, WINOGRAD):
        return None
    sample = packing.sample(len(x)) if divided or isinstance(module, AtomLinear) else 0
    if not divided:
        sample *= math.prod(out) // channels // len(x)  # pixels
    # Winograd's transforms would magnify the rounding to 8 bits.
    form = Form(shape, kernel, packing.product(module if kernel == DIRECT else None))
    layer = Layer(form, packing.cache(module), activation, sample, packing.coarse)
    y, alias = packed_conv(maps, weight, atoms, bias, norm, residual, layer)
    packing.ran[module] = kernel
    if divided:
        module.note_plan(Plan(kernel, kernel), y.requires_grad)
    if linear:
        y = alias = y.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)
    return y, alias


def _shape_of(conv: Any, x: Tensor, channels: int, precision: str) -> ConvShape:
    """Without `conv`, that of a linear layer."""
    batch, sources, height, width = x.shape
    size, stride, padding, dilation = (
        (conv.kernel_size, conv.stride, conv.padding, conv.dilation) if conv else POINTWISE
    )
    atoms = conv.num_atoms if type(conv) is AtomConv2d else 0
    options = size, atoms, stride, padding, dilation, 1, getattr(torch, precision)
    return ConvShape(batch, sources, channels, (height, width), *options)


def _with_rows_as_channels(
    x: Tensor, weight: Tensor, shape: ConvShape
) -> tuple[Tensor, Tensor, ConvShape]:
    """An image's few channels fill no vector. But if it is cut into patches, each row of a patch
    lies in memory as one pixel of many channels would."""
    (height, width), across = shape.kernel_size, shape.out_size[1]

    def folded(maps: Tensor) -> Tensor:
        pixels = maps.permute(0, 2, 3, 1)
        return pixels.reshape(*pixels.shape[:2], -1, width * shape.in_channels).permute(0, 3, 1, 2)

    changes = {"size": (shape.size[0], across), "kernel_size": (height, 1), "stride": (height, 1)}
    wide = shape._replace(in_channels=width * shape.in_channels, **changes)  # type: ignore[arg-type]
    return folded(x[..., : across * width]), folded(weight), wide


@lru_cache(1024)
def _kernel_for(shape: ConvShape) -> str:
    """A packed forward pass leaves a trace, and so its backward pass is packed too."""
    return choose(shape, torch.device("cpu")).forward


def can_pack(*tensors: Tensor | None) -> bool:
    """Whether our CPU kernels can take these, here and now."""
    return (
        all(native.is_plain(tensor) for tensor in tensors if tensor is not None)
        and not torch.is_autocast_enabled("cpu")
        and not under_torch_func()
    )


def after_pre_hooks(module: nn.Module, x: Tensor) -> Tensor:
    for hook in pre_hooks(module):
        if (result := hook(module, (x,))) is not None:
            (x,) = result if isinstance(result, tuple) else (result,)
    return x


def _trains(weight: Tensor) -> bool:
    return weight.requires_grad and torch.is_grad_enabled()


def _norm_of(module: Any) -> Norm:
    vectors = module.weight, module.bias, module.running_mean, module.running_var
    return Norm(*vectors, float(module.eps))
