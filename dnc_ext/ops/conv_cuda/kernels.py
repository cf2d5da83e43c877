"""Which shapes each kernel in csrc/cuda/conv_*.cu takes, and the memory that it is handed."""

import math
from typing import Any

import torch
from torch import Tensor

from dnc_ext.ops import native
from dnc_ext.ops.conv_cuda import card
from dnc_ext.ops.conv_kernel import Backward, ConvKernel, ConvShape, Gradients

_workspace_bytes: dict[tuple[object, ...], int] = {}


class CudaKernel:
    """A ConvKernel over one DNC_KERNEL, which takes the arguments of Pass in conv_common.cuh."""

    def entry(self, shape: ConvShape, device: torch.device) -> str:
        raise NotImplementedError

    def refusal(self, shape: ConvShape) -> str | None:
        if shape.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            return f"it takes float32, float16 or bfloat16, not {shape.dtype}; use 'composed'"
        return None

    def forward(
        self, x: Tensor, atoms: Tensor, coefficients: Tensor, bias: Tensor | None, shape: ConvShape
    ) -> Tensor:
        y = x.new_empty(shape.batch, *shape.out_size, shape.out_channels)
        _launch(self.entry(shape, x.device), shape, x, y, atoms, coefficients, bias=bias)
        return y

    def backward(self, call: Backward) -> Gradients:
        grad_y, x, atoms, coefficients, shape, need_x, need_atoms = call
        grads = (
            x.new_empty(x.shape) if need_x else None,
            atoms.new_empty(atoms.shape) if need_atoms else None,
        )
        entry = self.entry(shape, x.device)
        _launch(entry, shape, x, _aligned(grad_y), atoms, coefficients, grads=grads)
        return grads


class Fused(CudaKernel):
    """Any shape, without forming K. Hopper runs Patch where the maps fill half of its tiles."""

    def entry(self, shape: ConvShape, device: torch.device) -> str:
        patch = Patch()
        if card.capability(device) == card.HOPPER and not patch.refusal(shape):
            return "conv_patch" if patch.occupancy(shape) >= 0.5 else "conv_fused"
        return "conv_fused"


class Depthwise(CudaKernel):
    def entry(self, shape: ConvShape, device: torch.device) -> str:
        return "conv_depthwise"

    def refusal(self, shape: ConvShape) -> str | None:
        if not shape.depthwise or max(shape.kernel_size) > 7:
            return "it takes depthwise layers up to 7×7"
        if shape.stride not in ((1, 1), (2, 2)) or shape.dilation != (1, 1):
            return "it takes stride 1 or 2, and no dilation"
        return super().refusal(shape)


class HopperKernel(CudaKernel):
    """The native side refuses any other card."""

    def refusal(self, shape: ConvShape) -> str | None:
        geometry = shape.kernel_size, shape.padding, shape.dilation, shape.groups
        if geometry != ((3, 3), (1, 1), (1, 1), 1):
            return "it takes dense 3×3 layers with padding 1 and no dilation"
        unit = 16 // shape.dtype.itemsize
        if shape.in_channels % unit or shape.out_channels % unit:
            return f"it takes channels in multiples of {unit}"
        if card.precision(shape.dtype) == "float32":
            return "it takes float32 only as TF32, which is turned off"
        return super().refusal(shape)


class Patch(HopperKernel):
    def entry(self, shape: ConvShape, device: torch.device) -> str:
        return "conv_patch"

    def refusal(self, shape: ConvShape) -> str | None:
        most = 1024 // shape.dtype.itemsize  # 200 pixels must fit in shared memory
        if shape.stride != (1, 1) or max(shape.in_channels, shape.out_channels) > most:
            return f"it takes stride 1, and up to {most} channels"
        return super().refusal(shape)

    def occupancy(self, shape: ConvShape) -> float:
        """The share of its tiles that is useful: a 7×7 patch, or 14×14 tiles that overlap by 2."""
        if max(shape.size) <= 7:
            return math.prod(shape.size) / 49
        return math.prod(side / (14 * max(math.ceil((side - 2) / 12), 1)) for side in shape.size)


class Tiled(HopperKernel):
    def entry(self, shape: ConvShape, device: torch.device) -> str:
        return "conv_tiled"

    def refusal(self, shape: ConvShape) -> str | None:
        if shape.stride not in ((1, 1), (2, 2)) or min(shape.size) < shape.stride[0]:
            return "it takes stride 1, or stride 2 on maps of 2×2 or more"
        return super().refusal(shape)

    def backward(self, call: Backward) -> Gradients:
        if call.shape.dtype != torch.float32 or not call.need_atoms:
            return super().backward(call)
        # dK would need transposed operands, which wgmma lacks in TF32.
        grad_x = super().backward(call._replace(need_atoms=False))[0] if call.need_x else None
        return grad_x, Fused().backward(call._replace(need_x=False))[1]


KERNELS: dict[str, ConvKernel] = {
    "fused": Fused(),
    "depthwise": Depthwise(),
    "patch": Patch(),
    "tiled": Tiled(),
}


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
    key = entry, shape, x.device, tf32, grad_x is None, grad_atoms is None
    if key not in _workspace_bytes:
        answer = torch.zeros(1, dtype=torch.int64, device="cpu")
        question = {**arguments, "workspace": None, "workspace_bytes": answer}
        native.launch_on(x.device, entry, question)
        _workspace_bytes[key] = int(answer)
    workspace = x.new_empty(_workspace_bytes[key], dtype=torch.uint8)
    native.launch(entry, **arguments, workspace=workspace, workspace_bytes=None)
