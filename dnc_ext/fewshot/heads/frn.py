"""Feature map reconstruction networks (Wertheimer et al., 2021)."""

import torch
from torch import Tensor, nn

from dnc_ext.fewshot.heads.head import CONV4_CHANNELS, Cache, Head, gather
from dnc_ext.fewshot.heads.ridge import remainder, ridge_errors, scaled_overlap

LEAST_RIDGE = 1e-6
MAX_MOMENT_VALUES = 2**26  # 256 MiB


class FRN(Head):
    """How well all positions of a class's shots rebuild each position of the query.

    Args:
        channels: d of the feature maps. `Head` has the shapes of a call.
        tdm: True adds TDM's channel weights; "support" or "query" adds that part alone.
        rescale: First divides the features by √channels. By default, above 64 channels.

    Raises:
        InputError: A call's maps have other shapes, or too few classes or shots.

    Example:
        >>> logits = FRN(64)(support, query)  # (N, K, 64, h, w), (M, 64, h, w) → (M, N)
    """

    def __init__(
        self, channels: int, tdm: bool | str = False, *, rescale: bool | None = None
    ) -> None:
        rescale = channels > CONV4_CHANNELS if rescale is None else rescale
        super().__init__(channels, tdm, channels, rescale=rescale)
        self.rescale = rescale
        self.log_ridge = nn.Parameter(torch.zeros(()))
        self.log_gain = nn.Parameter(torch.zeros(()))

    def encode(self, maps: Tensor) -> Tensor:
        encoded = super().encode(maps)
        return encoded / self.channels**0.5 if self.rescale else encoded

    def errors(self, support: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
        rows = support.flatten(2, 3)
        return ridge_errors(rows, query, *self._ridge_and_gain(rows)), support.mean(2)[:, None]

    def logits(self, distances: Tensor, positions: int, channels: int) -> Tensor:
        return distances * (-self.gamma / positions)

    def auxiliary_loss(self, support: Tensor) -> Tensor:
        return scaled_overlap(self.encode(support).flatten(1, 2))

    def cache(self, maps: Tensor, pairs: int) -> Cache:
        """Without TDM, ‖QR‖² = ⟨QᵀQ, R²⟩ for R = I − ρH, and each image's QᵀQ is found once."""
        moment = self.channels**2
        if self.tdm or self.channels > CONV4_CHANNELS or len(maps) * moment > MAX_MOMENT_VALUES:
            return super().cache(maps, pairs)
        encoded = self.encode(maps).contiguous()
        moments = (encoded.mT @ encoded).flatten(1)

        def logits(shots: Tensor, asked: Tensor) -> Tensor:
            rows = gather(encoded, shots).flatten(2, 3)
            left = remainder(rows, *self._ridge_and_gain(rows)).to(rows.dtype)
            distances = gather(moments, asked) @ (left @ left).flatten(2).mT
            return self.logits(distances, *encoded.shape[1:])

        return Cache(logits, moment // 4)

    def _ridge_and_gain(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        ridge = rows.shape[2] / self.channels * self.log_ridge.exp() + LEAST_RIDGE
        return ridge, self.log_gain.exp()
