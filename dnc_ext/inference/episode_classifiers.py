"""Linear classifiers, fitted to many episodes at once.

Each takes the support (episodes, ways, shots, d + 1), whose last column is ones, the mean (d,) of
all the images' features, and a seed. It returns weights (episodes, ways, d + 1), bias last.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dnc_ext.errors import require_one_of
from dnc_ext.ops.probe import Sgd, train_probes

EPOCHS = 100
BENCHMARK_DECAY = 1e-3


def fit_probes(support: Tensor, centre: Tensor, seed: int, decay: float = Sgd.decay) -> Tensor:
    """The paper's probe: SGD from a random start, on the features as they are."""
    count, ways, shots, columns = support.shape
    # Drawn on the CPU, so that every device trains the same probes.
    random = torch.Generator().manual_seed(seed)
    bound = (columns - 1) ** -0.5
    weights = torch.empty(count, ways, columns).uniform_(-bound, bound, generator=random)
    keys = torch.rand(count, EPOCHS, ways * shots, generator=random)
    order = keys.to(support.device).argsort(dim=-1, stable=True)
    labels = torch.arange(ways, device=support.device).repeat_interleave(shots)
    sgd = Sgd(decay=decay)
    return train_probes(support.flatten(1, 2), labels, weights.to(support.device), order, sgd)


def fit_centroids(support: Tensor, centre: Tensor, seed: int) -> Tensor:
    """The class whose centroid has the greatest cosine, on centred and normalised features.

    A query's own length changes no ranking, which makes the rule linear.
    """
    centroids = F.normalize(F.normalize(support[..., :-1] - centre, dim=-1).mean(2), dim=-1)
    return torch.cat([centroids, -centroids @ centre[:, None]], -1)


def fit_logistic(support: Tensor, centre: Tensor, seed: int) -> Tensor:
    """scikit-learn's logistic regression (L-BFGS, C = 1), on the features as they are."""
    from sklearn.linear_model import LogisticRegression  # slow to import

    _, ways, shots, _ = support.shape
    labels, found = np.repeat(range(ways), shots), []
    for rows in support[..., :-1].flatten(1, 2).cpu().numpy():
        model = LogisticRegression(max_iter=1000).fit(rows, labels)
        found.append(np.column_stack([model.coef_, model.intercept_]))
    weights = torch.from_numpy(np.stack(found)).to(support)
    return F.pad(weights, (0, 0, 1, 0)) if ways == 2 else weights  # two classes share a row


CLASSIFIERS: dict[str, Callable[[Tensor, Tensor, int], Tensor]] = {
    "probe": fit_probes,
    "centroid": fit_centroids,
    "logistic": fit_logistic,
    "benchmark-probe": partial(fit_probes, decay=BENCHMARK_DECAY),
}


def check_classifier(name: str) -> None:
    require_one_of("classifier", name, CLASSIFIERS)
