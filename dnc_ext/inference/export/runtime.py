"""Trying an ONNX file on images, in onnxruntime."""

import math
import os
import statistics
import time
from collections.abc import Iterable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dnc_ext.data.decode.raster import from_extra
from dnc_ext.errors import DncError, first_line
from dnc_ext.inference.linear_layer import LinearLayer

LEAST_AGREEMENT = 95
# Of ResNet-18's answers from five labels a class, a noise of 2% changed 4 to 9%, and one of 0.4%
# changed 1 to 3%.
MOST_NOISE = 0.01
ROUNDING = 1e-9  # of the mean square: a variance that float32 alone may make


@dataclass(frozen=True)
class Verification:
    """How a file ran in onnxruntime on this CPU, beside `embed` and `predict`."""

    images: int
    bytes: int
    milliseconds: float  # for an image, in the median batch
    cosine: float  # between its features and ours, on average
    agreement: float | None  # the percentage of images that got our class; None without a support
    noise: float  # see `noise_of`

    @property
    def fault(self) -> str | None:
        """What is wrong with the file, if anything is."""
        if self.agreement is not None and self.agreement < LEAST_AGREEMENT:
            return f"gives {100 - self.agreement:.1f}% of the images another class than predict"
        if self.noise > MOST_NOISE:
            return f"gives features that err by {self.noise:.1%} of their variance over the images"
        return None


def require_runtime() -> ModuleType:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return from_extra("onnxruntime", "int8", "running onnxruntime for --int8 or --verify")


def session_of(file: bytes) -> Any:
    runtime = require_runtime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    try:
        return runtime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    except MemoryError:
        raise
    except Exception as error:  # onnxruntime's errors share no base class
        raise DncError(f"onnxruntime cannot run this model: {first_line(error)}") from error


def features_of(file: bytes, batches: Iterable[Tensor]) -> Tensor:
    session = session_of(file)
    parts = [session.run(["features"], {"images": batch.numpy()})[0] for batch in batches]
    return torch.from_numpy(np.concatenate(parts))


def noise_of(found: Tensor, exact: Tensor) -> float:
    """The mean square error of features (N, d), as a share of their variance over the images.

    A cosine flatters, since most of a feature vector is what all images of a set have in common.
    Images that are all the same have no variance, so there it is a share of the mean square.
    """
    found, exact = found.double(), exact.double()
    spread = exact.var(0).mean() if len(exact) > 1 else 0
    if spread <= ROUNDING * (square := exact.square().mean()):
        spread = square
    error = (found - exact).square().mean()
    return (error / spread).nan_to_num(math.inf, math.inf).item() if error else 0.0


def verified(
    file: bytes, batches: Iterable[Tensor], features: Tensor, classifier: LinearLayer | None
) -> Verification:
    """`features` (N, d) are ours, of the images in `batches`."""
    session, outputs, seconds = session_of(file), list[list[np.ndarray]](), []
    for batch in batches:
        if not outputs:
            session.run(None, {"images": batch.numpy()})  # the first call allocates
        started = time.perf_counter()
        outputs.append(session.run(None, {"images": batch.numpy()}))
        seconds.append((time.perf_counter() - started) / len(batch))
    found = [torch.from_numpy(np.concatenate(parts)) for parts in zip(*outputs, strict=True)]
    theirs = found[1 if classifier else 0]
    return Verification(
        images=len(features),
        bytes=len(file),
        milliseconds=1000 * statistics.median(seconds),
        cosine=F.cosine_similarity(theirs, features).mean().item(),
        agreement=_agreement(found[0], features, classifier) if classifier else None,
        noise=noise_of(theirs, features),
    )


def _agreement(chances: Tensor, features: Tensor, layer: LinearLayer) -> float:
    """In percent, of the images; or if multi-label, of the labels that either side gives."""
    if not layer.multi_label:
        return 100 * (chances.argmax(1) == layer.best(features)[1]).double().mean().item()
    theirs, ours = chances > 0.5, layer(features) > 0.5
    return 100 - 100 * int((theirs ^ ours).sum()) / max(1, int((theirs | ours).sum()))
