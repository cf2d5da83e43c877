"""packed_conv: a convolution with its bias, frozen norm, residual and activation."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from dnc_ext.ops.conv.autograd import backward_op
from dnc_ext.ops.norm import Norm
from dnc_ext.ops.packed import operators
from dnc_ext.ops.packed.filters import FilterCache, Key
from dnc_ext.ops.packed.form import Form


class Layer(NamedTuple):
    """What `packed_conv` needs beside tensors."""

    form: Form
    cache: FilterCache
    activation: str | None = None  # "gelu" goes with no norm and no residual
    sample: int | None = None  # how many images the atoms' gradient is estimated from


def packed_conv(
    x: Tensor,  # (N, c, H, W), not empty
    weight: Tensor,  # kernels (n, c, kh, kw) or (n, c); with atoms, frozen coefficients (n, c, m)
    atoms: Tensor | None,
    bias: Tensor | None,
    norm: Norm | None,
    residual: Tensor | None,
    layer: Layer,
) -> tuple[Tensor, Tensor]:
    """activation(norm(conv(x)) + residual), with a twin as `frozen_norm` gives. All is float32."""
    inputs = x, weight, atoms, bias, *(norm or (None, None, None, None, 0.0)), residual
    if torch.is_grad_enabled() and any(isinstance(t, Tensor) and t.requires_grad for t in inputs):
        twins: tuple[Tensor, Tensor] = _PackedConv.apply(layer, *inputs)
        return twins
    y, _ = _forward(layer, layer.cache.key(weight, atoms), False, *inputs)
    return y, y


def _forward(
    layer: Layer,
    key: Key | None,
    traced: bool,
    x: Tensor,
    weight: Tensor,
    atoms: Tensor | None,
    *epilogue: Any,
) -> tuple[Tensor, Tensor]:
    filters = layer.cache.get(weight, atoms, layer.form, False, key)
    activation = operators.ACTIVATIONS.index(layer.activation)
    channels = weight.shape[0]
    return operators.forward(x, filters, layer.form, channels, traced, *epilogue, activation)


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
        ctx.layer, ctx.shape = layer, x.shape
        ctx.key = None if trains else layer.cache.key(weight, atoms)
        y, trace = _forward(layer, ctx.key, traced, *inputs)
        ctx.save_for_backward(
            x if trains else None, weight, atoms, trace if traced else None, norm_weight, variance
        )
        ctx.set_materialize_grads(False)
        return y, y.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        needs, layer, form = _Needs(*ctx.needs_input_grad), ctx.layer, ctx.layer.form
        grad_y, grad_twin = grads if grads[0] is not None else reversed(grads)
        if grad_y is None:
            return (None,) * len(needs)
        x, weight, atoms, trace, norm_weight, variance = ctx.saved_tensors
        found: dict[str, Tensor] = {"residual": grad_y}
        grad_sum = grad_y
        if needs.bias or any(part is not None for part in (grad_twin, trace, norm_weight)):
            activation = operators.ACTIVATIONS.index(layer.activation)
            epilogue = grad_twin, trace, norm_weight, variance, ctx.eps, activation
            grad_sum, found["residual"], channels = operators.epilogue_backward(
                grad_y, needs.residual, *epilogue
            )
            found["norm_weight"], found["norm_bias"], found["bias"] = channels.unbind()
        if needs.x:
            filters = layer.cache.get(weight, atoms, form, True, ctx.key)
            found["x"] = operators.backward(grad_sum, filters, form, ctx.shape)
        if needs.atoms:
            part, grad_part = x, grad_sum
            if layer.sample is not None:
                part, grad_part = operators.sample_images(x, grad_sum, layer.sample)
            options = (*form[2:8], 1), "winograd" if form.tile else "fused", False, True
            _, found["atoms"] = backward_op(grad_part, part, atoms, weight, *options)
        if needs.weight:
            shape = *weight.shape[:2], *form[:2]
            steps = form[2:4], form[4:6], form[6:8]
            grad_weight = torch.nn.grad.conv2d_weight(x, shape, grad_sum, *steps)
            found["weight"] = grad_weight.reshape(weight.shape)
        return tuple(found[name] if need else None for name, need in needs._asdict().items())
