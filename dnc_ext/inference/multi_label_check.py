"""How good a classifier of several labels an image is, label by label."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dnc_ext.errors import InputError
from dnc_ext.inference import advice
from dnc_ext.inference.intervals import Answers, LabelRates, Rate, wilson
from dnc_ext.inference.tested_labels import Duplicates, Suspect, Trial

RESAMPLES = 200  # of the tested units, for the interval of an average precision
SUSPECT_ODDS = 50  # against a label; an image has many, and so many chances of a false alarm


@dataclass(frozen=True)
class MultiLabelCheck:
    """As `Check`. An image is given each label that is more likely than not."""

    verdict: str
    cross_validated: bool
    tested: int
    mean_average_precision: Rate  # over the labels that could be tested
    classes: list[LabelRates]
    suspects: list[Suspect]  # one for each doubted label; `label` or `guess` is "no LABEL"
    advice: list[str]
    groups: int
    duplicates: list[Duplicates]


def judged(trial: Trial, random: bool, upgrades: Sequence[str]) -> MultiLabelCheck:
    classes, truth = trial.truth.classes, trial.truth.matrix
    unknown = len(classes) - trial.logits.shape[1]
    logits = F.pad(trial.logits, (0, unknown), value=-torch.inf)
    testable = truth.any(0) & (trial.held_out.tested if trial.cross_validated else True)
    if not testable.any():
        raise InputError("no tested image has a label; a test needs some that do")
    weights = _resampled(trial.units, trial.worth)
    precisions = {
        k: average_precision(logits[:, k], truth[:, k], weights)
        for k in testable.nonzero()[:, 0].tolist()
    }
    counts = [*trial.support.labels.matrix.sum(0).tolist(), *[0] * unknown]

    def rates(k: int) -> LabelRates:
        if k not in precisions:
            return LabelRates(classes[k], counts[k], 0, None, None, None)
        own, given = truth[:, k].numpy(), (logits[:, k] > 0).numpy()
        answers = Answers(own, given, trial.units.numpy(), trial.worth)
        precision, recall = answers.rate(given) if given.any() else None, answers.rate(own)
        ranking = _interval(precisions[k], answers.draws(own))
        return LabelRates(classes[k], counts[k], int(own.sum()), precision, recall, ranking)

    each = [rates(k) for k in range(len(classes))]
    groups = int(trial.units.max()) + 1
    mean = _interval(torch.stack([*precisions.values()]).nanmean(0), trial.worth * groups)
    suspects = _suspects(trial)
    steps = advice.next_steps_for_labels(each, mean, len(suspects), trial.cross_validated, upgrades)
    return MultiLabelCheck(
        verdict=advice.verdict_on_labels(each, mean),
        cross_validated=trial.cross_validated,
        tested=len(truth),
        mean_average_precision=mean,
        classes=each,
        suspects=suspects,
        advice=steps + trial.notes + [advice.BIASED] * (trial.cross_validated and not random),
        groups=groups,
        duplicates=trial.duplicates,
    )


def average_precision(scores: Tensor, truth: Tensor, weights: Tensor | None = None) -> Tensor:
    """The mean precision at the score of each image that has the label, or NaN if none has.

    With `weights` (R, N) for the N images, there is one result for each row.
    """
    scores, order = scores.sort(descending=True)
    taken = torch.ones(len(scores)) if weights is None else weights[:, order]
    hits = taken * truth[order]
    ends = torch.searchsorted(-scores, -scores, right=True) - 1  # equal scores share a rank
    precisions = hits.cumsum(-1)[..., ends] / taken.cumsum(-1)[..., ends].clamp(min=1e-9)
    return (hits * precisions).sum(-1) / hits.sum(-1)


def _resampled(units: Tensor, worth: float) -> Tensor:
    """(1 + RESAMPLES, N): all ones, and then how often a bootstrap drew each image's unit."""
    count, random = int(units.max()) + 1, torch.Generator().manual_seed(0)
    drawn = torch.poisson(torch.full((RESAMPLES, count), float(worth)), generator=random)
    return torch.cat([torch.ones(1, count), drawn])[:, units]


def _interval(found: Tensor, draws: float) -> Rate:
    """A bootstrap sees no doubt in a few images that are all right, but Wilson's interval does."""
    plain = wilson(found[0].item(), draws)
    low, high = (100 * found[1:].nanquantile(torch.tensor([0.025, 0.975]))).tolist()
    return Rate(plain.value, min(low, plain.low), max(high, plain.value))


def _suspects(trial: Trial) -> list[Suspect]:
    support, truth = trial.support, trial.support.labels.matrix
    logits = trial.held_out.logits
    against = logits.where(~truth, -logits).nan_to_num(posinf=0)
    # A label that is rare, or is never found, is hard and not wrong.
    found = (truth & (logits > 0)).any(0) & (truth.sum(0) > 2) & trial.held_out.tested
    doubted = ((against > math.log(SUSPECT_ODDS)) & found).nonzero()

    def suspect(row: int, k: int) -> Suspect:
        name = support.labels.classes[k]
        label, guess = (name, f"no {name}") if truth[row, k] else (f"no {name}", name)
        return Suspect(support.names[row], label, guess, against[row, k].sigmoid().item())

    return sorted((suspect(*at) for at in doubted.tolist()), key=lambda each: -each.confidence)
