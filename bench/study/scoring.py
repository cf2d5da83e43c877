"""The study's two measures, in percent. Neither uses the product's own classifier."""

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from torch import Tensor

from bench.study.sets import Split
from dnc_ext.fewshot.episodes import sample_episodes
from dnc_ext.fewshot.evaluation import classify

DRAWS = {4: 6, 20: 3}  # for each count of labels a class
SHOTS, QUERIES = (1, 5), 15


def all_class(features: Tensor, labels: Tensor, split: Split) -> list[float]:
    """Balanced accuracy of a logistic regression on centred unit features, with 4 and with 20
    random labels a class."""
    rows, truth = F.normalize(features - features[split.labeled].mean(0)).numpy(), labels.numpy()
    members = [split.labeled[labels[split.labeled] == k].numpy() for k in labels.unique()]

    def accuracy(count: int, draw: int) -> float:
        rng = np.random.default_rng([count, draw])
        known = np.concatenate([rng.permutation(each)[:count] for each in members])
        fitted = LogisticRegression(C=10, class_weight="balanced", max_iter=200)
        found = fitted.fit(rows[known], truth[known]).predict(rows[split.test])
        return 100 * balanced_accuracy_score(truth[split.test], found)

    return [float(np.mean([accuracy(n, draw) for draw in range(DRAWS[n])])) for n in DRAWS]


def five_way(features: Tensor, labels: Tensor, split: Split) -> list[float]:
    """By nearest centroid over 600 episodes of the test images, at 1 and 5 shots."""
    labels, counts = labels[split.test], torch.bincount(labels[split.test])
    queries, classes = min(QUERIES, int(counts.min()) - max(SHOTS)), [*map(str, range(len(counts)))]
    drawn = (sample_episodes(labels, classes, shots, queries=queries) for shots in SHOTS)
    return [classify(features[split.test], episodes, "centroid").mean for episodes in drawn]
