"""A table with one row of features for each image: building it, and its limits."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from dnc_ext.errors import InputError

MAX_FEATURE_BYTES = 4 * 2**30
ROWS = 4096  # of features, worked on at a time


def join_features(batches: Iterable[Tensor], images: int) -> Tensor:
    """(images, ...) in float32. Unlike `torch.cat`, this never holds the features twice."""
    return join_each(([batch] for batch in batches), images)[0]


def join_each(batches: Iterable[Sequence[Tensor]], images: int) -> list[Tensor]:
    """`join_features` for batches that have several parts."""
    done, tables = 0, list[Tensor]()
    for parts in batches:
        if not done:
            values = sum(part[0].numel() for part in parts)
            require_room("features", images, values, "use fewer images at a time")
            tables = [_table_for(part, images) for part in parts]
        for table, part in zip(tables, parts, strict=True):
            table[done : done + len(part)] = part
        done += len(parts[0])
    return tables


def _table_for(batch: Tensor, images: int) -> Tensor:
    if batch.ndim == 1:
        return batch.new_empty(images, dtype=torch.float32)
    # The channels come last in memory, as a head reads them.
    shape = images, *batch.shape[2:], batch.shape[1]
    return batch.new_empty(shape, dtype=torch.float32).movedim(-1, 1)


def require_finite(features: Tensor) -> Tensor:
    if not all(rows.isfinite().all() for rows in features.split(ROWS)):
        raise InputError("the model's features are not finite")
    return features


def require_room(what: str, images: int, values: int, remedy: str) -> None:
    if (needed := 4 * images * values) > MAX_FEATURE_BYTES:
        raise InputError(
            f"the {what} of {images:,} images need {needed / 2**30:,.1f} GiB, past the limit "
            f"of {MAX_FEATURE_BYTES // 2**30} GiB; {remedy}"
        )
