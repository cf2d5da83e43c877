"""The packed convolution's dispatcher ops. Maps are float32 (N, C, H, W), best channels-last."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dnc_ext.ops import native
from dnc_ext.ops.norm import empty_map, rows
from dnc_ext.ops.packed.form import WIDEST_PANEL, Form
from dnc_ext.ops.registration import operator

ACTIVATIONS = (None, "relu", "gelu")
NO_EPILOGUE: dict[str, native.Argument] = {
    **dict.fromkeys(("conv_bias", "weight", "bias", "mean", "variance", "residual", "trace")),
    "eps": 0.0,
    "activation": 0,
}


def _empty_fingerprint(values: Tensor) -> Tensor:
    return values.new_empty((), dtype=torch.int64)


@operator("fingerprint", _empty_fingerprint)
def fingerprint(values: Tensor) -> Tensor:
    """An int64 that changes with any bit of a float32 tensor, read in the order of its memory."""
    if not values.is_contiguous():
        values = values.permute(sorted(range(values.dim()), key=values.stride, reverse=True))
    result = _empty_fingerprint(values)
    native.launch("fingerprint", values=values.contiguous().view(-1), result=result)
    return result


def _empty_filters(weight: Tensor, atoms: Any, form: Sequence[int], backward: bool) -> Tensor:
    size = Form._make(form).packed_size(weight.shape[1], weight.shape[0], backward)
    return weight.new_empty(size, dtype=torch.int32)


@operator("pack_filters", _empty_filters)
def pack_filters(
    weight: Tensor, atoms: Tensor | None, form: Sequence[int], backward: bool
) -> Tensor:
    """`weight` is the kernels (n, c, …) or, with atoms (m, kh, kw), the coefficients (n, c, m)."""
    filters = _empty_filters(weight, atoms, form, backward)
    native.launch(
        "pack_filters",
        weight=weight if weight.dim() == 3 and weight.is_contiguous() else _by_tap(weight),
        atoms=None if atoms is None else atoms.flatten(1).contiguous(),
        filters=filters,
        form=form,
        backward=backward,
    )
    return filters


def _by_tap(weight: Tensor) -> Tensor:
    return weight.contiguous().view(*weight.shape[:2], -1)


def _empty_outputs(
    x: Tensor, filters: Tensor, form: Sequence[int], channels: int, traced: bool, *rest: Any
) -> tuple[Tensor, Tensor]:
    form, (batch, _, *size) = Form._make(form), x.shape
    size = form.out_size(size)
    words = math.ceil(channels / WIDEST_PANEL) * WIDEST_PANEL // (2 if form.narrow else 1)
    trace = x.new_empty((batch, *size, words * traced), dtype=torch.int32)
    return empty_map(x, (batch, channels, *size)), trace


@operator("packed_conv", _empty_outputs)
def forward(
    x: Tensor,
    filters: Tensor,
    form: Sequence[int],
    channels: int,
    traced: bool,
    conv_bias: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    eps: float,
    residual: Tensor | None,
    activation: int,
) -> tuple[Tensor, Tensor]:
    """activation(norm(conv(x)) + residual) and, if `traced`, what `epilogue_backward` needs."""
    y, trace = _empty_outputs(x, filters, form, channels, traced)
    native.launch(
        "packed_conv",
        source=rows(x),
        target=rows(y),
        filters=filters,
        form=form,
        backward=False,
        conv_bias=conv_bias,
        weight=weight,
        bias=bias,
        mean=mean,
        variance=variance,
        eps=eps,
        residual=rows(residual),
        activation=activation,
        trace=trace if traced else None,
    )
    return y, trace


def _empty_gradient(grad_sum: Tensor, filters: Tensor, form: Any, shape: Sequence[int]) -> Tensor:
    return empty_map(grad_sum, shape)


@operator("packed_conv_backward", _empty_gradient)
def backward(
    grad_sum: Tensor, filters: Tensor, form: Sequence[int], shape: Sequence[int]
) -> Tensor:
    """The gradient of an x of this shape."""
    grad_x = empty_map(grad_sum, shape)
    maps = {"source": rows(grad_sum), "target": rows(grad_x)}
    native.launch("packed_conv", **maps, filters=filters, form=form, backward=True, **NO_EPILOGUE)
    return grad_x


def _empty_epilogue_gradients(
    grad_y: Tensor, need_residual: bool, *rest: Any
) -> tuple[Tensor, Tensor, Tensor]:
    grad_residual = empty_map(grad_y, grad_y.shape) if need_residual else grad_y.new_empty(0)
    return empty_map(grad_y, grad_y.shape), grad_residual, grad_y.new_empty(3, grad_y.shape[1])


@operator("epilogue_backward", _empty_epilogue_gradients)
def epilogue_backward(
    grad_y: Tensor,
    need_residual: bool,
    grad_twin: Tensor | None,
    trace: Tensor | None,
    weight: Tensor | None,
    variance: Tensor | None,
    eps: float,
    activation: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the convolution's sums, of the residual, and (3, n) of the norm's weight,
    its bias and the convolution's bias."""
    grad_sum, grad_residual, grad_channels = _empty_epilogue_gradients(grad_y, need_residual)
    native.launch(
        "epilogue_backward",
        grad_y=rows(grad_y),
        grad_twin=rows(grad_twin),
        trace=trace,
        weight=weight,
        variance=variance,
        eps=eps,
        activation=activation,
        grad_sum=rows(grad_sum),
        grad_residual=rows(grad_residual) if need_residual else None,
        grad_channels=grad_channels,
    )
    return grad_sum, grad_residual, grad_channels


def _empty_sample(x: Tensor, grad: Tensor, count: int) -> tuple[Tensor, Tensor]:
    return empty_map(x, (count + 1, *x.shape[1:])), empty_map(grad, (count + 1, *grad.shape[1:]))


@operator("sample_images", _empty_sample)
def sample_images(x: Tensor, grad: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`count` + 1 inputs and output gradients, whose filter gradient estimates the batch's."""
    x_sample, grad_sample = _empty_sample(x, grad, count)
    sample = {"x_sample": rows(x_sample), "grad_sample": rows(grad_sample)}
    native.launch("sample_images", x=rows(x), grad=rows(grad), **sample)
    return x_sample, grad_sample
