"""What every atom-convolution kernel is given, and what it must offer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

Pair = tuple[int, int]
Gradients = tuple[Tensor | None, Tensor | None]  # of x and of the atoms; None if not needed
Costs = tuple[float, float]  # the time of each pass, as a share of the composed kernel's


def out_side(side: int, kernel: int, stride: int, padding: int, dilation: int = 1) -> int:
    """Of a convolution's or a pooling's result."""
    return (side + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1


class ConvShape(NamedTuple):
    """One call's sizes and options. Padding is zeros, equal on both sides."""

    batch: int
    in_channels: int
    out_channels: int
    size: Pair
    kernel_size: Pair
    num_atoms: int  # 0 for a layer that is not divided
    stride: Pair
    padding: Pair
    dilation: Pair
    groups: int
    dtype: torch.dtype  # of x and y; on the fast path, of the products' operands

    @property
    def out_size(self) -> Pair:
        options = self.kernel_size, self.stride, self.padding, self.dilation
        height, width = map(out_side, self.size, *options)
        return height, width

    @property
    def depthwise(self) -> bool:
        return self.groups == self.in_channels == self.out_channels

    @property
    def options(self) -> dict[str, int | Pair]:
        """The keywords that torch's conv2d and conv_shape() in csrc/conv.h both take."""
        return {
            "stride": self.stride,
            "padding": self.padding,
            "dilation": self.dilation,
            "groups": self.groups,
        }


class Plan(NamedTuple):
    """The name of the kernel that runs each pass."""

    forward: str
    backward: str


class Backward(NamedTuple):
    """What one backward pass reads, and which gradients it owes."""

    grad_y: Tensor
    x: Tensor
    atoms: Tensor
    coefficients: Tensor
    shape: ConvShape
    need_x: bool = True
    need_atoms: bool = True


@dataclass(frozen=True)
class Kernel:
    """One way to compute the convolution: a row of the kernel table.

    x, y and their gradients are contiguous (batch, height, width, channels), in `shape.dtype`.
    atoms (m, kh, kw), coefficients (n, c/groups, m), bias (n,) and the atoms' gradient are
    contiguous float32, or float64 if x is.
    """

    name: str
    refusal: Callable[[ConvShape, torch.device], str | None]  # why it cannot run, if it cannot
    # (x, atoms, coefficients, bias, shape) -> y
    forward: Callable[[Tensor, Tensor, Tensor, Tensor | None, ConvShape], Tensor]
    backward: Callable[[Backward], Gradients]
    cost: Callable[[ConvShape, torch.device], Costs]  # infinite where nobody knows
