"""Prototypical networks (Snell et al., 2017): the distance to each class's mean."""

from torch import Tensor

from dnc_ext.fewshot.heads.head import CONV4_CHANNELS, Cache, Head, Queries

MAX_TABLE_IMAGES = 8192  # 256 MiB
TABLE_SPEEDUP = 16  # one large product does about this many pairs in the time of an episode's one


class ProtoNet(Head):
    """Compares a query with each class's mean.

    Args:
        channels: d of the feature maps. `Head` has the shapes of a call.
        tdm: True adds TDM's channel weights; "support" or "query" adds that part alone.
        pool: Averages maps instead of flattening them. By default, above 64 channels.

    Raises:
        InputError: A call's maps have other shapes, or too few classes or shots.

    Example:
        >>> logits = ProtoNet(64)(support, query)  # (N, K, 64, h, w), (M, 64, h, w) → (M, N)
    """

    def __init__(self, channels: int, tdm: bool | str = False, *, pool: bool | None = None) -> None:
        pool = channels > CONV4_CHANNELS if pool is None else pool
        super().__init__(channels, tdm, channels, pool=pool)
        self.pool = pool

    def errors(self, support: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
        prototypes = support.mean(2)[:, None]
        residuals = query[:, :, None] - self.pooled(prototypes)
        return residuals.square_().sum(-2), prototypes

    def logits(self, distances: Tensor, positions: int, channels: int) -> Tensor:
        return distances * (-self.gamma / (positions * channels))

    def compare(self, support: Tensor, queries: Queries) -> Tensor:
        if self.tdm:
            return super().compare(support, queries)
        distances = _squared_distances(queries.features.flatten(2), support.mean(2).flatten(2))
        return self.logits(distances, *support.shape[-2:])

    def cache(self, maps: Tensor, pairs: int) -> Cache:
        """Without TDM an episode needs no features at all, only the distances between images.

        The squared distance to a mean is the mean squared distance to its shots, less half of
        that between the shots.
        """
        images = len(maps)
        if self.tdm or images > MAX_TABLE_IMAGES or images**2 > TABLE_SPEEDUP * pairs:
            return super().cache(maps, pairs)
        encoded = self.as_support(self.encode(maps))
        table = _squared_distances(encoded.flatten(1), encoded.flatten(1))

        def logits(shots: Tensor, asked: Tensor) -> Tensor:
            rows = shots[..., None] * images  # (E, N, K, 1)
            to_shots = table.take(rows + asked[:, None, None]).mean(2)
            spread = table.take(rows + shots[:, :, None]).mean((2, 3))
            return self.logits(to_shots.mT - spread[:, None] / 2, *encoded.shape[1:])

        return Cache(logits, 16)


def _squared_distances(x: Tensor, y: Tensor) -> Tensor:
    """(…, m, n), (…, k, n) → (…, m, k). Centring first keeps the terms from cancelling."""
    centre = y.mean(-2, keepdim=True)
    x, y = x - centre, y - centre
    return (x @ y.mT).mul_(-2).add_(x.square().sum(-1, True)).add_(y.square().sum(-1, True).mT)
