import numpy as np
import pytest
import scipy.stats
import torch
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from sklearn.pipeline import make_pipeline
from torch import nn

from dnc_ext import check, predict
from dnc_ext.errors import InputError
from dnc_ext.inference import advice
from dnc_ext.inference.checking import chance_of_lower, check_features
from dnc_ext.inference.examples import Examples
from dnc_ext.inference.intervals import Answers, class_rates, overall_rates, wilson
from dnc_ext.inference.suggestion import choose
from tests.inference.clusters import clusters, named


def sample(features, labels):
    return Examples.bare(features, named(labels), [f"{n}.png" for n in range(len(labels))])


def answers(confusion):
    cells = np.repeat(np.arange(confusion.size), confusion.ravel())
    return Answers(*np.divmod(cells, len(confusion)), np.arange(len(cells)))


def test_the_figures_are_scikit_learns_leave_one_out():
    class Scaled(LogisticRegression):
        def fit(self, x, y):
            self.C = 10 / x.var(0).sum()
            return super().fit(x, y)

    features, labels = clusters([9, 6, 4], noise=2.5)
    found = check_features(sample(features, labels))
    peer = make_pipeline(Scaled(class_weight="balanced", tol=1e-6, max_iter=1000))
    guesses = cross_val_predict(peer, features.numpy(), labels.numpy(), cv=LeaveOneOut())
    assert found.confusion == metrics.confusion_matrix(labels, guesses).tolist()
    precision, recall, *_ = metrics.precision_recall_fscore_support(labels, guesses)
    assert [each.precision.value for each in found.classes] == pytest.approx(100 * precision)
    assert [each.recall.value for each in found.classes] == pytest.approx(100 * recall)
    assert found.accuracy.value == pytest.approx(100 * metrics.accuracy_score(labels, guesses))
    assert 40 < found.balanced_accuracy.value == pytest.approx(100 * recall.mean()) != 100
    assert found.advice[-1] == advice.BIASED


@pytest.mark.parametrize(("right", "count"), [(0, 3), (4, 4), (37, 40)])
def test_intervals_are_scipys(right, count):
    peer = scipy.stats.binomtest(right, count).proportion_ci(method="wilson")
    rate = wilson(right / count, count)
    assert (rate.low, rate.high) == pytest.approx((100 * peer.low, 100 * peer.high), abs=0.01)


def test_the_rank_test_is_scipys():
    first, second = torch.randn(30), torch.randn(200) + 0.5
    peer = scipy.stats.mannwhitneyu(first, second, alternative="less")
    assert chance_of_lower(first, second) == pytest.approx(peer.pvalue)


def test_the_interval_of_the_average_class_holds_as_often_as_it_claims():
    recalls, counts = np.array([0.95, 0.9, 0.8, 0.7]), np.array([60, 10, 5, 3])
    held = []
    for right in np.random.default_rng(0).binomial(counts, recalls, (1000, 4)):
        _, rate = overall_rates(4, answers(np.diag(right) + np.roll(np.diag(counts - right), 1, 1)))
        held.append(rate.low <= 100 * recalls.mean() <= rate.high)
    assert 0.92 < np.mean(held) < 0.99


def test_rare_classes_and_a_wrong_label():
    features, labels = clusters([8, 8, 2, 1])
    labels[3] = 1
    found = check_features(sample(features, labels))
    assert [(s.file, s.label, s.guess) for s in found.suspects] == [("3.png", "b", "a")]
    assert (found.tested, found.classes[3].recall, found.classes[3].precision) == (18, None, None)
    assert found.balanced_accuracy.low < 75  # the untested class may be all wrong
    assert "c has 2 labels: add more." in found.advice
    assert "d has 1 label, which cannot be tested: add more." in found.advice
    with pytest.raises(InputError, match="each class has one label"):
        check_features(sample(*clusters([1, 1])))


def test_the_verdict_knows_of_chosen_labels():
    features, labels = clusters([150] * 4, noise=1.5, width=8)
    rows = torch.randperm(600)[:30]
    fair = check_features(sample(features[rows], labels[rows]), unlabeled=features)
    assert (fair.confidence, "harder" in fair.verdict) == (None, False)
    rows = choose(features, 10, features[:0], named([]))
    rows = torch.cat([rows, choose(features, 20, features[rows], named(labels[rows]))]).unique()
    chosen = check_features(sample(features[rows], labels[rows]), unlabeled=features)
    assert f"at most about {chosen.confidence:.0f}% of the others right" in chosen.verdict
    unknown = check_features(sample(torch.randn(20, 8), labels[::30]))
    assert "if these labels are a random sample" in unknown.verdict


def test_copies_do_not_flatter():
    features, labels = torch.randn(12, 24), torch.arange(2).repeat(6)
    once = check_features(sample(features, labels))
    thrice = check_features(sample(features.repeat(3, 1), labels.repeat(3)))
    assert thrice.classes == once.classes
    assert "24 repeats" in " ".join(thrice.advice)


def test_a_separate_test_scores_what_predict_gives():
    support = [(torch.rand(3, 8, 8), name) for name in "aabbc"]
    test = [(torch.rand(3, 8, 8), name) for name in "aaaabbbz"]
    found = check(nn.Flatten(), support, test + support[:2], size=8)
    guesses = predict(nn.Flatten(), support, [image for image, _ in test], size=8).classes
    expected = metrics.confusion_matrix(list("aaaabbbz"), guesses, labels=list("abcz"))
    assert (found.confusion, found.cross_validated) == (expected.tolist(), False)
    for words in "z has 0 labels", "no image of c", "2 images labeled already":
        assert words in " ".join(found.advice)
    assert advice.BIASED not in found.advice
    with pytest.raises(InputError, match="a test needs others"):
        check(nn.Flatten(), support, support, size=8)


@pytest.mark.parametrize(
    ("confusion", "opening", "step"),
    [
        ([[40, 60], [60, 40]], "Not good enough", "a and b are confused in 120 of their 200"),
        ([[3, 1], [1, 3]], "Probably not", "another round"),
        ([[4, 0], [0, 4]], "Promising", "another round"),
        ([[95, 5], [5, 95]], "Good enough to use:", "dnc predict"),
        (
            np.diag([100] * 9 + [27]) + 73 * np.eye(10, k=-9, dtype=int),
            "Good enough to use, but not for j",
            "dnc finetune",
        ),
    ],
)
def test_the_verdict(confusion, opening, step):
    confusion = np.array(confusion)
    rates = class_rates(
        list("abcdefghij")[: len(confusion)], confusion.sum(1).tolist(), answers(confusion)
    )
    _, balanced = overall_rates(len(confusion), answers(confusion))
    assert advice.verdict(rates, balanced).startswith(opening)
    assert step in " ".join(advice.next_steps(rates, confusion, balanced, 0, True))


def test_a_test_may_name_a_class_in_the_other_unicode_form():
    def images(name):
        return [
            (0.1 * torch.rand(3, 8, 8) + 0.9 * torch.eye(3)[k, :, None, None], label)
            for k, label in enumerate([name, "tea"])
            for _ in range(3)
        ]

    found = check(nn.AdaptiveAvgPool2d(1), images("cafe\u0301"), images("caf\u00e9"), size=8)
    assert found.confusion == [[3, 0], [0, 3]]
