"""600 five-shot probes from features to score: drawing the episodes, training, and the queries."""

import pytest
import torch
import torch.nn.functional as F

from dnc_ext.fewshot import probe, sample_episodes
from dnc_ext.inference import episode_classifiers as classifiers
from dnc_ext.ops import native
from dnc_ext.ops.probe import train_probes_reference

CLASSES = [str(label) for label in range(10)]
LIMITS = {"cpu": 2.0, "cuda": 0.1}


@pytest.mark.parametrize("device", LIMITS)
def test_600_probes(race, monkeypatch, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    native.library(device)
    torch.manual_seed(0)
    labels = torch.arange(8650) % len(CLASSES)  # ResNet-18 on 8,650 images of ten classes
    features = F.relu(0.25 * torch.randn(len(CLASSES), 512)[labels] + torch.randn(len(labels), 512))
    features = features.to(device)

    def ours():
        return probe(features, sample_episodes(labels, CLASSES, shots=5))

    def batched_torch():
        with monkeypatch.context() as patch:
            patch.setattr(classifiers, "train_probes", train_probes_reference)
            return ours()

    score = ours()
    assert 40 < score.mean < 99
    assert max(map(abs, score.gain_over(batched_torch()).accuracies)) < 1.5  # one query, on a tie
    race(
        f"600 five-shot probes on the {device}",
        "5 ways, 512 features",
        {"dual kernel": ours, "batched torch": batched_torch},
        ours="dual kernel",
        peer="batched torch",
        limit=LIMITS[device],
        rounds=3,
    )
