import dataclasses
import itertools

import numpy as np
import pytest
import torch

from dnc_ext.errors import InputError
from dnc_ext.fewshot import sample_episodes
from dnc_ext.fewshot.evaluation import classify
from dnc_ext.fewshot.grouped import can_part


def test_the_interval_matches_the_spread_over_other_groups():
    torch.manual_seed(0)
    groups = torch.arange(24).repeat_interleave(10)
    labels = groups % 2
    episodes = sample_episodes(labels, "ab", 5, ways=2, episodes=100, groups=groups)
    scores = [
        classify(features, episodes, "centroid")
        for _ in range(60)
        for features in [
            1.5 * torch.eye(4)[labels] + torch.randn(24, 4)[groups] + 0.2 * torch.randn(240, 4)
        ]
    ]
    means = np.array([score.mean for score in scores])
    held = abs(means - means.mean()) <= [score.ci95_images for score in scores]
    assert held.mean() > 0.88
    assert np.mean([score.ci95_images for score in scores]) < 1.5 * 1.96 * means.std()
    by_image = dataclasses.replace(scores[0], episodes=dataclasses.replace(episodes, groups=None))
    assert by_image.ci95_images < scores[0].ci95_images


def test_which_groups_can_part_is_what_trying_all_ways_finds():
    for sizes in itertools.product([1, 3, 4, 9], repeat=3):
        sums = {sum(part) for n in range(4) for part in itertools.combinations(sizes, n)}
        expected = any(5 <= total <= sum(sizes) - 6 for total in sums)
        assert can_part(np.repeat(range(3), sizes), 5, 6) == expected


def test_a_class_of_one_group_is_refused():
    labels = torch.arange(2).repeat(30)
    with pytest.raises(InputError, match="too few groups"):
        sample_episodes(labels, "ab", 1, ways=2, groups=labels)
