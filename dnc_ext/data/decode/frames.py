"""One image from the frames of a stack, a cine loop or an animation."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from dnc_ext.data.decode.raster import Raster, Request
from dnc_ext.data.decode.rendering import is_known


def chosen(count: int, frame: Callable[[int], Raster], request: Request) -> Raster:
    """What `request.frames` asks for. `frame` reads one, and no more than two are held at once."""
    if count == 1 or request.frames not in ("max", "mean"):
        return replace(frame(count // 2 if request.frames == "middle" else 0), frames=count)
    first = frame(0)
    like, alpha = np.asarray(first.samples), first.alpha
    brightest = np.fmin if first.inverted else np.fmax
    combine = np.add if request.frames == "mean" else brightest
    total = np.full(like.shape, 0 if request.frames == "mean" else np.nan, np.float64)
    known_in = np.zeros(like.shape, np.int32)  # how many frames have data there
    for index in range(count):
        raster = frame(index) if index else first
        values = np.asarray(raster.samples)
        known = is_known(values, raster.nodata if raster.deep or raster.scaled else None)
        combine(total, values, out=total, where=known)
        known_in += known
        if alpha is not None and raster.alpha is not None:
            alpha = np.maximum(alpha, raster.alpha)
    if request.frames == "mean":
        total /= np.maximum(known_in, 1)
    np.copyto(total, like, where=known_in == 0)
    samples = (total if like.dtype.kind == "f" else total.round()).astype(like.dtype)
    return replace(first, samples=samples, alpha=alpha, frames=count)
