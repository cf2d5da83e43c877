"""A linear layer's weight as square blocks, each a mix of the same atoms."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from dnc_ext.ops import native
from dnc_ext.ops.conv.composed import compose


def as_blocks(weight: Tensor, side: int) -> Tensor:
    """(n, c) → (n/side, c/side, side²)"""
    return weight.unflatten(1, (-1, side)).unflatten(0, (-1, side)).transpose(1, 2).flatten(2)


def compose_blocks(atoms: Tensor, coefficients: Tensor) -> Tensor:
    """(m, s, s), (n/s, c/s, m) → the weight (n, c), in the atoms' dtype even under autocast."""
    return compose(atoms, coefficients).transpose(1, 2).flatten(2).flatten(0, 1)


def compose_on_cpu(atoms: Tensor, coefficients: Tensor) -> Tensor:
    """`compose_blocks` of float32 factors, by our kernels unless the coefficients train."""
    if coefficients.requires_grad and torch.is_grad_enabled():
        return compose_blocks(atoms, coefficients)
    weight: Tensor = _Compose.apply(atoms.contiguous(), coefficients.contiguous())
    return weight


class _Compose(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, atoms: Tensor, coefficients: Tensor) -> Tensor:
        weight = atoms.new_empty([count * atoms.shape[1] for count in coefficients.shape[:2]])
        native.launch("compose_blocks", atoms=atoms, coefficients=coefficients, weight=weight)
        ctx.save_for_backward(coefficients)
        ctx.shape = atoms.shape
        return weight

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        grads = {"grad_weight": grad.contiguous(), "grad_atoms": grad.new_empty(ctx.shape)}
        native.launch("contract_blocks", coefficients=ctx.saved_tensors[0], **grads)
        return grads["grad_atoms"], None


def estimated_weight_gradient(x: Tensor, grad: Tensor, count: int) -> Tensor:
    """gradᵀ·x from `count` of the rows of x (rows, c) and grad (rows, n), float32 on a CPU.

    The rows are drawn by importance, as csrc/cpu/sample.cpp derives.
    """
    rows = {"x": x, "grad": grad}
    sample = {
        f"{name}_sample": t.new_empty(count + 1, 1, 1, t.shape[1]) for name, t in rows.items()
    }
    maps = {name: t.contiguous()[:, None, None] for name, t in rows.items()}
    native.launch("sample_images", **maps, **sample)
    return torch.mm(sample["grad_sample"].flatten(1).T, sample["x_sample"].flatten(1))
