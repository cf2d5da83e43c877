"""The table on several labels an image in docs/results.md.

    python -m bench.multi_label DATA RUNS ucmerced-multi.csv

DATA holds UC Merced's class folders in ucmerced/. RUNS is the folder of `bench.study`.
"""

import argparse
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, f1_score
from torch import Tensor

from bench.study.running import read_out
from bench.study.sets import description_of, images_of, split_of
from dnc_ext import load_images
from dnc_ext.data import Labels
from dnc_ext.inference.checking import check_features
from dnc_ext.inference.examples import Examples
from dnc_ext.inference.linear_layer import fit_layer
from dnc_ext.settings.presets import DINOV2, dinov2_size

SET, COUNTS, SPLITS, DRAWS = "ucmerced", (50, 200, 800), 2, 8


def ours(features: Tensor, labels: Labels, test: Tensor) -> Tensor:
    """(test, classes) logits. A label that no image had is never given."""
    layer = fit_layer(features, labels)
    logits = torch.full((len(test), len(labels.classes)), -1e9)
    logits[:, [*map(labels.classes.index, layer.classes)]] = test @ layer.weight.T + layer.bias
    return logits


def scikit_learn(features: Tensor, labels: Labels, test: Tensor) -> Tensor:
    """What a user would write: a logistic regression for each label."""
    logits = torch.full((len(test), len(labels.classes)), -1e9)
    for k, truth in enumerate(labels.matrix.T):
        if truth.any():
            model = LogisticRegression(class_weight="balanced", max_iter=1000).fit(features, truth)
            logits[:, k] = torch.from_numpy(model.decision_function(test))
    return logits


def main(data: Path, runs: Path, table: Path) -> None:
    images, tagged = images_of(data, SET), load_images(data / SET, labels=table, multi_label=True)
    rows = {name: row for row, name in enumerate(tagged.names)}
    labels = tagged.labeling.take([rows[name] for name in images.names])
    description = description_of(data, runs, SET, DINOV2, dinov2_size(min(images.tile)))
    scores, held = defaultdict(list), defaultdict(list)
    for seed in range(SPLITS):
        split = split_of(labels.strata, seed)
        truth, default = labels.matrix[split.test], read_out(description, split.pool)
        ways = {
            "DINOv2, with scikit-learn": (description.output, scikit_learn),
            "DINOv2, with our classifier": (description.output, ours),
            "The default": (default, ours),
        }
        for count in COUNTS:
            for draw in range(DRAWS if count < len(split.labeled) else 1):
                known = np.random.default_rng(draw).permutation(split.labeled)[:count].tolist()
                for name, (features, fit) in ways.items():
                    logits = fit(features[known], labels.take(known), features[split.test])
                    each = 100 * average_precision_score(truth, logits, average=None)
                    precision = each[labels.matrix[known].any(0)].mean()
                    f1 = 100 * f1_score(truth, logits > 0, average="macro")
                    scores[name, count].append((precision, each.mean(), f1))
                found = check_features(Examples.bare(default[known], labels.take(known)))
                rate = found.mean_average_precision
                held[count].append((rate.value - precision, rate.low <= precision <= rate.high))
    print("Mean average precision over the labels that were seen, and over all; and F1:\n")
    print(f"| Labeled images | {' | '.join(map(str, COUNTS))} |")
    print("|---" * (1 + len(COUNTS)) + "|")
    for name in ways:
        means = (np.mean(scores[name, count], 0) for count in COUNTS)
        cells = (" / ".join(f"{value:.1f}" for value in own) for own in means)
        print(f"| {name} | {' | '.join(cells)} |")
    for count, each in held.items():
        error, inside = map(fmean, zip(*each, strict=True))
        print(
            f"check, of {count}: errs by {error:+.1f}; its interval held {inside:.0%} of the time"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    for name in "data", "runs", "table":
        parser.add_argument(name, type=Path)
    main(**vars(parser.parse_args()))
