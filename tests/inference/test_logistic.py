"""The batched logistic regressions, and the layer for several labels, against scikit-learn."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

from dnc_ext.data import Labels
from dnc_ext.inference import logistic
from dnc_ext.inference.checking import check_features
from dnc_ext.inference.examples import Examples
from dnc_ext.inference.linear_layer import fit_layer
from dnc_ext.inference.multi_label_check import average_precision
from tests.inference.clusters import clusters


def peer(features, labels):
    """Its one row for two classes bears twice the penalty of our two opposite rows."""
    strength = (20 if len(labels.unique()) == 2 else 10) / features.var(0, correction=0).sum()
    model = LogisticRegression(C=float(strength), class_weight="balanced", tol=1e-9, max_iter=5000)
    return model.fit(features.double().numpy(), labels.numpy())


@pytest.mark.parametrize(
    ("counts", "width", "noise"),
    [([9, 6, 4], 64, 2.5), ([2, 2], 8, 1), ([300, 20, 1, 40], 16, 0.3), ([200, 100], 1, 2)],
)
def test_each_fold_is_scikit_learns(monkeypatch, counts, width, noise):
    monkeypatch.setattr(logistic, "MAX_VALUES", 2000)
    features, labels = clusters(counts, noise, width)
    features = 40 + 7 * features
    features[0] *= 3  # an outlier
    fits = labels.masked_fill(torch.arange(len(labels)) % 3 == torch.arange(4)[:, None], -1)
    weights, biases = logistic.fit_logistic(features, fits, len(counts))
    for own, weight, bias in zip(fits, weights, biases, strict=True):
        model, kept = peer(features[own >= 0], own[own >= 0]), own >= 0
        chances = F.linear(features[kept], weight, bias).softmax(1)
        expected = model.predict_proba(features[kept].double().numpy())
        np.testing.assert_allclose(chances[:, model.classes_], expected, atol=3e-3)
        assert bias.isfinite().nonzero()[:, 0].tolist() == model.classes_.tolist()


def tagged(count, noise=1.5, shares=(0.5, 0.2, 0.1)):
    truth = torch.rand(count, len(shares)) < torch.tensor(shares)
    directions = torch.randn(len(shares), 16, generator=torch.Generator().manual_seed(0))
    names = [[name for name, has in zip("abcd", row, strict=False) if has] for row in truth]
    features = truth.float() @ directions + noise * torch.randn(count, 16)
    return features, Labels.named(names, multi_label=True)


def test_each_label_is_ranked_as_by_scikit_learn_and_its_chances_are_calibrated():
    (features, labels), (others, truth) = tagged(200), tagged(3000)
    chances = fit_layer(features, labels)(others)
    for k in range(3):
        theirs = peer(features, labels.matrix[:, k].long()).decision_function(others.numpy())
        assert np.corrcoef(chances[:, k].logit(1e-7), theirs)[0, 1] > 0.999
    torch.testing.assert_close(chances.mean(0), truth.matrix.float().mean(0), atol=0.07, rtol=0)
    sure = chances.maximum(1 - chances).mean()
    assert abs(sure - ((chances > 0.5) == truth.matrix).float().mean()) < 0.04


def test_a_label_that_every_image_has_is_given_to_all():
    features, labels = tagged(30, shares=(1, 0.5))
    chances = fit_layer(features, labels)(torch.randn(5, 16))
    assert chances.isfinite().all()
    assert (chances[:, 0] > 0.9).all()


def test_average_precision_is_scikit_learns():
    scores, truth, weights = torch.randn(60).round(), torch.rand(60) < 0.3, torch.rand(1, 60)
    scores[:4] = -torch.inf
    finite = scores.clamp(min=-9)
    expected = metrics.average_precision_score(truth, finite, sample_weight=weights[0])
    assert average_precision(scores, truth, weights).item() == pytest.approx(expected)


def test_a_check_of_several_labels_scores_what_the_layer_gives():
    (features, labels), (others, truth) = tagged(80), tagged(120)
    both = Examples.bare(torch.cat([features, others]), labels.joined(truth))
    found, chances = check_features(both, tests=120), fit_layer(features, labels)(others)
    precision, recall, *_ = metrics.precision_recall_fscore_support(truth.matrix, chances > 0.5)
    ranked = metrics.average_precision_score(truth.matrix, chances.double().logit(), average=None)
    for name, expected in (
        ("precision", precision),
        ("recall", recall),
        ("average_precision", ranked),
    ):
        values = [getattr(each, name).value for each in found.classes]
        assert values == pytest.approx(100 * expected, abs=0.1)
    assert found.mean_average_precision.value == pytest.approx(100 * ranked.mean(), abs=0.1)
    assert (
        found.mean_average_precision.low < 100 * ranked.mean() < found.mean_average_precision.high
    )


def test_cross_validating_several_labels_finds_a_wrong_one_and_cannot_test_a_lone_one():
    features, labels = tagged(60, noise=0.3)
    row = labels.entries.index((0,))
    labels = labels.assigned([row], []).assigned([59], [*labels.names(59), "d"])
    found = check_features(Examples.bare(features, labels))
    assert [(s.file, s.label, s.guess) for s in found.suspects] == [(str(row), "no a", "a")]
    assert (found.classes[3].average_precision, found.mean_average_precision.value > 95) == (
        None,
        True,
    )
    assert "d has 1 label, which cannot be tested: add more." in found.advice
    noise = check_features(Examples.bare(torch.randn(60, 16), labels))
    assert noise.verdict.startswith("Not good enough")
