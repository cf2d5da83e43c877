"""The reference convolution: compose K = A·D, then call torch (oneDNN or cuDNN)."""

import torch
from torch import Tensor
from torch.nn import functional as F

from dnc_ext.ops.conv.kernel import Backward, ConvShape, Gradients, Kernel


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return None


def compose(atoms: Tensor, coefficients: Tensor) -> Tensor:
    """(m, kh, kw), (n, c, m) -> K (n, c, kh, kw), in the atoms' dtype even under autocast."""
    kernel = _product(coefficients.flatten(0, 1), atoms.flatten(1))
    return kernel.view(*coefficients.shape[:2], *atoms.shape[1:])


def _product(left: Tensor, right: Tensor) -> Tensor:
    if autocast_dtype(left.device) is None:
        return left @ right
    with torch.autocast(left.device.type, enabled=False):
        return left @ right


def weight_for(x: Tensor, atoms: Tensor, coefficients: Tensor) -> Tensor:
    """K in the dtype of x (batch, c, height, width). For cuDNN, the same copy lays it out as x."""
    kernel = compose(atoms, coefficients)
    if x.is_cuda and x.stride(1) == 1:
        return kernel.to(x.dtype, memory_format=torch.channels_last)
    return kernel.to(x.dtype)


def forward_with(kernel: Tensor, x: Tensor, bias: Tensor | None, shape: ConvShape) -> Tensor:
    bias = None if bias is None else bias.to(x.dtype)
    options = shape.stride, shape.padding, shape.dilation, shape.groups
    y = F.conv2d(x.permute(0, 3, 1, 2), kernel, bias, *options)
    return y.permute(0, 2, 3, 1).to(x.dtype).contiguous()


def backward_with(kernel: Tensor, call: Backward) -> Gradients:
    grad_y, x, atoms, coefficients, shape, need_x, need_atoms = call
    grad_x, grad_kernel, _ = torch.ops.aten.convolution_backward(
        grad_y.permute(0, 3, 1, 2),
        x.permute(0, 3, 1, 2),
        kernel,
        bias_sizes=None,
        transposed=False,
        output_padding=(0, 0),
        output_mask=(need_x, need_atoms, False),
        **shape.options,
    )
    grad_atoms = None
    if need_atoms:
        rows = grad_kernel.to(atoms.dtype, memory_format=torch.contiguous_format)
        rows = rows.flatten(0, 1).flatten(1)  # (n·c, kh·kw)
        grad_atoms = _product(coefficients.flatten(0, 1).T, rows).view_as(atoms)
    return grad_x.permute(0, 2, 3, 1).contiguous() if need_x else None, grad_atoms


def _forward(
    x: Tensor, atoms: Tensor, coefficients: Tensor, bias: Tensor | None, shape: ConvShape
) -> Tensor:
    return forward_with(weight_for(x.permute(0, 3, 1, 2), atoms, coefficients), x, bias, shape)


def _backward(call: Backward) -> Gradients:
    kernel = weight_for(call.x.permute(0, 3, 1, 2), call.atoms, call.coefficients)
    return backward_with(kernel, call)


KERNEL = Kernel("composed", lambda *_: None, _forward, _backward, lambda *_: (1.0, 1.0))
