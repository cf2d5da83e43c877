"""atom_conv2d: checks its arguments, applies autocast and padding, and runs the plan."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from dnc_ext.errors import InputError
from dnc_ext.ops.conv.autograd import forward_op, shape_of
from dnc_ext.ops.conv.composed import autocast_dtype, weight_for
from dnc_ext.ops.conv.kernel import Pair, Plan
from dnc_ext.ops.conv.table import COMPOSED, make_plan

Size = int | Sequence[int]


def atom_conv2d(
    x: Tensor,
    atoms: Tensor,
    coefficients: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
    *,
    algorithm: str = "auto",
) -> Tensor:
    """torch's conv2d with the weight `coefficients @ atoms`.

    Args:
        x: (batch, c, height, width), or one image.
        atoms: (m, kh, kw). They get a gradient, as do x and the bias.
        coefficients: (n, c/groups, m). They are constants, unless `algorithm` is "composed".
        bias, stride, padding, dilation, groups: As for conv2d, which also gives the result's shape.
        algorithm: As for `AtomConv2d`. Only "composed" is sure to have a second derivative.

    Raises:
        InputError: The shapes or dtypes do not fit.
        BuildError: `algorithm` is "fused", and the kernels cannot be built.

    Example:
        >>> y = atom_conv2d(x, torch.randn(6, 3, 3), torch.randn(128, 64, 6), padding=1)
    """
    options = stride, padding, dilation, groups
    return convolve(x, atoms, coefficients, bias, *options, "zeros", algorithm)[0]


def convolve(
    x: Tensor,
    atoms: Tensor,
    coefficients: Tensor,
    bias: Tensor | None,
    stride: Size,
    padding: Size | str,
    dilation: Size,
    groups: int,
    padding_mode: str,
    algorithm: str,
) -> tuple[Tensor, Plan]:
    """atom_conv2d with a padding mode; also says which kernels run."""
    if x.dim() == 3:
        options = stride, padding, dilation, groups, padding_mode, algorithm
        y, plan = convolve(x[None], atoms, coefficients, bias, *options)
        return y[0], plan
    dtype = autocast_dtype(x.device) if x.dtype != torch.float64 else None
    _check_tensors(x, atoms, coefficients, bias, groups, autocast=dtype is not None)
    stride, dilation = pair(stride, "stride", 1), pair(dilation, "dilation", 1)
    x, zeros = _pad(x, padding, padding_mode, atoms.shape[1:], stride, dilation)
    x = x if dtype is None else x.to(dtype)
    geometry = (*stride, *zeros, *dilation, groups)
    shape = shape_of(x, atoms, coefficients, geometry)
    if min(*shape.out_size, *shape.size) < 1:
        raise InputError(
            f"an input of size {shape.size} with padding {shape.padding} is smaller than a "
            f"kernel of size {shape.kernel_size} with dilation {shape.dilation}"
        )

    plan = make_plan(algorithm, shape, x.device)
    if algorithm != "composed" and coefficients.requires_grad:
        coefficients = coefficients.detach()
    if plan == COMPOSED:
        kernel = weight_for(x, atoms, coefficients)
        return F.conv2d(x, kernel, bias, stride, zeros, dilation, groups), plan
    wide = torch.promote_types(x.dtype, torch.float32)
    weights = atoms.to(wide), coefficients.to(wide), None if bias is None else bias.to(wide)
    return forward_op(x, *weights, geometry, *plan), plan


def pair(value: Size, name: str, least: int) -> Pair:
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    if len(values) not in (1, 2) or min(values) < least:
        raise InputError(f"{name} must be one or two integers of at least {least}, got {value}")
    return values[0], values[-1]


def _pad(
    x: Tensor, padding: Size | str, mode: str, kernel: Sequence[int], stride: Pair, dilation: Pair
) -> tuple[Tensor, Pair]:
    """Applies what the kernels cannot, and returns the equal zero padding that is left to them."""
    if not isinstance(padding, str):
        total = [2 * side for side in pair(padding, "padding", 0)]
    elif padding == "valid":
        total = [0, 0]
    elif padding == "same" and stride == (1, 1):
        total = [dilation[axis] * (kernel[axis] - 1) for axis in (0, 1)]
    else:
        raise InputError(f"padding {padding!r} is neither 'valid', nor 'same' with stride 1")
    return pad_evenly(x, total[0], total[1], mode)


def pad_evenly(x: Tensor, rows: int, columns: int, mode: str = "zeros") -> tuple[Tensor, Pair]:
    """Shares `rows` and `columns` of padding between the two sides; an odd one goes last."""
    top, left = rows // 2, columns // 2
    if mode != "zeros":
        return F.pad(x, (left, columns - left, top, rows - top), mode), (0, 0)
    if rows % 2 or columns % 2:
        x = F.pad(x, (0, columns % 2, 0, rows % 2))
    return x, (top, left)


def _check_tensors(
    x: Tensor, atoms: Tensor, coefficients: Tensor, bias: Tensor | None, groups: int, autocast: bool
) -> None:
    if (x.dim(), atoms.dim(), coefficients.dim()) != (4, 3, 3):
        raise InputError(
            "expected x (batch, c, height, width), atoms (m, kh, kw) and coefficients "
            f"(n, c/groups, m), got {[*x.shape]}, {[*atoms.shape]} and {[*coefficients.shape]}"
        )
    n, c, m = coefficients.shape
    if m != atoms.shape[0]:
        raise InputError(f"the coefficients mix {m} atoms, but there are {atoms.shape[0]}")
    if atoms.numel() == 0 or coefficients.numel() == 0:
        raise InputError("the atoms and the coefficients must not be empty")
    if groups < 1 or n % groups:
        raise InputError(f"{n} output channels cannot form {groups} groups")
    if x.shape[1] != c * groups:
        raise InputError(f"expected an input with {c * groups} channels, got {x.shape[1]}")
    if bias is not None and bias.shape != (n,):
        raise InputError(f"expected a bias of shape [{n}], got {[*bias.shape]}")
    for weight in (atoms, coefficients) if bias is None else (atoms, coefficients, bias):
        if weight.device != x.device:
            raise InputError(f"the input is on {x.device}, but the weights are on {weight.device}")
        if not x.is_floating_point() or (weight.dtype != x.dtype and not autocast):
            raise InputError(f"the input is {x.dtype} and the weights {weight.dtype}: cast one")
