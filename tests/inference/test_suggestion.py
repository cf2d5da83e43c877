import pytest
import torch
from torch import nn

from dnc_ext import suggest
from dnc_ext.errors import InputError
from dnc_ext.inference import suggestion
from dnc_ext.inference.similarity import first_copies
from dnc_ext.inference.suggestion import choose
from tests.inference.clusters import clusters


@pytest.mark.parametrize("candidates", [6000, 150])
def test_a_first_round_reaches_the_rare_classes(monkeypatch, candidates):
    monkeypatch.setattr(suggestion, "MAX_CANDIDATES", candidates)
    features, labels = clusters([2000, 20, 20, 10, 10])
    picks = choose(features, 8, features[:0], labels[:0])
    assert labels[picks].unique().tolist() == [0, 1, 2, 3, 4]
    assert choose(features, 3, features[:0], labels[:0]).tolist() == picks[:3].tolist()


def test_a_later_round_takes_the_doubtful_and_the_unseen():
    known, labels = clusters([3, 3])
    sure, kinds = clusters([100, 100, 20])
    between = (sure[:20] + sure[100:120]) / 2
    picks = choose(torch.cat([sure, between]), 2, known, labels)
    assert sorted(torch.cat([kinds, torch.full((20,), 3)])[picks].tolist()) == [2, 3]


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
