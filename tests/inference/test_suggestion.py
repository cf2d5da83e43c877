import pytest
import torch
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import DotProduct
from torch import nn

from dnc_ext import suggest
from dnc_ext.errors import InputError
from dnc_ext.inference import suggestion
from dnc_ext.inference.similarity import first_copies
from dnc_ext.inference.suggestion import choose, most_informative
from tests.inference.clusters import clusters, named


@pytest.mark.parametrize("sample", [2000, 150])
def test_a_first_round_reaches_the_rare_classes(monkeypatch, sample):
    monkeypatch.setattr(suggestion, "CROWD_SAMPLE", sample)
    features, labels = clusters([2000, 20, 20, 10, 10])
    picks = choose(features, 8, features[:0], named([]))
    assert labels[picks].unique().tolist() == [0, 1, 2, 3, 4]
    assert choose(features, 3, features[:0], named([])).tolist() == picks[:3].tolist()


@pytest.mark.parametrize(("names", "order"), [([0, 1, 1], [0, 1]), ([0, 0, 1], [1, 0])])
def test_a_later_round_takes_the_doubtful_first_and_then_the_other_unseen(names, order):
    """Each new group lies between two labeled points, of the same class or not."""
    a, b, c, *new = torch.eye(5)
    groups = torch.stack([a + b + new[0], b + c + new[1], a, b, c]).repeat_interleave(20, 0)
    features = groups + 0.02 * torch.randn(100, 5)
    picks = choose(features, 2, torch.stack([a, b, c]), named(names))
    assert (picks // 20).tolist() == order


def test_each_pick_lowers_the_variance_most():
    """Against refitting scikit-learn's Gaussian process for every candidate."""
    points, noises, weights = torch.randn(12, 3), 0.2 + torch.rand(12), torch.rand(12)

    def variance(rows):
        process = GaussianProcessRegressor(DotProduct(0, "fixed"), alpha=noises[rows].numpy())
        _, deviations = process.fit(points[rows], [0] * len(rows)).predict(points, return_std=True)
        return deviations**2 @ weights.numpy()

    expected = []
    for _ in range(4):
        expected += [min({*range(12)} - {*expected}, key=lambda row: variance([*expected, row]))]
    assert most_informative(points, noises, weights, torch.eye(3).double(), 4) == expected


def test_no_blank_copy_or_labeled_image_is_suggested():
    a, b, c = torch.rand(3, 3, 8, 8)
    images = [a, torch.zeros(3, 8, 8), b, b.clone(), torch.full((3, 8, 8), 0.3), c]
    for random in False, True:
        found = suggest(nn.Flatten(), images, 5, [(a, "one class")], random=random, size=8)
        assert sorted(found.positions) == sorted(map(int, found.names)) == [2, 5]
    assert suggest(nn.Flatten(), [a], size=8).positions == [0]
    with pytest.raises(InputError, match="no image is left"):
        suggest(nn.Flatten(), images[:2], support=[(a, 0)], size=8)
    with pytest.raises(InputError, match="count must be"):
        suggest(nn.Flatten(), images, 0)


def test_copies_are_found_through_rounding():
    originals, which = 5 * torch.rand(40, 64), torch.randint(40, (9000,))
    firsts = first_copies(originals[which] * (1 + 1e-6 * torch.randn(9000, 64)))
    assert firsts.tolist() == [which.tolist().index(k) for k in which[:99]] + firsts[99:].tolist()
    assert which[firsts].equal(which)
    assert len(firsts.unique()) == 40
