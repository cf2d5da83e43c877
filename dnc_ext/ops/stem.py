"""A frozen stem's convolution and pooling in one CPU kernel, which never stores the large map."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dnc_ext.ops import native
from dnc_ext.ops.conv.kernel import out_side
from dnc_ext.ops.norm import Window, empty_map, rows
from dnc_ext.ops.precision import PRODUCTS
from dnc_ext.ops.registration import operator

Pair = tuple[int, ...]


def can_pool_stem(x: Tensor, kernel: Tensor, weight: Tensor, padding: Pair, window: Window) -> bool:
    """Whether `pooled_stem` serves: no gradient is wanted, and torch would find no fault."""
    return (
        native.backend(x.device) == "cpu"
        and x.dtype == kernel.dtype == weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and not (torch.is_grad_enabled() and (x.requires_grad or kernel.requires_grad))
        and x.dim() == 4
        and x.numel() > 0
        and x.shape[1] == kernel.shape[1]
        and len(kernel) == len(weight)
        and all(x.shape[2 + i] + 2 * padding[i] >= kernel.shape[2 + i] for i in (0, 1))
        and window.fits(1, 1)
        and native.available(x.device)
    )


def _empty_output(x: Tensor, kernel: Tensor, weight: Tensor, *options: Any) -> Tensor:
    stride, padding, window = options[:3]
    sides = (out_side(n, *window) for n in _conv_size(x, kernel, stride, padding))
    return empty_map(x, (len(x), len(kernel), *sides))


@operator("pooled_stem", _empty_output)
def pooled_stem(
    x: Tensor,  # (N, c, H, W)
    kernel: Tensor,  # (n, c, kh, kw)
    weight: Tensor,  # (n,): max-pools a channel where this is at least 0, and else min-pools it
    stride: Sequence[int],
    padding: Sequence[int],
    window: Sequence[int],
    precision: str = "float32",  # of the products: one of PRODUCTS
) -> Tensor:
    y = _empty_output(x, kernel, weight, stride, padding, window)
    native.launch(
        "pooled_stem",
        x=rows(x),
        filters=kernel.permute(2, 3, 1, 0).contiguous(),
        weight=weight,
        y=rows(y),
        product=PRODUCTS.index(precision),
        stride=stride,
        padding=padding,
        conv_size=_conv_size(x, kernel, stride, padding),
        window=window,
    )
    return y


def _conv_size(x: Tensor, kernel: Tensor, *options: Sequence[int]) -> list[int]:
    return list(map(out_side, x.shape[2:], kernel.shape[2:], *options))
