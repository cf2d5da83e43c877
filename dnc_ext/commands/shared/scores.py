"""Few-shot scores at several shots, and how a result records them."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from dnc_ext.data import ImageSet
from dnc_ext.errors import InputError
from dnc_ext.fewshot import Episodes, Score, sample_episodes
from dnc_ext.fewshot.episodes import usable_classes
from dnc_ext.fewshot.evaluation import classify

WAYS, SHOTS, QUERIES = 5, (1, 5), 15  # the paper's


def split_images(images: ImageSet, share: float) -> tuple[ImageSet, ImageSet]:
    unlabeled, labeled = images.split_by_group(share)
    if len(unlabeled) < 2:
        raise InputError(f"an unlabeled share of {share} gives one image, but training needs two")
    return unlabeled, labeled


def draw_episodes(
    images: ImageSet, shots: Sequence[int] = SHOTS, **options: Any
) -> dict[str, Episodes]:
    labels, classes = images.labeling.indices, images.classes
    options["groups"] = images.labeling.group_numbers
    # The most shots first, so that a class too small is told all that it needs.
    drawn = {k: sample_episodes(labels, classes, k, **options) for k in sorted(shots)[::-1]}
    return {f"{k}-shot": drawn[k] for k in sorted(drawn)}


def fitting_episodes(images: ImageSet, **options: Any) -> dict[str, Episodes]:
    """The paper's episodes, without any rare class, and with fewer ways if few classes are left."""
    labels, groups = images.labeling.indices, images.labeling.group_numbers
    among = usable_classes(labels, images.classes, groups, max(SHOTS), QUERIES, ways=2)
    return draw_episodes(images, ways=max(2, min(WAYS, len(among))), among=among, **options)


def score(features: Tensor, episodes: dict[str, Episodes], classifier: str) -> dict[str, Score]:
    return {name: classify(features, each, classifier) for name, each in episodes.items()}


def described(episodes: Mapping[str, Episodes]) -> dict[str, int]:
    first = next(iter(episodes.values()))
    count, ways, queries = first.query.shape
    groups = {} if first.groups is None else {"groups": int(first.groups.max()) + 1}
    return {"episodes": count, "ways": ways, "queries": queries, "seed": first.seed} | groups


def summaries(scores: Mapping[str, Score]) -> dict[str, dict[str, float]]:
    return {
        name: {"mean": score.mean, "ci95": score.ci95, "ci95_images": score.ci95_images}
        for name, score in scores.items()
    }


def compared(**scores: Mapping[str, Score]) -> dict[str, Any]:
    """The accuracy of two models by their names, and the second's gain on the same episodes."""
    before, after = scores.values()
    gain = summaries({name: after[name].gain_over(before[name]) for name in after})
    return {"accuracy": {model: summaries(each) for model, each in scores.items()}, "gain": gain}
