"""The centroid and logistic classifiers, against scikit-learn one episode at a time."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier, NearestCentroid
from sklearn.preprocessing import normalize

from dnc_ext.errors import InputError
from dnc_ext.fewshot.episodes import sample_episodes
from dnc_ext.fewshot.evaluation import classify
from dnc_ext.inference.episode_classifiers import CLASSIFIERS


def centroid(support, labels, query, centre):
    centroids = NearestCentroid().fit(normalize(support - centre), labels).centroids_
    nearest = KNeighborsClassifier(1, metric="cosine").fit(centroids, np.unique(labels))
    return nearest.predict(query - centre)


def logistic(support, labels, query, centre):
    return LogisticRegression(max_iter=1000).fit(support, labels).predict(query)


@pytest.mark.parametrize("peer", [centroid, logistic])
@pytest.mark.parametrize("ways", [2, 5])
def test_matches_scikit_learn(peer, ways):
    labels = torch.arange(6).repeat(20)
    features = 0.5 * torch.randn(6, 12)[labels] + torch.randn(120, 12) + 3
    episodes = sample_episodes(labels, "abcdef", 3, ways=ways, episodes=8)
    expected = []
    for support, query in zip(episodes.support, episodes.query, strict=True):
        rows = [features[part.flatten()].numpy() for part in (support, query)]
        guesses = peer(rows[0], np.repeat(range(ways), 3), rows[1], features.mean(0).numpy())
        expected.append(100 * np.mean(guesses == np.repeat(range(ways), 15)))
    assert classify(features, episodes, peer.__name__).accuracies == pytest.approx(expected)
    assert len(set(expected)) > 2


def test_the_benchmarks_probe_decays_a_tenth_as_fast():
    """Without features only the decay moves the weights, in all by a small share."""
    support = torch.zeros(1, 2, 1, 4)
    start = CLASSIFIERS["probe"](support, None, 0, decay=0.0)
    paper, benchmark = (
        1 - CLASSIFIERS[name](support, None, 0) / start for name in ("probe", "benchmark-probe")
    )
    torch.testing.assert_close(paper, torch.full_like(paper, 0.01), atol=0, rtol=0.02)
    torch.testing.assert_close(benchmark, paper / 10, atol=0, rtol=0.02)


def test_an_unknown_classifier_is_named():
    with pytest.raises(InputError, match="unknown classifier 'svm'; choose from probe, centroid"):
        classify(torch.ones(1, 1), None, "svm")
