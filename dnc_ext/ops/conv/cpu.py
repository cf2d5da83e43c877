"""The CPU rows of the kernel table. Their costs are estimates, which bench/ holds to account."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from dnc_ext.ops import native
from dnc_ext.ops.conv.kernel import Backward, ConvShape, Costs, Gradients, Kernel

NEVER = math.inf, math.inf
LEAST_CHANNELS = 16  # fewer do not fill the kernels' vectors


def _row(
    name: str,
    cost: Callable[[ConvShape], Costs],
    accepts: Callable[[ConvShape], bool] = lambda shape: True,
    needs: str = "",
) -> Kernel:
    """Launches csrc/cpu/{name}.cpp. 16-bit activations are widened to the atoms' float32."""

    def forward(
        x: Tensor, atoms: Tensor, coefficients: Tensor, bias: Tensor | None, shape: ConvShape
    ) -> Tensor:
        y = atoms.new_empty(shape.batch, *shape.out_size, shape.out_channels)
        native.launch(
            f"{name}_forward",
            x=x.to(atoms.dtype),
            atoms=atoms,
            coefficients=coefficients,
            bias=bias,
            y=y,
            **shape.options,
        )
        return y.to(x.dtype)

    def backward(call: Backward) -> Gradients:
        grad_y, x, atoms, coefficients, shape, need_x, need_atoms = call
        grad_x = atoms.new_empty(x.shape) if need_x else None
        grad_atoms = atoms.new_empty(atoms.shape) if need_atoms else None
        native.launch(
            f"{name}_backward",
            grad_y=grad_y.to(atoms.dtype),
            x=x.to(atoms.dtype),
            atoms=atoms,
            coefficients=coefficients,
            grad_x=grad_x,
            grad_atoms=grad_atoms,
            **shape.options,
        )
        return None if grad_x is None else grad_x.to(x.dtype), grad_atoms

    return Kernel(
        name,
        lambda shape, device: None if accepts(shape) else f"it needs {needs}",
        forward,
        backward,
        # oneDNN has 16-bit matrix units where the CPU does.
        lambda shape, device: cost(shape) if shape.dtype == torch.float32 else NEVER,
    )


def _is_wide(shape: ConvShape) -> bool:
    return min(shape.in_channels, shape.out_channels) // shape.groups >= LEAST_CHANNELS


def _fits_winograd(shape: ConvShape) -> bool:
    plain = shape.stride == shape.padding == shape.dilation == (1, 1) and shape.groups == 1
    return plain and shape.kernel_size == (3, 3) and shape.dtype != torch.float64


def _fits_depthwise(shape: ConvShape) -> bool:
    return shape.depthwise and shape.dtype != torch.float64


def _fused_cost(shape: ConvShape) -> Costs:
    """Multiply-adds for a pixel and an input channel: m·(n + passes·taps) against passes·n·taps."""
    if not _is_wide(shape) or _fits_winograd(shape):
        return NEVER
    m, n = shape.num_atoms, shape.out_channels // shape.groups
    taps = shape.kernel_size[0] * shape.kernel_size[1]
    return m * (n + taps) / (1.1 * n * taps), m * (n + 2 * taps) / (2.2 * n * taps)


def _winograd_cost(shape: ConvShape) -> Costs:
    return (0.5, 0.5) if _is_wide(shape) else NEVER


def _depthwise_cost(shape: ConvShape) -> Costs:
    """A 3×3 is bound by memory, and there oneDNN has a fast path that needs no copy."""
    return NEVER if shape.kernel_size == (3, 3) else (0.5, 0.5)


KERNELS = (
    _row("fused", _fused_cost),
    _row(
        "winograd",
        _winograd_cost,
        _fits_winograd,
        "a dense 3×3 with stride, padding and dilation 1, not float64",
    ),
    _row("depthwise", _depthwise_cost, _fits_depthwise, "one filter per channel, not float64"),
)
