"""The tables on labeling in docs/results.md.

    python -m bench.labeling DATA RUNS [suggest] [skewed] [reject] [check] [bias] [intervals]
        [calibration]

DATA holds the sets' class folders. The features are the default's, from the descriptions that
bench.study keeps in RUNS.
"""

import argparse
from functools import cache
from math import nan
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

import torch
import torch.nn.functional as F
from sklearn.metrics import confusion_matrix, roc_auc_score
from torch import Tensor

from bench.study import sets
from bench.study.running import read_out
from dnc_ext import conform, prepare
from dnc_ext.data import Labels
from dnc_ext.fewshot import sample_episodes
from dnc_ext.fewshot.evaluation import classify
from dnc_ext.inference.checking import check_features
from dnc_ext.inference.classifier import Classifier
from dnc_ext.inference.embedded import Embedded, embed_sets
from dnc_ext.inference.encoder import Encoder
from dnc_ext.inference.examples import Examples
from dnc_ext.inference.familiarity import LIMIT, Familiarity
from dnc_ext.inference.linear_layer import fit_layer
from dnc_ext.inference.suggestion import choose
from dnc_ext.models import load_backbone
from dnc_ext.settings.presets import DINOV2

SETS = "eurosat", "blood", "dtd", "plantvillage", "ucmerced", "birds", "caltech101"
TILE = 64  # EuroSAT's side
BINS = 10  # of confidence
ROUNDS = 2, 1, 1  # labels for each class


class Split(NamedTuple):
    pool: Tensor
    labels: Tensor
    test: Tensor
    truth: Tensor

    @property
    def classes(self) -> int:
        return int(self.truth.max()) + 1

    def guesses(self, rows: Tensor) -> Tensor:
        """For the test, from the labels of these rows of the pool."""
        present, labels = self.labels[rows].unique(return_inverse=True)
        return present[fit_layer(self.pool[rows], named(labels)).best(self.test)[1]]

    def balanced_accuracy(self, rows: Tensor) -> float:
        matrix = confusion_matrix(self.truth, self.guesses(rows), normalize="true")
        return 100 * matrix.diagonal().mean()


@cache
def split_of(name: str, model: str = "adapted", common: int | None = None) -> Split:
    """With `common`, that class makes up 80% of the pool on which the model adapts."""
    size, folders = 126 if name == "eurosat" else 224, (ARGUMENTS.data, ARGUMENTS.runs)
    description = sets.description_of(*folders, name, DINOV2, size)
    labels = sets.images_of(ARGUMENTS.data, name).labeling.indices
    pool, _, test = sets.split_of(labels, 0, common=common)
    features = description.output if model == "source" else read_out(pool, description)(description)
    return Split(features[pool], labels[pool], features[test], labels[test])


def skewed_rows(labels: Tensor, common: int) -> Tensor:
    rows = shuffled(len(labels), common)
    own = rows[labels[rows] == common]
    return torch.cat([own, rows[labels[rows] != common][: len(own) // 4]])


def named(labels: Tensor) -> Labels:
    return Labels.named(f"{k:02}" for k in labels.tolist())


def shuffled(count: int, seed: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


def chosen(features: Tensor, labels: Tensor, counts: list[int]) -> Tensor:
    known = torch.zeros(len(features), dtype=torch.bool)
    for count in counts:
        free = (~known).nonzero()[:, 0]
        known[free[choose(features[free], count, features[known], named(labels[known]))]] = True
    return known.nonzero()[:, 0]


def suggest() -> None:
    """Each trial has its own nine tenths of the pool."""
    print("| Set | Un-adapted: random, chosen | Adapted: random, chosen |\n|---|---|---|")
    for name in SETS:
        cells = []
        for split in split_of(name, "source"), split_of(name):
            counts, scores = [each * split.classes for each in ROUNDS], []
            for seed in range(20 if name == "eurosat" else 8):
                rows = shuffled(len(split.pool), seed)[: 9 * len(split.pool) // 10]
                picks = (
                    rows[: sum(counts)],
                    rows[chosen(split.pool[rows], split.labels[rows], counts)],
                )
                scores.append([*map(split.balanced_accuracy, picks)])
            columns = zip(*scores, strict=True)
            cells.append(", ".join(f"{fmean(c):.1f} ± {stdev(c):.1f}" for c in columns))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def skewed() -> None:
    print("| Classes that 40 labels reach | Random | One round | Two |\n|---|---|---|---|")
    cases = {}
    for model in "source", "adapted":
        split = split_of("eurosat", model)
        features, labels = torch.cat([split.pool, split.test]), torch.cat(split[1::2])
        pools = [skewed_rows(labels, common) for common in range(split.classes)]
        cases[model] = [(features[rows], labels[rows]) for rows in pools]
    cases["adapted on it"] = [split_of("eurosat", common=k)[:2] for k in ARGUMENTS.common]
    for title, pools in cases.items():
        random = [len(labels[shuffled(len(labels), 0)[:40]].unique()) for _, labels in pools]
        ours = [[len(y[chosen(x, y, n)].unique()) for x, y in pools] for n in ([40], [20, 20])]
        print(f"| {title} | {' | '.join(map(str, [random, *ours]))} |", flush=True)


def halves(split: Split) -> list[tuple[Tensor, Tensor]]:
    """50 draws of half the classes, and of five of the pool's rows for each."""
    draws = []
    for seed in range(50):
        known, rows = (
            shuffled(split.classes, seed)[: split.classes // 2],
            shuffled(len(split.pool), seed),
        )
        draws.append((known, torch.cat([rows[split.labels[rows] == k][:5] for k in known])))
    return draws


def reject() -> None:
    print(
        "| Set | AUROC | Of confidence | Familiar kept | Others rejected |\n|---|---|---|---|---|"
    )
    for name in SETS:
        split, found = split_of(name), []
        for known, rows in halves(split):
            labels, other = (
                split.labels[rows].unique(return_inverse=True)[1],
                ~torch.isin(split.truth, known),
            )
            scores = Familiarity.fit(split.pool[rows], labels)(split.test)
            sure, _ = fit_layer(split.pool[rows], named(labels)).best(split.test)
            rates = (scores[~other] <= LIMIT).float().mean(), (scores[other] > LIMIT).float().mean()
            found.append([roc_auc_score(other, scores), roc_auc_score(other, -sure), *rates])
        print(f"| {name} | {' | '.join(f'{v:.3f}' for v in torch.tensor(found).mean(0))} |")
    frames()


def frames() -> None:
    """All of `predict --reject`, from EuroSAT's pixels on."""
    images = sets.images_of(ARGUMENTS.data, "eurosat")
    rows = sets.split_of(images.labeling.indices, 0)
    parts = [
        images.subset(each[:count].tolist()) for each, count in ((rows.pool, 300), (rows.test, 100))
    ]
    prepare(model := load_backbone(DINOV2))
    conform(model, parts[0], steps=0, size=126)
    torch.manual_seed(0)
    made = {
        "black": torch.zeros(3, TILE, TILE),
        "white": torch.ones(3, TILE, TILE),
        "noise": torch.rand(3, TILE, TILE),
        "grey noise": torch.rand(1, TILE, TILE).expand(3, -1, -1),
        "larger noise": torch.rand(3, 4 * TILE, 4 * TILE),
        "dark noise": 0.02 * torch.rand(3, TILE, TILE),
        "coarse noise": F.interpolate(torch.rand(1, 3, TILE // 4, TILE // 4), TILE)[0],
    }
    encoder = Encoder(model, precision="auto")
    pool, test, odd = embed_sets(encoder, *parts, list(made.values()))
    found, labels = [], [each.images.labeling.indices for each in (pool, test)]
    for known, rows in halves(Split(pool.features, labels[0], test.features, labels[1])):
        support = Embedded(pool.images.subset(rows.tolist()), *(part[rows] for part in pool[1:]))
        classifier = Classifier.of(encoder, support)
        kept, caught = (
            torch.tensor([*map(bool, classifier.predictions(new, reject=True).classes)])
            for new in (test, odd)
        )
        familiar = torch.isin(test.images.labeling.indices, known)
        found.append([kept[familiar].float().mean(), *(~caught).float()])
    kept, *caught = (100 * torch.tensor(found).mean(0)).tolist()
    print(
        f"\nKept {kept:.1f}%. Caught:",
        *(f"{n} {c:.0f}%" for n, c in zip(made, caught, strict=True)),
    )


def sample(split: Split, rows: Tensor, labels: Tensor | None = None) -> Examples:
    return Examples.bare(split.pool[rows], named(split.labels[rows] if labels is None else labels))


def check() -> None:
    """The truth is the figure on the test images, over the classes that have a label."""
    print("| Set | Labels | Held: accuracy | Average class | Recall | Precision | Bias |")
    print("|---|---|---|---|---|---|---|")
    for name, count in ("eurosat", 40), ("eurosat", 150), ("blood", 40):
        split, held, errors = split_of(name), [[], [], [], []], []
        for seed in range(200):
            rows = shuffled(len(split.pool), seed)[:count]
            found, matrix = (
                check_features(sample(split, rows), progress=False),
                confusion_matrix(split.truth, split.guesses(rows)),
            )
            right, known = 100 * matrix.diagonal(), split.labels[rows].unique().tolist()
            recalls, precisions = (right / matrix.sum(axis).clip(1) for axis in (1, 0))
            pairs = (
                [(found.accuracy, right.sum() / matrix[known].sum())],
                [(found.balanced_accuracy, recalls[known].mean())],
                zip((each.recall for each in found.classes), recalls[known], strict=True),
                zip((each.precision for each in found.classes), precisions[known], strict=True),
            )
            for column, each in zip(held, pairs, strict=True):
                column += [rate.low <= truth <= rate.high for rate, truth in each if rate]
            errors.append(found.balanced_accuracy.value - recalls[known].mean())
        shares = " | ".join(f"{100 * fmean(column):.0f}%" for column in held)
        print(f"| {name} | {count} | {shares} | {fmean(errors):+.1f} |", flush=True)


def bias() -> None:
    for name in "eurosat", "blood":
        split, errors, counts = split_of(name), [], torch.zeros(2)
        for seed in range(20):
            rows = shuffled(len(split.pool), seed)[: 9 * len(split.pool) // 10]
            picks = rows[chosen(split.pool[rows], split.labels[rows], [20, 20])]
            found, fair = (
                check_features(sample(split, each), unlabeled=split.pool[:1000], progress=False)
                for each in (picks, rows[:40])
            )
            truth = 100 * (split.guesses(picks) == split.truth).float().mean().item()
            noticed = found.confidence is not None, fair.confidence is not None
            errors.append(
                [found.accuracy.value - truth, (found.confidence or nan) - truth, *noticed]
            )
            labels = split.labels[rows[:60]]
            labels[:3] = (labels[:3] + 1 + shuffled(split.classes - 1, seed)[:3]) % split.classes
            suspects = check_features(sample(split, rows[:60], labels), progress=False).suspects
            counts += torch.tensor([sum(int(each.file) < 3 for each in suspects), len(suspects)])
        print(f"\n{name}, 40 chosen labels: the bias of accuracy and of confidence, and the shares")
        print(
            "of chosen and random labels that are called chosen:", torch.tensor(errors).nanmean(0)
        )
        print("Of 60 labels with 3 wrong: the wrong ones named, and all named:", counts / 20)


def intervals() -> None:
    """Of the five-shot gain, between disjoint samples of EuroSAT's test images."""
    before, after = split_of("eurosat", "source"), split_of("eurosat")
    gains = []
    for seed in range(10):
        order = shuffled(len(after.truth), seed)
        for rows in order[after.truth[order].argsort(stable=True)].view(-1, 4).T:
            episodes = sample_episodes(after.truth[rows], "0123456789", 5)
            old, new = (
                classify(split.test[rows], episodes, "centroid") for split in (before, after)
            )
            gains.append(new.gain_over(old))
    spread = 1.96 * stdev(gain.mean for gain in gains)
    narrow, wide = (fmean(getattr(gain, key) for gain in gains) for key in ("ci95", "ci95_images"))
    print(
        f"Samples of 300 spread by ±{spread:.1f}: ci95 says ±{narrow:.1f}, ci95_images ±{wide:.1f}"
    )


def calibration() -> None:
    """Of `predict`: the gap between confidence and accuracy, averaged over bins by their counts."""
    print("| Set | Calibration error with 1 / 5 / 20 labels a class |\n|---|---|")
    for name in SETS:
        split, errors = split_of(name), []
        for count in 1, 5, 20:
            found = []
            for seed in range(10):
                order = shuffled(len(split.pool), seed)
                rows = torch.cat(
                    [order[split.labels[order] == k][:count] for k in range(split.classes)]
                )
                sure, guesses = fit_layer(split.pool[rows], named(split.labels[rows])).best(
                    split.test
                )
                found.append(torch.stack([sure, guesses == split.truth]))
            sure, right = torch.cat(found, 1)
            gaps = torch.zeros(BINS).index_add(
                0, (sure * BINS).long().clamp(max=BINS - 1), sure - right
            )
            errors.append(f"{100 * gaps.abs().sum() / len(sure):.1f}")
        print(f"| {name} | {' / '.join(errors)} |", flush=True)


if __name__ == "__main__":
    tables = {table.__name__: table for table in (suggest, skewed, reject, check, bias, intervals)}
    tables["calibration"] = calibration
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("tables", nargs="*", default=list(tables))
    parser.add_argument("--common", type=int, nargs="*", default=[0, 1, 9], help="to adapt for")
    ARGUMENTS = parser.parse_args()
    for table in ARGUMENTS.tables:
        tables[table]()
