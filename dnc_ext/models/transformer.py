"""What the families of vision transformers share. Their layers pass on tokens (N, T, c): first
any class and register tokens, and then one for each patch of the image, row by row.
"""

import math
from abc import abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dnc_ext.models.backbone import Backbone
from dnc_ext.ops.tokens import token_statistics

LARGEST_WORKING_SIZE = 224  # DINOv2 is published at 518, which takes seven times as long


class Transformer(Backbone):
    statistics_per_layer = 3
    rate_share = 0.12

    @property
    @abstractmethod
    def blocks(self) -> list[nn.Module]: ...

    @property
    @abstractmethod
    def final_norm(self) -> nn.Module:
        """The module that takes the last block's tokens."""

    @property
    @abstractmethod
    def prefix_tokens(self) -> int:
        """How many tokens come before the patches."""

    @property
    @abstractmethod
    def patch(self) -> int:
        """A patch's side in pixels."""

    @abstractmethod
    def tokens(self, x: Tensor) -> Tensor:
        """The last block's, after the final norm."""

    def layers(self) -> list[nn.Module]:
        """For each block, the norm that reads its result. A hook on the block itself would keep
        the fast path out of it.
        """
        firsts = (
            next((m for m in block.modules() if "Norm" in type(m).__name__), block)
            for block in self.blocks[1:]
        )
        return [*firsts, self.final_norm]

    def map_positions(self) -> list[int]:
        """The middle block and the last. All have one grid, so more add little."""
        return sorted({(len(self.blocks) - 1) // 2, len(self.blocks) - 1})

    def statistics(self, seen: Tensor) -> list[Tensor]:
        """The class token, and the patches' mean and standard deviation."""
        first, *patches = token_statistics(seen, self.prefix_tokens)
        return [first, *patches] if self.prefix_tokens else patches

    def as_map(self, seen: Tensor) -> Tensor:
        return _on_grid(_normalised(seen), self.prefix_tokens)

    def maps(self, x: Tensor) -> Tensor:
        return _on_grid(self.tokens(x), self.prefix_tokens)

    def linear_layers(self) -> list[nn.Module]:
        inside = (module for block in self.blocks for module in block.modules())
        return [module for module in inside if "in_features" in vars(module)]

    def nearest_size(self, size: int) -> int:
        return max(1, round(size / self.patch)) * self.patch

    def working_size(self, published: int) -> int:
        return self.nearest_size(min(published, LARGEST_WORKING_SIZE))


def _normalised(tokens: Tensor) -> Tensor:
    """A few tokens are a hundred times as long as the others, and would decide every mean."""
    return F.layer_norm(tokens.float(), tokens.shape[-1:])


@torch.fx.wrap  # one node to a tracer, which knows no shapes
def _on_grid(tokens: Tensor, prefix: int) -> Tensor:
    patches = tokens[:, prefix:]
    return patches.unflatten(1, (math.isqrt(patches.shape[1]), -1)).permute(0, 3, 1, 2)
