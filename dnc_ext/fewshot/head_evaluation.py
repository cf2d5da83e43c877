"""A head's accuracy over many episodes, a batch at a time, on feature maps computed once."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn

from dnc_ext.data import ImageSet
from dnc_ext.errors import InputError
from dnc_ext.fewshot.episodes import Episodes
from dnc_ext.fewshot.heads import Head
from dnc_ext.fewshot.score import Score
from dnc_ext.inference.embedding import embed_maps
from dnc_ext.models import evaluating
from dnc_ext.progress import Progress, progress_bar

# Working values in a batch of episodes: enough to fill a GPU; on a CPU, few enough to stay cached.
GPU_BATCH_VALUES = 2**27
CPU_BATCH_VALUES = 2**20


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
    embed = partial(embed_maps, model, images, size=size, precision=precision, progress=progress)
    maps, scores = embed(), {}
    for name, drawn in episodes.items():
        mirrored = embed(mirror=True) if drawn.support.shape[2] < head.least_shots else None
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
