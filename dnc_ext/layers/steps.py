"""What the fast path's graph calls. Each step gives a twin of its output: see `frozen_norm`."""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dnc_ext.layers.atom_conv import AtomConv2d
from dnc_ext.layers.atom_linear import AtomLinear
from dnc_ext.ops import native
from dnc_ext.ops.conv.kernel import Plan
from dnc_ext.ops.norm import Norm, Window, frozen_norm
from dnc_ext.ops.packed import FilterCache, Form, Layer, packed_conv
from dnc_ext.ops.packed.form import PRODUCTS
from dnc_ext.ops.precision import multiplies_bytes
from dnc_ext.ops.private_torch import pre_hooks, under_torch_func
from dnc_ext.ops.stem import can_pool_stem, pooled_stem

SAMPLING, LEAST_SAMPLE = 4, 4  # an estimate takes one image in so many, if that leaves enough
LINEAR = (1, 1, 1, 1, 0, 0, 1, 1)  # a linear layer's options, as a convolution's

Twins = tuple[Tensor, Tensor]


@dataclass
class Packing:
    """What the packed layers of one fast path share."""

    estimate: bool
    fixed: bool
    precision: str = "float32"  # of our kernels' products
    caches: dict[nn.Module, FilterCache] = field(default_factory=dict)
    ran: dict[nn.Module, str] = field(default_factory=dict)  # each layer's kernel in this call
    composed: dict[nn.Module, Tensor] = field(default_factory=dict)  # if the weights are fixed

    def cache(self, module: nn.Module) -> FilterCache:
        return self.caches.setdefault(module, FilterCache(self.fixed))

    def product(self, module: nn.Module | None = None) -> int:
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

    def sample(self, images: int) -> int:
        return images // SAMPLING if self.estimate and images // SAMPLING >= LEAST_SAMPLE else 0


def run_norm(
    module: Any, x: Tensor, residual: Tensor | None, relu: bool, pool: Window | None
) -> Twins:
    return frozen_norm(x, _norm_of(module), residual, relu=relu, pool=pool)


def run_stem(packing: Packing, conv: Any, norm: Any, x: Tensor, relu: bool, pool: Window) -> Twins:
    x = after_pre_hooks(conv, x)
    if not can_pool_stem(x, conv.weight, norm.weight, conv.padding, pool):
        return run_norm(norm, conv.forward(x), None, relu, pool)
    packing.ran[conv] = "pooled_stem"
    options = conv.stride, conv.padding, pool, packing.precision
    pooled = pooled_stem(x, conv.weight, norm.weight, *options)
    return run_norm(norm, pooled, None, relu, None)


def run_packed(
    packing: Packing, module: Any, norm: Any, x: Tensor, residual: Any, activation: str | None
) -> Twins:
    """activation(norm(module(x)) + residual), for a module that `is_packable`."""
    x = after_pre_hooks(module, x)
    if (twins := _packed(packing, module, x, norm, residual, activation)) is not None:
        return twins
    y = module.forward(x)
    if norm is not None:
        return run_norm(norm, y, residual, activation == "relu", None)
    y = getattr(F, activation)(y) if activation else y
    return y, y


def _packed(
    packing: Packing, module: Any, x: Tensor, norm: Any, residual: Any, activation: str | None
) -> Twins | None:
    """None where torch must do it, if only to raise its own error."""
    linear, divided = type(module) in (nn.Linear, AtomLinear), type(module) is AtomConv2d
    weight, atoms = (
        (module.coefficients, module.atoms) if divided else (packing.weight(module), None)
    )
    norm = None if norm is None else _norm_of(norm)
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
    options, (images, _, *size) = LINEAR if linear else _options(module), maps.shape
    form = Form.choose(options, (channels, sources), size, packing.precision)
    shape = images, channels, *form.out_size(size)
    if min(shape) < 1 or (residual is not None and residual.shape != shape):
        return None
    if isinstance(module, AtomLinear):
        sample = packing.sample(len(x)) * images * shape[2] * shape[3] // len(x)  # pixels
    else:
        sample = packing.sample(images) if divided else 0
    layer = Layer(form, packing.cache(module), activation, sample, packing.coarse)
    y, twin = packed_conv(maps, weight, atoms, bias, norm, residual, layer)
    packing.ran[module] = form.kernel
    if divided:
        module.note_plan(Plan(form.kernel, form.kernel), y.requires_grad)
    if linear:
        y = twin = y.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)
    return y, twin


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


def _options(conv: Any) -> tuple[int, ...]:
    return *conv.kernel_size, *conv.stride, *conv.padding, *conv.dilation


def _trains(weight: Tensor) -> bool:
    return weight.requires_grad and torch.is_grad_enabled()


def _norm_of(module: Any) -> Norm:
    vectors = module.weight, module.bias, module.running_mean, module.running_var
    return Norm(*vectors, float(module.eps))
