"""How a packed convolution is computed, and so how its filters lie: see csrc/cpu/packed.h."""

import math
from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from dnc_ext.ops.conv.kernel import ConvShape, Pair
from dnc_ext.ops.precision import INT8

DIRECT, WINOGRAD = "packed_direct", "packed_winograd"  # their rows of the kernel table
PER_WORD = (1, 2, 2, 4, 4)  # for each of PRODUCTS
POINTS = {1: 1, 2: 9, 4: 36}  # the products for a tile of each side
LINE, WIDEST_PANEL = 16, 32


def panel_rows(depth: int, product: int) -> int:
    """The words of a packed column: its head, and its values in whole cache lines."""
    return 1 + (product >= INT8) + LINE * math.ceil(depth / (LINE * PER_WORD[product]))


class Form(NamedTuple):
    shape: ConvShape
    kernel: str  # DIRECT or WINOGRAD
    product: int  # an index of PRODUCTS

    @property
    def tile(self) -> int:
        """The side of Winograd's tiles, or 0 for the direct form."""
        side = max(self.shape.size)
        return 0 if self.kernel == DIRECT else side if side <= 2 else 4

    @property
    def narrow(self) -> bool:
        return self.product > 0

    @property
    def options(self) -> dict[str, int | Pair]:
        """What the kernels take. Beside the weights, it is all that the filters depend on."""
        own = {"kernel_size": self.shape.kernel_size, "tile": self.tile, "product": self.product}
        return {**self.shape.options, **own}  # type: ignore[dict-item]

    @lru_cache(1024)  # noqa: B019, as a form is a few numbers
    def packed_size(self, backward: bool) -> int:
        """In 32-bit words."""
        channels = self.shape.in_channels, self.shape.out_channels
        sources, targets = reversed(channels) if backward else channels
        taps = [1] * POINTS[self.tile] if self.tile else self._taps_by_phase(backward)
        rows = sum(panel_rows(count * sources, self.product) for count in taps)
        return rows * WIDEST_PANEL * math.ceil(targets / WIDEST_PANEL)

    def _taps_by_phase(self, backward: bool) -> list[int]:
        size, stride, dilation = self.shape.kernel_size, self.shape.stride, self.shape.dilation
        if not backward:
            return [math.prod(size)]
        phases = Counter(
            (i * dilation[0] % stride[0], j * dilation[1] % stride[1])
            for i in range(size[0])
            for j in range(size[1])
        )
        return [*phases.values()] + [0] * (math.prod(stride) - len(phases))
