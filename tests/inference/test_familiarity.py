import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from torch import nn

from dnc_ext import predict
from dnc_ext.errors import DncWarning
from dnc_ext.inference.familiarity import LIMIT, Familiarity
from tests.inference.clusters import clusters


@pytest.mark.parametrize("counts", [(5, 5, 5, 5), (30, 3, 1, 2), (1, 1, 1, 1)])
def test_other_classes_score_higher(counts):
    features, labels = clusters([100] * 8, noise=0.5)
    scores = Familiarity.fit(*clusters(counts, noise=0.5))(features)
    assert roc_auc_score(labels >= 4, scores) > 0.97
    assert (scores[labels == 2] <= LIMIT).float().mean() > 0.3  # though it may have one label
    assert ((scores >= 0) & (scores < 1)).all()


def test_the_limit_keeps_most_familiar_images_and_few_others():
    features, labels = clusters([50] * 8, noise=0.5)
    kept = [Familiarity.fit(*clusters([5] * 4, noise=0.5))(features) <= LIMIT for _ in range(20)]
    assert 0.9 < np.mean([each[labels < 4].float().mean() for each in kept]) < 0.999
    assert np.mean([each[labels >= 4].float().mean() for each in kept]) < 0.1


def test_blank_and_noise_frames_are_rejected_even_if_the_model_cannot_see_it():
    def scene(level):
        return level + 0.02 * F.interpolate(torch.randn(1, 3, 4, 4), 64, mode="bilinear")[0]

    colour = nn.AdaptiveAvgPool2d(1)  # every grey has the same direction
    model, support = nn.Sequential(colour), [(scene(0.5), "a"), (scene(0.5), "b")] * 2
    frames = [torch.full((3, 64, 64), 0.5), torch.rand(3, 64, 64), support[0][0]]
    found = predict(model, support, frames, reject=True, size=64)
    assert (found.classes, found.unfamiliar[:2].tolist()) == (["", "", "a"], [1, 1])
    assert "" not in predict(model, support, frames, size=64).classes
    labeled = [*support, (frames[0], "blank")]  # a class like any other, once it has a label
    first, second = predict(model, labeled, frames[:2], reject=True, size=64).classes
    assert (first, second) == ("blank", "")
    with pytest.warns(DncWarning, match="in the support are blank"):
        predict(model, [*support, (frames[0], "a")], frames, size=64)
