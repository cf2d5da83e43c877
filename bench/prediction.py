"""The accuracy and calibration of `predict`, beside the nearest centroid on the same features.

python -m bench.prediction data/eurosat data/plantvillage
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F

from dnc_ext import conform, embed, load_images, prepare
from dnc_ext.data import Labels
from dnc_ext.fewshot import sample_episodes
from dnc_ext.inference.episode_classifiers import fit_centroids
from dnc_ext.inference.linear_layer import fit_layer
from dnc_ext.models import load_backbone

SIZE, UNLABELED, STEPS, PER_CLASS = 64, 1350, 100, 200
SHOTS, EPISODES, BINS = (1, 5, 20), 100, 10


def calibration_error(confidences, right):
    """The gap between confidence and accuracy in equal bins of confidence, averaged by count."""
    bins = (confidences * BINS).long().clamp(max=BINS - 1)
    return torch.zeros(BINS).index_add(0, bins, confidences - right).abs().sum() / len(right)


def measure(features, images, shots):
    episodes = sample_episodes(images.labels, images.classes, shots, episodes=EPISODES)
    ways, queries = episodes.query.shape[1:]
    labels, truth = (torch.arange(ways).repeat_interleave(count) for count in (shots, queries))
    rows, found = F.pad(features, (0, 1), value=1), []
    for support, query in zip(episodes.support, episodes.query.flatten(1), strict=True):
        known = features[support.flatten()]
        (centroids,) = fit_centroids(rows[support][None], known.mean(0), 0)
        layer = fit_layer(known, Labels.named(map(str, labels.tolist())))
        confidences, guesses = layer.best(features[query])
        nearest = (rows[query] @ centroids.T).argmax(1)
        found.append(torch.stack([nearest == truth, guesses == truth, confidences]))
    centroid, right, confidences = torch.cat(found, 1)
    return centroid.mean(), right.mean(), confidences.mean(), calibration_error(confidences, right)


def main():
    print("| Images | Model | Shots | Centroid | `predict` | Mean confidence | Calibration error |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for folder in map(Path, sys.argv[1:]):
        unlabeled, labeled = load_images(folder).split(UNLABELED)
        labeled, model = labeled.at_most(PER_CLASS), load_backbone("resnet18.a1_in1k")
        features = {"source": embed(model, labeled, size=SIZE)}
        prepare(model)
        conform(model, unlabeled, size=SIZE, steps=STEPS)
        features["adapted"] = embed(model, labeled)
        for name, each in features.items():
            for shots in SHOTS:
                figures = (f"{100 * figure:.1f}" for figure in measure(each, labeled, shots))
                print(f"| {folder.name} | {name} | {shots} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
