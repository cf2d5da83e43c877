"""packed_conv: a convolution with its bias, frozen norm, residual and activation."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.grad import conv2d_weight

from dnc_ext.ops.blocks import estimated_weight_gradient
from dnc_ext.ops.norm import Norm
from dnc_ext.ops.packed import operators
from dnc_ext.ops.packed.filters import FilterCache, Key
from dnc_ext.ops.packed.form import Form
from dnc_ext.ops.precision import INT8

MOST_WIDE_BYTES = 2**24  # of an input that is saved for an estimate; a larger one as bfloat16


class Layer(NamedTuple):
    """What `packed_conv` needs beside tensors."""

    form: Form
    cache: FilterCache
    activation: str | None = None  # "gelu" goes with no norm and no residual
    # The images that the atoms' gradient is estimated from or, for a 1×1 weight's, the pixels.
    sample: int = 0  # 0 for all
    coarse: bool = False  # whether the input's gradient may come from 8-bit products


def packed_conv(
    x: Tensor,  # (N, c, H, W), not empty
    weight: Tensor,  # kernels (n, c, kh, kw) or (n, c); with atoms, frozen coefficients (n, c, m)
    atoms: Tensor | None,
    bias: Tensor | None,
    norm: Norm | None,
    residual: Tensor | None,
    layer: Layer,
) -> tuple[Tensor, Tensor]:
    """activation(norm(conv(x)) + residual), and an alias as `frozen_norm` gives, in float32."""
    inputs = x, weight, atoms, bias, *(norm or (None, None, None, None, 0.0)), residual
    if torch.is_grad_enabled() and any(isinstance(t, Tensor) and t.requires_grad for t in inputs):
        both: tuple[Tensor, Tensor] = _PackedConv.apply(layer, *inputs)
        return both
    y, _ = _forward(layer, layer.cache.key(weight, atoms), False, *inputs)
    return y, y


def _forward(
    layer: Layer, key: Key | None, traced: bool, *inputs: Any
) -> tuple[Tensor, Tensor | None]:
    x, weight, atoms, bias, *vectors, residual = inputs
    norm = None if vectors[0] is None else Norm(*vectors)
    filters = layer.cache.get(weight, atoms, layer.form, False, key)
    ending = norm, residual, layer.activation
    return operators.forward(layer.form, x, weight, atoms, bias, *ending, filters, traced)


class _Needs(NamedTuple):
    layer: bool
    x: bool
    weight: bool
    atoms: bool
    bias: bool
    norm_weight: bool
    norm_bias: bool
    mean: bool
    variance: bool
    eps: bool
    residual: bool


class _PackedConv(torch.autograd.Function):
    """Saves the trace and, only where the filters train, x."""

    @staticmethod
    def forward(ctx: Any, layer: Layer, *inputs: Any) -> tuple[Tensor, Tensor]:
        x, weight, atoms, _, norm_weight, _, _, variance, ctx.eps, _ = inputs
        needs = _Needs(*ctx.needs_input_grad)
        trains, traced = needs.weight or needs.atoms, needs.norm_weight or bool(layer.activation)
        ctx.layer = layer
        ctx.key = None if trains else layer.cache.key(weight, atoms)
        y, trace = _forward(layer, ctx.key, traced, *inputs)
        if needs.atoms and layer.sample and x.nbytes > MOST_WIDE_BYTES:
            x = x.bfloat16()
        saved = atoms, x if trains else None, weight, trace
        ctx.save_for_backward(*saved, norm_weight, variance)
        ctx.set_materialize_grads(False)
        return y, y.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        needs, layer, form = _Needs(*ctx.needs_input_grad), ctx.layer, ctx.layer.form
        grad_y, grad_twin = grads if grads[0] is not None else reversed(grads)
        if grad_y is None:
            return (None,) * len(needs)
        form = form._replace(product=INT8) if layer.coarse else form
        atoms, x, weight, trace, norm_weight, variance = ctx.saved_tensors
        x = None if x is None else x.float()
        # The norm's bias and mean play no part.
        norm = (
            None if variance is None else Norm(norm_weight, variance, variance, variance, ctx.eps)
        )
        epilogue = needs.bias or not (grad_twin is trace is norm is None)
        wanted = [name for name in ("x", "atoms") if getattr(needs, name)]
        wanted += ["sum", "channels", *["residual"] * needs.residual] if epilogue else []
        filters = layer.cache.get(weight, atoms, form, True, ctx.key) if needs.x else None
        ending = norm, layer.activation, filters, trace, grad_twin, layer.sample
        found = {"residual": grad_y, "sum": grad_y}
        found |= operators.backward(form, wanted, grad_y, x, weight, atoms, *ending)
        if epilogue:
            found["norm_weight"], found["norm_bias"], found["bias"] = found["channels"].unbind()
        if needs.weight:
            found["weight"] = _weight_gradient(layer, x, found["sum"]).reshape(weight.shape)
        return tuple(found[name] if need else None for name, need in needs._asdict().items())


def _weight_gradient(layer: Layer, x: Any, grad: Tensor) -> Tensor:
    shape = layer.form.shape
    if layer.sample:
        pixels = x[:, :, :: shape.stride[0], :: shape.stride[1]], grad
        inputs, grads = (each.movedim(1, 3).flatten(0, 2) for each in pixels)
        return estimated_weight_gradient(inputs, grads, layer.sample)
    size = shape.out_channels, shape.in_channels, *shape.kernel_size
    result: Tensor = conv2d_weight(x, size, grad, shape.stride, shape.padding, shape.dilation)
    return result
