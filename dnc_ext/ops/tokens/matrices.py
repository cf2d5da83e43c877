"""A linear layer's packed weight, and its gradient: see csrc/cpu/matrix.h."""

import math
from functools import cache

import torch
from torch import Tensor

from dnc_ext.ops import native
from dnc_ext.ops.packed.form import panel_rows

RUN = 32  # the columns that a product writes at a time
WIDEST_SLAB = 512


def pack_matrix(weight: Tensor, product: int, backward: bool) -> Tensor:
    """A weight (n, c), for one pass and an index of PRODUCTS."""
    depth, targets = weight.shape if backward else reversed(weight.shape)
    filters = weight.new_empty(_rows(depth, product) * targets, dtype=torch.int32)
    weight = weight.detach().contiguous()
    native.launch("pack_matrix", weight=weight, filters=filters, product=product, backward=backward)
    return filters


def weight_gradient(x: Tensor, grad: Tensor, product: int) -> Tensor:
    """gradᵀ·x, for x (rows, c) and grad (rows, n)."""
    result = x.new_empty(grad.shape[1], x.shape[1])
    native.launch("weight_gradient", x=x, grad=grad, grad_weight=result, product=product)
    return result


@cache
def _rows(depth: int, product: int) -> int:
    width = 64 * math.ceil(depth / math.ceil(depth / WIDEST_SLAB) / 64)
    return sum(panel_rows(min(width, depth - first), product) for first in range(0, depth, width))
