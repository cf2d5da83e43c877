"""CrossTransformers (Doersch et al., 2020): prototypes aligned to each query by attention."""

import torch.nn.functional as F
from torch import Tensor, nn

from dnc_ext.fewshot.heads.head import Head


class CTX(Head):
    """Compares a query with each class's positions, aligned to its own by attention.

    Args:
        channels: d of the feature maps. `Head` has the shapes of a call.
        tdm: True adds TDM's channel weights; "support" or "query" adds that part alone.
        width: The channels of keys and values. TDM weights the values, after the alignment.

    Raises:
        InputError: A call's maps have other shapes, or too few classes or shots.

    Example:
        >>> logits = CTX(64)(support, query)  # (N, K, 64, h, w), (M, 64, h, w) → (M, N)
    """

    def __init__(self, channels: int, tdm: bool | str = False, *, width: int = 128) -> None:
        project = nn.Linear(channels, 2 * width, bias=False)  # drawn first, so alike without TDM
        super().__init__(channels, tdm, width, width=width)
        self.width = width
        self.project = project  # keys, then values

    def encode(self, maps: Tensor) -> Tensor:
        return self.project(super().encode(maps))

    def compared(self, encoded: Tensor) -> Tensor:
        return encoded[..., self.width :]

    def errors(self, support: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = support.flatten(2, 3).chunk(2, -1)  # (E, N, K·r, width)
        asking = query.flatten(1, 2)[:, None, :, : self.width].expand(-1, keys.shape[1], -1, -1)
        aligned = F.scaled_dot_product_attention(asking, keys, values)  # (E, N, M·r, width)
        prototypes = aligned.unflatten(2, query.shape[1:3]).transpose(1, 2)
        return (prototypes - self.compared(query)[:, :, None]).square_().sum(-2), prototypes

    def logits(self, distances: Tensor, positions: int, channels: int) -> Tensor:
        return distances * (-self.gamma / (positions * self.width))
