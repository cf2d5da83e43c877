"""The CPU rows of the kernel table. Their costs are estimates, which bench/ holds to account."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from dnc_ext.ops import native
from dnc_ext.ops.build import targets
from dnc_ext.ops.conv.kernel import Backward, ConvShape, Costs, Gradients, Kernel
from dnc_ext.ops.packed import operators
from dnc_ext.ops.packed.form import DIRECT, LINE, WINOGRAD, Form
from dnc_ext.ops.precision import INT16, has_matrix_unit
from dnc_ext.ops.private_torch import assume_constant_result

NEVER = math.inf, math.inf
LEAST_CHANNELS = 8  # fewer do not fill a vector
LEAST_FUSED_CHANNELS = 16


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

    return Kernel(name, _refusal(accepts, needs), forward, backward, lambda shape, _: cost(shape))


def _packed_row(name: str, cost: float, accepts: Callable[[ConvShape], bool], needs: str) -> Kernel:
    """What the fast path runs, here with no epilogue, and with filters packed at each call."""

    def form_of(shape: ConvShape) -> Form:
        return Form(shape, name, INT16 if _is_narrow(shape.dtype) else 0)

    def forward(
        x: Tensor, atoms: Tensor, coefficients: Tensor, bias: Tensor | None, shape: ConvShape
    ) -> Tensor:
        y, _ = operators.forward(form_of(shape), _as_map(x), coefficients, atoms, bias)
        return y.permute(0, 2, 3, 1).to(x.dtype)

    def backward(call: Backward) -> Gradients:
        grad_y, x, atoms, coefficients, shape, need_x, need_atoms = call
        wanted, maps = ["x"] * need_x + ["atoms"] * need_atoms, (_as_map(grad_y), _as_map(x))
        grads = operators.backward(form_of(shape), wanted, *maps, coefficients, atoms)
        return grads["x"].permute(0, 2, 3, 1).to(x.dtype) if need_x else None, grads.get("atoms")

    def costs(shape: ConvShape, device: torch.device) -> Costs:
        """Half of backward is the atoms' gradient, which is multiplied in float32."""
        if min(shape.in_channels, shape.out_channels) < LEAST_CHANNELS:
            return NEVER
        wide = cost * _float32_cost(shape.dtype)
        own = wide / 2 if _is_narrow(shape.dtype) else wide
        return own, (own + wide) / 2

    return Kernel(name, _refusal(accepts, needs), forward, backward, costs)


def _refusal(
    accepts: Callable[[ConvShape], bool], needs: str
) -> Callable[[ConvShape, torch.device], str | None]:
    return lambda shape, device: None if accepts(shape) else f"it needs {needs}"


def _as_map(pixels: Tensor) -> Tensor:
    return pixels.float().permute(0, 3, 1, 2)


@assume_constant_result
def _is_narrow(dtype: torch.dtype) -> bool:
    """16-bit maps are multiplied as integers, which are as fast and round less."""
    return dtype.itemsize == 2 and targets.cpu_isa() != "portable"


@assume_constant_result
def _float32_cost(dtype: torch.dtype) -> float:
    """Of a product in float32, as a share of oneDNN's in this type."""
    if dtype == torch.float64 or (dtype == torch.bfloat16 and has_matrix_unit()):
        return math.inf
    return 2 if dtype == torch.bfloat16 and targets.cpu_isa() == "avx512_bf16" else 1


def _fits_direct(shape: ConvShape) -> bool:
    return shape.groups == 1 and shape.dtype != torch.float64


def _fits_winograd(shape: ConvShape) -> bool:
    plain = shape.stride == shape.padding == shape.dilation == (1, 1)
    whole = not (shape.in_channels % LINE or shape.out_channels % LINE)
    return _fits_direct(shape) and plain and whole and shape.kernel_size == (3, 3)


def _fits_depthwise(shape: ConvShape) -> bool:
    return shape.depthwise and shape.dtype != torch.float64


def _fused_cost(shape: ConvShape) -> Costs:
    """Multiply-adds for a pixel and an input channel: m·(n + passes·taps) against passes·n·taps."""
    narrowest = min(shape.in_channels, shape.out_channels) // shape.groups
    if narrowest < LEAST_FUSED_CHANNELS or not shape.num_atoms or _fits_winograd(shape):
        return NEVER
    m, n = shape.num_atoms, shape.out_channels // shape.groups
    taps = shape.kernel_size[0] * shape.kernel_size[1]
    share = _float32_cost(shape.dtype) * m / (1.1 * n * taps)
    return share * (n + taps), share * (n + 2 * taps) / 2


def _depthwise_cost(shape: ConvShape) -> Costs:
    """A 3×3 is bound by memory, and there oneDNN has a fast path that needs no copy."""
    return NEVER if shape.kernel_size == (3, 3) else (0.5, 0.5)


KERNELS = (
    _row("fused", _fused_cost),
    _packed_row(DIRECT, 0.9, _fits_direct, "one group, and not float64"),
    _packed_row(
        WINOGRAD,
        0.45,
        _fits_winograd,
        "a dense 3×3 with stride, padding and dilation 1, channels in multiples of 16, not float64",
    ),
    _row("depthwise", _depthwise_cost, _fits_depthwise, "one filter per channel, not float64"),
)
