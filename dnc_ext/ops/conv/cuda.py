"""The CUDA rows of the kernel table. Their costs are measured ones, or else infinite."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dnc_ext.errors import BuildError, warn
from dnc_ext.ops import native
from dnc_ext.ops.conv import card, timings
from dnc_ext.ops.conv.kernel import Backward, ConvShape, Gradients, Kernel
from dnc_ext.ops.private_torch import assume_constant_result

Refusal = Callable[[ConvShape, torch.device], str | None]


def _row(name: str, refusal: Refusal) -> Kernel:
    """Launches csrc/cuda/conv_{name}.cu, which takes the arguments of Pass in conv_common.cuh."""

    def forward(
        x: Tensor, atoms: Tensor, coefficients: Tensor, bias: Tensor | None, shape: ConvShape
    ) -> Tensor:
        y = x.new_empty(shape.batch, *shape.out_size, shape.out_channels)
        _launch(entry(name, shape, x.device), shape, x, y, atoms, coefficients, bias=bias)
        return y

    def backward(call: Backward) -> Gradients:
        grad_y, x, atoms, coefficients, shape, need_x, need_atoms = call
        if name == "tiled" and shape.dtype == torch.float32 and need_atoms:
            # dK would need transposed operands, which wgmma lacks in TF32.
            grad_x = backward(call._replace(need_atoms=False))[0] if need_x else None
            return grad_x, FUSED.backward(call._replace(need_x=False))[1]
        grads = (
            x.new_empty(x.shape) if need_x else None,
            atoms.new_empty(atoms.shape) if need_atoms else None,
        )
        tensors = x, _aligned(grad_y), atoms, coefficients
        _launch(entry(name, shape, x.device), shape, *tensors, grads=grads)
        return grads

    return Kernel(
        name, refusal, forward, backward, lambda shape, device: timings.cost(name, shape, device)
    )


def entry(name: str, shape: ConvShape, device: torch.device) -> str:
    """The library that runs a row. Hopper runs `fused` as `patch` where its tiles are half full."""
    if name == "fused" and not _patch_refusal(shape, device) and _patch_occupancy(shape) >= 0.5:
        return "conv_patch"
    return f"conv_{name}"


def libraries(name: str, dtype: torch.dtype) -> list[str]:
    """Those that `auto` may launch for a row."""
    if name == "tiled" and dtype == torch.float32:
        return ["conv_tiled", "conv_patch", "conv_fused"]
    return [] if name == "composed" else [f"conv_{name}"]


@assume_constant_result
def can_build(forward: str, backward: str, dtype: torch.dtype) -> bool:
    """Builds these rows' libraries if need be. If one fails, warns that cuDNN will run."""
    try:
        for name in libraries(forward, dtype) + libraries(backward, dtype):
            native.library(name)
    except BuildError as error:
        warn(f"convolving with cuDNN; {error}")
        return False
    return True


def _refusal(shape: ConvShape, device: torch.device) -> str | None:
    if card.capability(device) < 80:
        return "it needs a GPU of compute capability 8.0 or later"
    if shape.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return f"it takes float32, float16 or bfloat16, not {shape.dtype}; use 'composed'"
    return None


def _depthwise_refusal(shape: ConvShape, device: torch.device) -> str | None:
    if not shape.depthwise or max(shape.kernel_size) > 7:
        return "it takes depthwise layers up to 7×7"
    if shape.stride not in ((1, 1), (2, 2)) or shape.dilation != (1, 1):
        return "it takes stride 1 or 2, and no dilation"
    return _refusal(shape, device)


def _wgmma_refusal(shape: ConvShape, device: torch.device) -> str | None:
    if card.capability(device) != card.HOPPER:
        return "it needs a GPU of compute capability 9.0"
    geometry = shape.kernel_size, shape.padding, shape.dilation, shape.groups
    if geometry != ((3, 3), (1, 1), (1, 1), 1):
        return "it takes dense 3×3 layers with padding 1 and no dilation"
    unit = 16 // shape.dtype.itemsize
    if shape.in_channels % unit or shape.out_channels % unit:
        return f"it takes channels in multiples of {unit}"
    if card.precision(shape.dtype) == "float32":
        return "it takes float32 only as TF32, which is turned off"
    return _refusal(shape, device)


def _patch_refusal(shape: ConvShape, device: torch.device) -> str | None:
    most = 1024 // shape.dtype.itemsize  # 200 pixels must fit in shared memory
    if shape.stride != (1, 1) or max(shape.in_channels, shape.out_channels) > most:
        return f"it takes stride 1, and up to {most} channels"
    return _wgmma_refusal(shape, device)


def _patch_occupancy(shape: ConvShape) -> float:
    """The share of its tiles that is useful: a 7×7 patch, or 14×14 tiles that overlap by 2."""
    if max(shape.size) <= 7:
        return math.prod(shape.size) / 49
    return math.prod(side / (14 * max(math.ceil((side - 2) / 12), 1)) for side in shape.size)


def _tiled_refusal(shape: ConvShape, device: torch.device) -> str | None:
    if shape.stride not in ((1, 1), (2, 2)) or min(shape.size) < shape.stride[0]:
        return "it takes stride 1, or stride 2 on maps of 2×2 or more"
    return _wgmma_refusal(shape, device)


FUSED = _row("fused", _refusal)
KERNELS = (
    _row("depthwise", _depthwise_refusal),
    _row("tiled", _tiled_refusal),
    _row("patch", _patch_refusal),
    FUSED,
)


def _aligned(tensor: Tensor) -> Tensor:
    """A view may start anywhere in its storage, but the kernels move 16 bytes at a time."""
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def _launch(
    entry: str,
    shape: ConvShape,
    x: Tensor,
    y: Tensor,
    atoms: Tensor,
    coefficients: Tensor,
    *,
    bias: Tensor | None = None,
    grads: Gradients | None = None,
) -> None:
    """Forward, fills `y`. Backward, `y` holds its own gradient, and `grads` are filled."""
    grad_x, grad_atoms = grads or (None, None)
    tf32 = card.precision(shape.dtype) == "tf32"
    arguments: dict[str, Any] = {
        "x": _aligned(x),
        "y": y,
        "atoms": atoms,
        "coefficients": coefficients,
        "bias": bias,
        "grad_x": grad_x,
        "grad_atoms": grad_atoms,
        "backward": grads is not None,
        "tf32": tf32,
        **shape.options,
    }
    size = torch.zeros(1, dtype=torch.int64, device="cpu")
    native.launch_on(x.device, entry, {**arguments, "workspace": None, "workspace_bytes": size})
    workspace = x.new_empty(int(size), dtype=torch.uint8)
    native.launch(entry, **arguments, workspace=workspace, workspace_bytes=None)
