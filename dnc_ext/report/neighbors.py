"""Sample images, each with its nearest neighbours before and after."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from dnc_ext.data import ImageSet
from dnc_ext.report.inline import Photo, photo_of

QUERIES, NEIGHBORS = 100, 4


@dataclass(frozen=True)
class Sample:
    photo: Photo
    before: list[Photo]
    after: list[Photo]


@dataclass(frozen=True)
class Neighborhoods:
    queries: int
    before: float  # the share of all queries' neighbours that are of their class
    after: float
    samples: list[Sample]  # the queries that gained most, in the middle and least, two of each


def neighborhoods(images: ImageSet, before: Tensor, after: Tensor) -> Neighborhoods:
    """Of a fixed random choice of the images. Decodes only those that are shown."""
    labels, classes = images.labeling.indices.numpy(), images.classes
    queries = np.random.default_rng(0).permutation(len(labels))[:QUERIES]
    old, new = nearest(before, queries), nearest(after, queries)
    old_share, new_share = ((labels[queries] == labels[found].T).mean(0) for found in (old, new))
    ranked, middle = np.argsort(old_share - new_share, kind="stable"), len(queries) // 2
    shown = dict.fromkeys([*ranked[:2], *ranked[middle - 1 : middle + 1], *ranked[-2:]])

    @cache
    def photo(position: int) -> Photo:
        return photo_of(images, position, classes[labels[position]])

    samples = [
        Sample(photo(queries[i]), [*map(photo, old[i])], [*map(photo, new[i])]) for i in shown
    ]
    return Neighborhoods(len(queries), old_share.mean(), new_share.mean(), samples)


def nearest(features: Tensor, queries: np.ndarray) -> np.ndarray:
    """(queries, k): the other rows of highest cosine. The features, (N, d), are not copied."""
    own = torch.from_numpy(queries).to(features.device)
    similarity = (features[own] @ features.T).div_(features.norm(dim=1))
    similarity.nan_to_num_(torch.finfo(similarity.dtype).min).scatter_(1, own[:, None], -torch.inf)
    return similarity.topk(min(NEIGHBORS, len(features) - 1)).indices.cpu().numpy()
