"""Normalisation with frozen statistics, a residual and ReLU, in one pass each way."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from dnc_ext.ops import native
from dnc_ext.ops.conv.kernel import out_side

# For each backend: the dtypes of maps, each with that of the channels' vectors.
DTYPES = {
    "cpu": {torch.float32: torch.float32, torch.float64: torch.float64},
    "cuda": dict.fromkeys((torch.float32, torch.float16, torch.bfloat16), torch.float32),
}
CUDA_SLABS = 528  # the most blocks that share a channel's rows: four to each of an H100's SMs
CUDA_SLAB_ROWS = 64  # and the fewest rows that are worth a block


class Norm(NamedTuple):
    """A BatchNorm's vectors, each (channels,)."""

    weight: Tensor
    bias: Tensor
    mean: Tensor
    variance: Tensor
    eps: float


class Window(NamedTuple):
    """A max-pool's square window."""

    kernel_size: int
    stride: int
    padding: int

    def fits(self, *sides: int) -> bool:
        """Whether torch would pool a map with these sides."""
        return 2 * self.padding <= self.kernel_size <= min(sides) + 2 * self.padding


def frozen_norm(
    x: Tensor,  # (N, C, H, W)
    norm: Norm,
    residual: Tensor | None = None,
    *,
    relu: bool = False,
    pool: Window | None = None,
) -> tuple[Tensor, Tensor]:
    """max_pool(relu(norm(x) + residual)), channels_last, as two tensors on the same memory.

    If two layers read the result, give one to each: the backward pass then adds their gradients
    as it reads them, which saves autograd a pass of its own.
    """
    if _has_kernel(x, norm, residual):
        if pool and pool.fits(*x.shape[2:]) and residual is None and not x.requires_grad:
            # Each channel's map is monotonic, so pooling can come first, with no backward pass.
            x, pool = _signed_pool(x, norm.weight.detach(), pool), None
        y, alias = _FrozenNorm.apply(x, residual, *norm, relu)
    else:
        y = alias = frozen_norm_reference(x, norm, residual, relu)
    if pool:
        y = alias = F.max_pool2d(y, *pool)
    return y, alias


def frozen_norm_reference(x: Tensor, norm: Norm, residual: Tensor | None, relu: bool) -> Tensor:
    y = F.batch_norm(x, norm.mean, norm.variance, norm.weight, norm.bias, eps=norm.eps)
    if residual is not None:
        y = y + residual
    return y.relu() if relu else y


@torch.library.custom_op("dnc_ext::signed_pool", mutates_args=())
def _signed_pool(x: Tensor, weight: Tensor, window: Sequence[int]) -> Tensor:
    """Max-pools the channels whose weight is at least 0, and min-pools the rest. No gradient."""
    y = _empty_pooled(x, weight, window)
    native.launch("signed_pool", x=rows(x), weight=weight, y=rows(y), **Window(*window)._asdict())
    return y


@_signed_pool.register_fake
def _empty_pooled(x: Tensor, weight: Tensor, window: Sequence[int]) -> Tensor:
    return empty_map(x, (*x.shape[:2], *(out_side(n, *window) for n in x.shape[2:])))


@torch.library.custom_op("dnc_ext::frozen_norm", mutates_args=())
def _forward(
    x: Tensor, residual: Tensor | None, vectors: Sequence[Tensor], eps: float, relu: bool
) -> Tensor:
    y, norm = empty_map(x, x.shape), Norm._make([*vectors, eps])
    maps = {"x": rows(x), "residual": rows(residual), "y": rows(y)}
    native.launch("norm_forward", **maps, **norm._asdict(), relu=relu)
    return y


_forward.register_fake(lambda x, *rest: empty_map(x, x.shape))


@torch.library.custom_op("dnc_ext::frozen_norm_backward", mutates_args=())
def _backward(
    needs: Sequence[bool],
    x: Tensor,
    y: Tensor | None,
    vectors: Sequence[Tensor],
    eps: float,
    relu: bool,
    grad_y: Tensor,
    grad_twin: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x, the residual, and (2, C) the weight and bias. Unneeded ones are empty."""
    grads = grad_x, grad_residual, grad_affine = _empty_gradients(needs, x, y, vectors)
    partials, weight = None, vectors[0]
    if native.backend(x.device) == "cuda":
        slabs = min(CUDA_SLABS, 1 + x.numel() // len(weight) // CUDA_SLAB_ROWS)
        partials = weight.new_empty(slabs, 2, len(weight))
    native.launch(
        "norm_backward",
        x=rows(x),
        y=rows(y),
        grad_y=rows(grad_y),
        grad_twin=rows(grad_twin),
        grad_x=rows(grad_x) if needs[0] else None,
        grad_residual=rows(grad_residual) if needs[1] else None,
        grad_affine=grad_affine if needs[2] else None,
        partials=partials,
        **Norm._make([*vectors, eps])._asdict(),
        relu=relu,
    )
    return grads


@_backward.register_fake
def _empty_gradients(
    needs: Sequence[bool], x: Tensor, y: Tensor | None, vectors: Sequence[Tensor], *rest: Any
) -> tuple[Tensor, Tensor, Tensor]:
    grad_x, grad_residual = (empty_map(x, x.shape) if n else x.new_empty(0) for n in needs[:2])
    return grad_x, grad_residual, vectors[0].new_empty(2, x.shape[1] if needs[2] else 0)


class _FrozenNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
        *vectors, ctx.eps, ctx.relu = rest
        x = x.contiguous(memory_format=torch.channels_last)
        y = _forward(x, residual, vectors, ctx.eps, ctx.relu)
        ctx.save_for_backward(x, y if ctx.relu and residual is not None else None, *vectors)
        ctx.set_materialize_grads(False)
        return y, y.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        grad_y, grad_twin = grads if grads[0] is not None else reversed(grads)
        if grad_y is None:
            return (None,) * len(ctx.needs_input_grad)
        needs = [*ctx.needs_input_grad[:2], any(ctx.needs_input_grad[2:4])]
        x, y, *vectors = ctx.saved_tensors
        *maps, affine = _backward(needs, x, y, vectors, ctx.eps, ctx.relu, grad_y, grad_twin)
        found = zip((*maps, *affine), ctx.needs_input_grad, strict=False)
        return *(grad if needed else None for grad, needed in found), None, None, None, None


def _has_kernel(x: Tensor, norm: Norm, residual: Tensor | None) -> bool:
    """Broadcasting, mixed dtypes and shapes that are errors are left to torch."""
    vector_dtype = DTYPES.get(native.backend(x.device), {}).get(x.dtype)
    vectors = (norm.weight, norm.bias, norm.mean, norm.variance)
    return (
        x.dim() == 4
        and x.numel() > 0
        and all(v.dtype == vector_dtype and v.shape == x.shape[1:2] for v in vectors)
        and (residual is None or _alike(residual, x))
        and native.available(x.device)
    )


def _alike(other: object, x: Tensor) -> bool:
    return isinstance(other, Tensor) and (other.shape, other.dtype) == (x.shape, x.dtype)


def rows(x: Tensor | None) -> Tensor | None:
    """(N, H, W, C), contiguous: a view of a channels_last map, and a copy of any other."""
    return None if x is None else x.permute(0, 2, 3, 1).contiguous()


def empty_map(like: Tensor, shape: Sequence[int]) -> Tensor:
    """(N, C, H, W), channels_last, with the device and dtype of `like`."""
    layout = torch.channels_last
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout)
