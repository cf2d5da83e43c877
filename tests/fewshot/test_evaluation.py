import numpy as np
import pytest
import scipy.stats
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.utils.data import TensorDataset

from dnc_ext import embed, evaluate
from dnc_ext.data import load_digits
from dnc_ext.errors import DncWarning, InputError
from dnc_ext.fewshot import evaluation, probe, sample_episodes
from dnc_ext.inference.episode_classifiers import CLASSIFIERS
from dnc_ext.models import input_spec_of
from dnc_ext.ops import native

CLASSES = list("abcdefghij")
LABELS = torch.arange(300) * 7 % 10


def clustered(spread):
    return (torch.randn(10, 32)[LABELS] + spread * torch.randn(len(LABELS), 32)).relu()


def test_episodes_are_the_benchmarks():
    episodes = sample_episodes(LABELS, CLASSES, shots=5)
    assert LABELS[episodes.support[0, :, 0]].tolist() == [3, 7, 8, 1, 4]
    assert episodes.query.shape == (600, 5, 15)
    master = np.random.RandomState(0)
    seeds = [master.randint(2**32 - 1) for _ in range(600)]
    assert seeds[0] == 2357136044
    for episode in (0, 1, 599):
        random = np.random.RandomState(seeds[episode])
        for way, label in enumerate(random.permutation(10)[:5]):
            drawn = random.choice(np.flatnonzero(LABELS.numpy() == label), 20, replace=False)
            assert episodes.support[episode, way].tolist() == drawn[:5].tolist()
            assert episodes.query[episode, way].tolist() == drawn[5:].tolist()


def test_a_class_of_just_enough_images_repeats_none():
    episodes = sample_episodes(LABELS, CLASSES, shots=15, episodes=20)
    drawn = torch.cat([episodes.support, episodes.query], dim=2).flatten(1)
    assert all(len(row.unique()) == 150 for row in drawn)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"shots": 15}, "class 'd' has 29 labeled images, but an episode needs 30"),
        ({"shots": 1, "ways": 11}, "need 11 classes, but there are 10"),
        ({"shots": 0}, "shots must be"),
        ({"shots": 1.5}, "shots must be"),
        ({"shots": 1, "episodes": 1}, "episodes must be"),
        ({"shots": 1, "episodes": 10**9}, "from 2 to 100,000"),
        ({"shots": 1, "seed": -1}, "seed must be"),
        ({"shots": 101}, "limit of 500"),
    ],
)
def test_impossible_episodes_are_refused(options, reason):
    with pytest.raises(InputError, match=reason):
        sample_episodes(LABELS[:-1], CLASSES, **options)


def test_probe_scores_like_logistic_regression():
    features, episodes = clustered(1.5), sample_episodes(LABELS, CLASSES, 5, episodes=30)
    peer = [
        LogisticRegression()
        .fit(features[support], LABELS[support])
        .score(features[query], LABELS[query])
        for support, query in zip(
            episodes.support.flatten(1), episodes.query.flatten(1), strict=True
        )
    ]
    assert 0.5 < np.mean(peer) < 0.95
    assert probe(features, episodes).mean == pytest.approx(100 * np.mean(peer), abs=2)


def test_features_without_signal_score_chance():
    score = probe(torch.randn(300, 32), sample_episodes(LABELS, CLASSES, 5, episodes=100))
    assert score.mean == pytest.approx(20, abs=3)


def test_every_backend_gives_the_same_accuracies(device, monkeypatch):
    features, episodes = clustered(1), sample_episodes(LABELS, CLASSES, 1, episodes=3)
    score = probe(features.to(device), episodes)
    monkeypatch.setattr(native, "available", lambda device: False)
    assert score == probe(features, episodes)


@pytest.mark.parametrize("classifier", CLASSIFIERS)
def test_gathering_in_parts_changes_no_accuracy(classifier, monkeypatch):
    features, episodes = clustered(2).half(), sample_episodes(LABELS, CLASSES, 5, episodes=7)
    whole = evaluation.classify(features.float(), episodes, classifier)
    monkeypatch.setattr(evaluation, "GATHERED_VALUES", 2 * 25 * 32)
    assert evaluation.classify(features, episodes, classifier).accuracies == whole.accuracies
    assert len(set(whole.accuracies)) > 1


def test_intervals_are_those_of_scipy():
    episodes = sample_episodes(LABELS, CLASSES, 1, episodes=50)
    before, after = probe(clustered(2), episodes), probe(clustered(1), episodes)
    assert before.ci95 == pytest.approx(1.96 * scipy.stats.sem(before.accuracies))
    gain = after.gain_over(before)
    paired = scipy.stats.ttest_rel(after.accuracies, before.accuracies)
    assert gain.mean == pytest.approx(after.mean - before.mean)
    assert 1.96 * gain.mean / gain.ci95 == pytest.approx(paired.statistic)
    other = probe(clustered(1), sample_episodes(LABELS, CLASSES, 1, episodes=50, seed=1))
    with pytest.raises(InputError, match="same images, shots and seed"):
        other.gain_over(before)


@pytest.mark.parametrize(("each", "shots"), [(20, 5), (60, 1)])
def test_ci95_images_is_the_spread_over_fresh_samples(each, shots):
    labels, centres = torch.arange(6).repeat(each), torch.randn(6, 8)
    episodes = sample_episodes(labels, "abcdef", shots, episodes=200)
    scores, gains = [], []
    for _ in range(60):
        features = centres[labels] + torch.randn(len(labels), 8)
        before, after = (evaluation.classify(features[:, :d], episodes, "centroid") for d in (4, 8))
        scores.append(after)
        gains.append(after.gain_over(before))
    for found in scores, gains:
        spread = 1.96 * np.std([score.mean for score in found], ddof=1)
        assert 0.8 < np.mean([score.ci95_images for score in found]) / spread < 1.35
        assert np.mean([score.ci95 for score in found]) / spread < 0.5


def test_a_rare_class_is_left_out_with_a_warning():
    images = [(torch.rand(3, 8, 8), label) for label in [0, 0, 1, 2, 2]]
    with pytest.warns(DncWarning, match=r"leaves out '1' \(1\)"):
        score = evaluate(nn.Flatten(), images, 1, ways=2, queries=1, episodes=9, size=8)
    assert score.episodes.support.unique().tolist() == [0, 1, 3, 4]
    assert score.ci95_images >= score.ci95


def test_nan_features_are_refused():
    with pytest.raises(InputError, match="not finite"):
        probe(clustered(torch.nan), sample_episodes(LABELS, CLASSES, 1, episodes=2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_embed_is_the_models_eval_output_and_leaves_it_alone(dtype):
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(), nn.Flatten().eval()
    model, images = nn.Sequential(*layers).to(dtype), load_digits().split(7)[0]
    features = embed(model, images, size=8, batch_size=3)
    assert [layer.training for layer in model] == [True] * 4 + [False]
    assert not model[1].running_mean.any()
    assert not features.requires_grad
    x = input_spec_of(model).normalize(images.pixels(8)).to(dtype)
    torch.testing.assert_close(features, model.eval()(x).float())


def test_evaluate_repeats_itself_and_leaves_the_global_generator_alone():
    digits, state = load_digits(), torch.get_rng_state()
    one, again, five = (evaluate(nn.Flatten(), digits, k, size=8, episodes=20) for k in (1, 1, 5))
    assert one == again
    assert 60 < one.mean < five.mean - 5
    assert torch.equal(state, torch.get_rng_state())


def test_evaluate_needs_labels():
    with pytest.raises(InputError, match="no labels"):
        evaluate(nn.Flatten(), TensorDataset(torch.rand(4, 3, 8, 8)))
