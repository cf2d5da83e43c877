"""Accuracy over many episodes: of a linear probe on frozen features, as the paper measures a
backbone, or of a head on feature maps. Both are computed once.
"""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn

from dnc_ext.data import Images, ImageSet, as_image_set
from dnc_ext.errors import InputError
from dnc_ext.fewshot.episodes import Episodes, sample_episodes, usable_classes
from dnc_ext.fewshot.heads import Head
from dnc_ext.fewshot.score import Score
from dnc_ext.inference.embedding import embed, embed_maps
from dnc_ext.inference.episode_classifiers import CLASSIFIERS, check_classifier
from dnc_ext.inference.exposure import without_trained
from dnc_ext.inference.feature_rows import require_finite
from dnc_ext.models import evaluating
from dnc_ext.progress import Progress, progress_bar

GATHERED_VALUES = 2**22  # of the features at a time; all the queries would be 92 MB or more
# These may be fitted in parts. The probes draw from one random stream, over all the episodes.
UNSEEDED = ("centroid", "logistic")
# Working values in a batch of episodes: enough to fill a GPU; on a CPU, few enough to stay cached.
GPU_BATCH_VALUES = 2**27
CPU_BATCH_VALUES = 2**20


def evaluate(
    model: nn.Module,
    images: Images,
    shots: int = 5,
    *,
    classifier: str = "probe",
    ways: int = 5,
    queries: int = 15,
    episodes: int = 600,
    seed: int = 0,
    size: int | None = None,
    precision: str = "float32",
    progress: Progress = True,
) -> Score:
    """Few-shot accuracy on labeled images.

    The same images and settings give every model the same episodes, so `after.gain_over(before)`
    is a paired comparison. A class too small for an episode is left out, with a warning. So is an
    image whose label trained the model.

    Args:
        model, images, size, precision, progress: As for `embed`.
        shots, ways, queries: An episode has `ways` classes, each with so many labeled and tested.
        classifier: The paper's "probe", "benchmark-probe", "centroid" or "logistic".
        episodes, seed: How many episodes, and which.

    Returns:
        `mean`, `ci95` and `ci95_images` in percent, and each episode's `accuracies`.

    Raises:
        InputError: The images have no labels, or too few classes that are large enough.

    Example:
        >>> evaluate(model, load_images("tiles"), shots=1).mean
    """
    check_classifier(classifier)
    images = without_trained(model, as_image_set(images))
    drawn = sample_episodes(
        labels := images.labeling.indices,
        images.classes,
        shots,
        ways=ways,
        queries=queries,
        episodes=episodes,
        seed=seed,
        groups=(groups := images.labeling.group_numbers),
        among=usable_classes(labels, images.classes, groups, shots, queries, ways),
    )
    features = embed(model, images, size=size, precision=precision, progress=progress)
    return classify(features, drawn, classifier)


@torch.no_grad()
def classify(features: Tensor, episodes: Episodes, classifier: str = "probe") -> Score:
    """Fits a fresh classifier to each episode's support, and scores it on the queries."""
    check_classifier(classifier)
    require_finite(features)
    device, fit = features.device, CLASSIFIERS[classifier]
    count, ways, _ = episodes.support.shape
    support, query = episodes.support.to(device), episodes.query.flatten(1).to(device)
    with torch.autocast(device.type, enabled=False):
        centre = features.mean(0, dtype=torch.float32)
        step = _gathered(features, support) if classifier in UNSEEDED else count
        fitted = (
            fit(_rows(features, ids), centre, int(episodes.seed)) for ids in support.split(step)
        )
        weights, step = torch.cat(list(fitted)), _gathered(features, query)
        parts = zip(query.split(step), weights.split(step), strict=True)
        guesses = torch.cat([(_rows(features, ids) @ heads.mT).argmax(-1) for ids, heads in parts])
    labels = torch.arange(ways, device=device)
    return Score.of(guesses.view(count, ways, -1) == labels[:, None], episodes)


def probe(features: Tensor, episodes: Episodes) -> Score:
    """`classify` with the paper's probe, which every comparison uses."""
    return classify(features, episodes, "probe")


def evaluate_head(
    model: nn.Module,
    head: Head,
    images: ImageSet,
    episodes: Mapping[str, Episodes],
    *,
    size: int | None = None,
    precision: str = "float32",
    progress: Progress = True,
) -> dict[str, Score]:
    """Scores each named set of episodes, on maps that are computed once for all of them."""
    run = partial(embed_maps, model, images, size=size, precision=precision, progress=progress)
    maps, scores = run(), {}
    for name, drawn in episodes.items():
        mirrored = run(mirror=True) if drawn.support.shape[2] < head.least_shots else None
        scores[name] = score_head(head, maps, drawn, mirrored=mirrored, progress=progress)
    return scores


@torch.no_grad()
def score_head(
    head: Head,
    maps: Tensor,
    episodes: Episodes,
    *,
    mirrored: Tensor | None = None,
    progress: Progress = False,
) -> Score:
    """A head's accuracy, in eval mode.

    Args:
        maps: (images, d, h, w), from `embed_maps`.
        episodes: Of those images, from `sample_episodes`.
        mirrored: The maps of the flipped images. Each shot's mirror image is then a further shot.
        progress: Whether to show a bar.

    Returns:
        What `evaluate` does.

    Raises:
        InputError: The head does not take these maps, or its logits are not finite.

    Example:
        >>> score_head(head, embed_maps(model, images), episodes).mean
    """
    support, query = episodes.support.to(maps.device), episodes.query.flatten(1).to(maps.device)
    if mirrored is not None:
        support, maps = torch.cat([support, support + len(maps)], 2), torch.cat([maps, mirrored])
    count, ways, queries = episodes.query.shape
    head.check(maps[support[0]], maps[query[0]])
    labels = torch.arange(ways, device=maps.device).repeat_interleave(queries)
    budget = CPU_BATCH_VALUES if maps.is_cpu else GPU_BATCH_VALUES
    right = torch.empty(count, ways * queries, device=maps.device)
    with (
        evaluating(head),
        torch.autocast(maps.device.type, enabled=False),
        progress_bar("Episodes", count, progress) as advance,
    ):
        cache = head.cache(maps, query.numel() * ways)
        step = max(1, budget // (cache.values * len(labels) * ways))
        for start in range(0, count, step):
            batch = slice(start, start + step)
            best, guesses = cache.logits(support[batch], query[batch]).max(-1)
            right[batch] = (guesses == labels) + 0 * best  # keeps a NaN
            advance(len(best))
    if right.isnan().any():
        raise InputError("the head's logits are not finite, so it cannot be evaluated")
    return Score.of(right.view(count, ways, queries), episodes)


def _rows(features: Tensor, positions: Tensor) -> Tensor:
    """(episodes, ..., d + 1) in float32: the features, and a one for the bias."""
    rows = features.new_ones((*positions.shape, features.shape[1] + 1), dtype=torch.float32)
    step = _gathered(features, positions)
    for part, ids in zip(rows.split(step), positions.split(step), strict=True):
        part[..., :-1] = features[ids]
    return rows


def _gathered(features: Tensor, positions: Tensor) -> int:
    """How many episodes to gather at a time."""
    return max(1, GATHERED_VALUES // (positions[0].numel() * features.shape[1]))
