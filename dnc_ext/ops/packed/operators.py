"""Launches the packed convolution. Maps are float32 (N, C, H, W), best channels-last."""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from dnc_ext.ops import native
from dnc_ext.ops.norm import Norm, empty_map, rows
from dnc_ext.ops.packed.form import WIDEST_PANEL, Form

ACTIVATIONS = (None, "relu", "gelu")


def fingerprint(values: Tensor) -> int:
    """A number that changes with any bit of a float32 tensor, read in the order of its memory."""
    if not values.is_contiguous():
        values = values.permute(sorted(range(values.dim()), key=values.stride, reverse=True))
    result = values.new_empty((), dtype=torch.int64)
    native.launch("fingerprint", values=values.contiguous().view(-1), result=result)
    return int(result)


def pack_filters(weight: Tensor, atoms: Tensor | None, form: Form, backward: bool) -> Tensor:
    """`weight` is the kernels (n, c, …) or, with atoms (m, kh, kw), the coefficients (n, c, m)."""
    filters = weight.new_empty(form.packed_size(backward), dtype=torch.int32)
    factors = _factors(weight, atoms)
    native.launch("pack_filters", **factors, **form.options, filters=filters, backward=backward)
    return filters


def _factors(weight: Tensor, atoms: Tensor | None) -> dict[str, Tensor | None]:
    if atoms is None:
        return {"weight": weight.contiguous().view(*weight.shape[:2], -1), "atoms": None}
    return {"weight": weight.contiguous(), "atoms": atoms.contiguous()}


def _filters(
    form: Form, given: Tensor | None, weight: Tensor, atoms: Tensor | None, backward: bool
) -> dict[str, Any]:
    """A pass's filters, or what it needs to pack them."""
    if given is not None and not (backward and atoms is not None):
        return {**form.options, "filters": given}
    size = form.packed_size(backward)
    return {**form.options, "filters": given, "packed_size": size, **_factors(weight, atoms)}


def _norm(norm: Norm | None) -> dict[str, Any]:
    names = "norm_weight", "norm_bias", "mean", "variance", "eps"
    return dict(zip(names, norm or (None, None, None, None, 0.0), strict=True))


def forward(
    form: Form,
    x: Tensor,
    weight: Tensor,
    atoms: Tensor | None,
    bias: Tensor | None,
    norm: Norm | None = None,
    residual: Tensor | None = None,
    activation: str | None = None,
    filters: Tensor | None = None,  # if they are packed already
    traced: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """activation(norm(conv(x)) + residual) and, if `traced`, the trace that `backward` needs."""
    batch, channels, size = form.shape.batch, form.shape.out_channels, form.shape.out_size
    words = math.ceil(channels / WIDEST_PANEL) * WIDEST_PANEL // (2 if form.narrow else 1)
    trace = x.new_empty((batch, *size, words), dtype=torch.int32) if traced else None
    y = empty_map(x, (batch, channels, *size))
    native.launch(
        "packed_forward",
        **_norm(norm),
        **_filters(form, filters, weight, atoms, False),
        x=rows(x),
        residual=rows(residual),
        y=rows(y),
        bias=bias,
        activation=ACTIVATIONS.index(activation),
        trace=trace,
    )
    return y, trace


def backward(
    form: Form,
    wanted: Collection[str],
    grad_y: Tensor,
    x: Tensor | None,
    weight: Tensor,
    atoms: Tensor | None,
    norm: Norm | None = None,
    activation: str | None = None,
    filters: Tensor | None = None,
    trace: Tensor | None = None,
    grad_twin: Tensor | None = None,
    sample: int = 0,  # the images that the atoms' gradient is estimated from, or 0 for all
) -> dict[str, Tensor]:
    """The `wanted` gradients, of "x", "atoms", "residual", the convolution's "sum", and "channels".

    The last two go together, and mean that there was an epilogue. That of the channels is (3, n):
    the norm's weight, its bias, and the convolution's bias.
    """
    shape, out = form.shape, grad_y.shape
    sizes = {
        "x": (shape.batch, shape.in_channels, *shape.size),
        "atoms": (shape.num_atoms, *shape.kernel_size),
        "residual": out,
        "sum": out,
        "channels": (3, out[1]),
    }
    grads: dict[str, Tensor] = {}
    outputs: dict[str, Tensor | None] = {f"grad_{name}": None for name in sizes}
    for name in wanted:
        is_map = len(size := sizes[name]) == 4
        grads[name] = empty_map(grad_y, size) if is_map else grad_y.new_empty(size)
        outputs[f"grad_{name}"] = rows(grads[name]) if is_map else grads[name]
    native.launch(
        "packed_backward",
        **outputs,
        **_norm(norm),
        **_filters(form, filters, weight, atoms, True),
        x=rows(x),
        grad_y=rows(grad_y),
        grad_twin=rows(grad_twin),
        trace=trace,
        activation=ACTIVATIONS.index(activation),
        sample=sample,
    )
    return grads
