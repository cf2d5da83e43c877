"""The packed convolution's dispatcher ops. Maps are float32 (N, C, H, W), best channels-last."""

import math
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from dnc_ext.ops import native
from dnc_ext.ops.norm import empty_map, rows
from dnc_ext.ops.packed.form import WIDEST_PANEL, Form
from dnc_ext.ops.registration import operator

ACTIVATIONS = (None, "relu", "gelu")
GRADIENTS = ("grad_x", "grad_atoms", "grad_residual", "grad_sum", "grad_channels")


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
    factors = _factors(weight, atoms)
    native.launch("pack_filters", **factors, filters=filters, form=form, backward=backward)
    return filters


def _factors(weight: Tensor, atoms: Tensor | None) -> dict[str, Tensor | None]:
    if atoms is None:
        return {"weight": weight.contiguous().view(*weight.shape[:2], -1), "atoms": None}
    return {"weight": weight.contiguous(), "atoms": atoms.contiguous()}


def _filters(
    form: Sequence[int], given: Tensor | None, weight: Tensor, atoms: Tensor | None, backward: bool
) -> dict[str, native.Argument]:
    """A pass's filters, or what it needs to pack them."""
    if given is not None and not (backward and atoms is not None):
        return {"form": form, "filters": given}
    size = Form._make(form).packed_size(weight.shape[1], weight.shape[0], backward)
    return {"form": form, "filters": given, "packed_size": size, **_factors(weight, atoms)}


def _empty_outputs(
    form: Sequence[int], traced: bool, activation: int, x: Tensor, weight: Tensor, *rest: Any
) -> tuple[Tensor, Tensor]:
    form, (batch, _, *size), channels = Form._make(form), x.shape, weight.shape[0]
    size = form.out_size(size)
    words = math.ceil(channels / WIDEST_PANEL) * WIDEST_PANEL // (2 if form.narrow else 1)
    trace = x.new_empty((batch, *size, words * traced), dtype=torch.int32)
    return empty_map(x, (batch, channels, *size)), trace


@operator("packed_conv", _empty_outputs)
def forward(
    form: Sequence[int],
    traced: bool,
    activation: int,
    x: Tensor,
    weight: Tensor,
    atoms: Tensor | None,
    bias: Tensor | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    eps: float,
    residual: Tensor | None,
    filters: Tensor | None,  # if they are packed already
) -> tuple[Tensor, Tensor]:
    """activation(norm(conv(x)) + residual) and, if `traced`, the trace that `backward` needs."""
    y, trace = _empty_outputs(form, traced, activation, x, weight)
    maps = {"x": rows(x), "residual": rows(residual), "y": rows(y)}
    norm = {"norm_weight": norm_weight, "norm_bias": norm_bias, "mean": mean, "variance": variance}
    native.launch(
        "packed_forward",
        **maps,
        **norm,
        **_filters(form, filters, weight, atoms, False),
        bias=bias,
        eps=eps,
        activation=activation,
        trace=trace if traced else None,
    )
    return y, trace


def _empty_gradients(
    wanted: Sequence[bool], shape: Sequence[int], grad_y: Tensor, atoms: Tensor | None, *rest: Any
) -> list[Tensor]:
    out = grad_y.shape
    shapes = shape, () if atoms is None else atoms.shape, out, out, (3, out[1])
    sizes = (size for size, want in zip(shapes, wanted, strict=True) if want)
    return [empty_map(grad_y, size) if len(size) == 4 else grad_y.new_empty(size) for size in sizes]


@operator("packed_conv_backward", _empty_gradients)
def backward(
    wanted: Sequence[bool],  # for each of GRADIENTS; the sums and the channels go together
    shape: Sequence[int],  # of x
    grad_y: Tensor,
    atoms: Tensor | None,
    x: Tensor | None,
    weight: Tensor,
    trace: Tensor | None,
    norm_weight: Tensor | None,
    variance: Tensor | None,
    grad_twin: Tensor | None,
    filters: Tensor | None,
    form: Sequence[int],
    eps: float,
    activation: int,
    sample: int,  # the images that the atoms' gradient is estimated from, or 0 for all
) -> list[Tensor]:
    """The wanted gradients. That of the channels is (3, n): the norm's weight, its bias, and the
    convolution's bias."""
    grads = _empty_gradients(wanted, shape, grad_y, atoms)
    outputs: dict[str, Tensor | None] = dict.fromkeys(GRADIENTS)
    for name, grad in zip(compress(GRADIENTS, wanted), grads, strict=True):
        outputs[name] = rows(grad) if grad.dim() == 4 else grad
    maps = {"x": rows(x), "grad_y": rows(grad_y), "grad_twin": rows(grad_twin)}
    native.launch(
        "packed_backward",
        **maps,
        **outputs,
        **_filters(form, filters, weight, atoms, True),
        trace=trace,
        norm_weight=norm_weight,
        variance=variance,
        eps=eps,
        activation=activation,
        sample=sample,
    )
    return grads
