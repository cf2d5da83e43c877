"""The exact Wilcoxon signed-rank test of paired results."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dnc_ext.errors import InputError

MAX_PAIRS = 1000  # time grows with the cube, and 2⁻ⁿ must stay a float
DECIMALS = 9  # past these, a difference of two results is rounding


@dataclass(frozen=True)
class SignedRanks:
    pairs: int
    ties: int  # pairs with no difference, which the test drops
    positive: float  # the sum of the ranks of the gains
    negative: float
    p: float  # one-sided: the chance of so large a `positive` if signs were coin flips
    threshold: float  # Bonferroni's: alpha / tests

    @property
    def significant(self) -> bool:
        return self.p < self.threshold


def wilcoxon(
    differences: Sequence[float], *, tests: int | None = None, alpha: float = 0.05
) -> SignedRanks:
    """Whether the differences lie above zero. Exact also when their sizes tie.

    `tests` is how many tests share `alpha`. The default is the number of pairs, as TDM's paper's.
    """
    from scipy.stats import rankdata  # slow to import

    values = np.round(np.asarray(differences, np.float64), DECIMALS)
    if not 1 <= len(values) <= MAX_PAIRS:
        raise InputError(f"the test takes from 1 to {MAX_PAIRS:,} pairs, not {len(values):,}")
    if not np.isfinite(values).all():
        raise InputError("the differences must be finite numbers")
    if tests is not None and tests < 1:
        raise InputError(f"tests must be at least 1, not {tests}")
    if not 0 < alpha < 1:
        raise InputError(f"alpha must lie between 0 and 1, not {alpha}")
    kept = values[values != 0]
    doubled = (2 * rankdata(abs(kept))).astype(int)  # a mean rank, twice, is whole
    # scipy.stats.wilcoxon approximates where sizes tie among more than 13 pairs, as rounded
    # accuracies often do. So the distribution is built here, one coin flip at a time.
    chances = np.ones(1)  # of each sum of doubled ranks
    for rank in np.sort(doubled):
        chances = (np.pad(chances, (0, rank)) + np.pad(chances, (rank, 0))) / 2
    positive, negative = (int(doubled[side].sum()) for side in (kept > 0, kept < 0))
    return SignedRanks(
        pairs=len(values),
        ties=len(values) - len(kept),
        positive=positive / 2,
        negative=negative / 2,
        p=float(chances[positive:].sum()),
        threshold=alpha / (tests or len(values)),
    )
