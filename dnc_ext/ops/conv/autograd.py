"""The convolution's two dispatcher ops, with the forward one's derivative."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dnc_ext.ops.conv.kernel import Backward, ConvShape
from dnc_ext.ops.conv.table import find_kernel


def shape_of(x: Tensor, atoms: Tensor, coefficients: Tensor, geometry: Sequence[int]) -> ConvShape:
    """`geometry` is stride, padding and dilation, as (height, width) each, then groups."""
    stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w, groups = geometry
    return ConvShape(
        batch=x.shape[0],
        in_channels=x.shape[1],
        out_channels=coefficients.shape[0],
        size=(x.shape[2], x.shape[3]),
        kernel_size=(atoms.shape[1], atoms.shape[2]),
        num_atoms=atoms.shape[0],
        stride=(stride_h, stride_w),
        padding=(pad_h, pad_w),
        dilation=(dilation_h, dilation_w),
        groups=groups,
        dtype=x.dtype,
    )


def _pixels(x: Tensor) -> Tensor:
    """(batch, channels, height, width) -> the kernels' (batch, height, width, channels)."""
    return x.permute(0, 2, 3, 1).contiguous()


def _in_format_of(x: Tensor, pixels: Tensor) -> Tensor:
    """Undoes _pixels, in x's memory format. Detached, since autograd guards views of outputs."""
    result = pixels.permute(0, 3, 1, 2)
    channels_last = x.stride(1) == 1 and not x.is_contiguous()
    return (result if channels_last else result.contiguous()).detach()


def _empty_output(
    x: Tensor, atoms: Tensor, coefficients: Tensor, bias: Any, geometry: Sequence[int], *plan: Any
) -> Tensor:
    shape = shape_of(x, atoms, coefficients, geometry)
    return _in_format_of(x, x.new_empty(shape.batch, *shape.out_size, shape.out_channels))


@torch.library.custom_op("dnc_ext::atom_conv2d", mutates_args=())
def forward_op(
    x: Tensor,
    atoms: Tensor,
    coefficients: Tensor,
    bias: Tensor | None,
    geometry: Sequence[int],
    forward_kernel: str,
    backward_kernel: str,
) -> Tensor:
    shape = shape_of(x, atoms, coefficients, geometry)
    tensors = _pixels(x), atoms.contiguous(), coefficients.contiguous()
    bias = None if bias is None else bias.contiguous()
    kernel = find_kernel(forward_kernel, shape, x.device)
    return _in_format_of(x, kernel.forward(*tensors, bias, shape))


@torch.library.custom_op("dnc_ext::atom_conv2d_backward", mutates_args=())
def backward_op(
    grad_y: Tensor,
    x: Tensor,
    atoms: Tensor,
    coefficients: Tensor,
    geometry: Sequence[int],
    kernel_name: str,
    need_x: bool,
    need_atoms: bool,
) -> tuple[Tensor, Tensor]:
    """The gradients of x and of the atoms. An op cannot return None: an unneeded one is empty."""
    shape = shape_of(x, atoms, coefficients, geometry)
    tensors = _pixels(grad_y), _pixels(x), atoms.contiguous(), coefficients.contiguous()
    kernel = find_kernel(kernel_name, shape, x.device)
    for_x, for_atoms = kernel.backward(Backward(*tensors, shape, need_x, need_atoms))
    return (
        x.new_empty(0) if for_x is None else _in_format_of(x, for_x),
        atoms.new_empty(0) if for_atoms is None else for_atoms,
    )


def _empty_gradients(grad_y: Tensor, x: Tensor, atoms: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    need_x, need_atoms = rest[-2:]
    batch, channels, height, width = x.shape
    return (
        _in_format_of(x, x.new_empty(batch, height, width, channels)) if need_x else x.new_empty(0),
        atoms.new_empty(atoms.shape if need_atoms else 0),
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """The input and the two factors: neither K nor the filtered channels."""
    x, atoms, coefficients, _, ctx.geometry, _, ctx.kernel = inputs
    ctx.save_for_backward(x, atoms, coefficients)


def _backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
    x, atoms, coefficients = ctx.saved_tensors
    need_x, need_atoms, _, need_bias = ctx.needs_input_grad[:4]
    grad_x = grad_atoms = None
    if need_x or need_atoms:
        options = ctx.geometry, ctx.kernel, need_x, need_atoms
        grad_x, grad_atoms = backward_op(grad_y, x, atoms, coefficients, *options)
    grad_bias = grad_y.sum((0, 2, 3), dtype=atoms.dtype) if need_bias else None
    grads = grad_x if need_x else None, grad_atoms if need_atoms else None, None, grad_bias
    return *grads, None, None, None


forward_op.register_fake(_empty_output)
backward_op.register_fake(_empty_gradients)
forward_op.register_autograd(_backward, setup_context=_save)
