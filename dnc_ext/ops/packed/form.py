"""How a packed convolution is computed, and so how its filters lie: see csrc/cpu/packed.h."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

PRODUCTS = ("float32", "bfloat16", "int16")
INT8 = len(PRODUCTS)  # one more, for a backward pass alone
PER_WORD = (1, 2, 2, 4)
POINTS = {1: 1, 2: 9, 4: 36}  # the products for a tile of each side
LINE, WIDEST_PANEL = 16, 32


def panel_rows(depth: int, product: int) -> int:
    """The words of a packed column: its head, and its values in whole cache lines."""
    return 1 + (product == INT8) + LINE * math.ceil(depth / (LINE * PER_WORD[product]))


class Form(NamedTuple):
    kernel_h: int
    kernel_w: int
    stride_h: int
    stride_w: int
    pad_h: int
    pad_w: int
    dilation_h: int
    dilation_w: int
    tile: int  # the side of Winograd's tiles, or 0 for the direct form
    product: int  # an index of PRODUCTS, or INT8

    @staticmethod
    def choose(
        options: Sequence[int], channels: Sequence[int], size: Sequence[int], precision: str
    ) -> "Form":
        """`options` are the first eight fields. The batch has no say, so it moves no result."""
        tile = 0
        if tuple(options) == (3, 3, 1, 1, 1, 1, 1, 1) and not any(c % LINE for c in channels):
            tile = max(size) if max(size) <= 2 else 4
        return Form._make((*options, tile, PRODUCTS.index(precision)))

    @property
    def kernel(self) -> str:
        return "packed_winograd" if self.tile else "packed_direct"

    @property
    def narrow(self) -> bool:
        return self.product > 0

    def out_size(self, size: Sequence[int]) -> list[int]:
        height = size[0] + 2 * self.pad_h - self.dilation_h * (self.kernel_h - 1)
        width = size[1] + 2 * self.pad_w - self.dilation_w * (self.kernel_w - 1)
        return [(height - 1) // self.stride_h + 1, (width - 1) // self.stride_w + 1]

    @lru_cache(1024)  # noqa: B019, as a form is ten numbers
    def packed_size(self, in_channels: int, out_channels: int, backward: bool) -> int:
        """In 32-bit words."""
        sources, targets = (out_channels, in_channels) if backward else (in_channels, out_channels)
        taps = [1] * POINTS[self.tile] if self.tile else self._taps_by_phase(backward)
        rows = sum(panel_rows(count * sources, self.product) for count in taps)
        return rows * WIDEST_PANEL * math.ceil(targets / WIDEST_PANEL)

    def _taps_by_phase(self, backward: bool) -> list[int]:
        if not backward:
            return [self.kernel_h * self.kernel_w]
        phases = Counter(
            (i * self.dilation_h % self.stride_h, j * self.dilation_w % self.stride_w)
            for i in range(self.kernel_h)
            for j in range(self.kernel_w)
        )
        return [*phases.values()] + [0] * (self.stride_h * self.stride_w - len(phases))
