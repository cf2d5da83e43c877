"""Self-attention, with no mask and no dropout."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from dnc_ext.ops import native


def attention(qkv: Tensor, scale: float, product: int) -> Tensor:
    """(images, tokens, 3, heads, width) → softmax(scale·QKᵀ)·V as (images, tokens, heads·width)."""
    if torch.is_grad_enabled() and qkv.requires_grad:
        y: Tensor = _Attention.apply(qkv.contiguous(), scale, product)
        return y
    return _forward(qkv.contiguous(), scale, product)


def _forward(qkv: Tensor, scale: float, product: int) -> Tensor:
    y = qkv.new_empty(*qkv.shape[:2], qkv.shape[3:].numel())
    native.launch("attention_forward", qkv=qkv, y=y, scale=scale, product=product)
    return y


class _Attention(torch.autograd.Function):
    """Saves its input alone."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, scale: float, product: int) -> Tensor:
        ctx.save_for_backward(qkv)
        ctx.options = {"scale": scale, "product": product}
        return _forward(qkv, scale, product)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor, None, None]:
        (qkv,) = ctx.saved_tensors
        maps = {"qkv": qkv, "grad_y": grad_y.contiguous(), "grad_qkv": torch.empty_like(qkv)}
        native.launch("attention_backward", **maps, **ctx.options)
        return maps["grad_qkv"], None, None
