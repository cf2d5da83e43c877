"""A merged model, with its preprocessing and any classifier, for use without this library."""

import copy
import os
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

from torch import nn

from dnc_ext import models
from dnc_ext.adapt import merge
from dnc_ext.data import Images, as_image_set
from dnc_ext.errors import DncWarning
from dnc_ext.files import write_atomically, write_folder_atomically
from dnc_ext.inference.export.onnx_file import onnx_file
from dnc_ext.inference.export.timm_folder import timm_folder
from dnc_ext.inference.prediction import learn


def export(
    model: nn.Module,
    path: str | os.PathLike[str],
    support: Images | None = None,
    *,
    size: int | None = None,
    progress: bool = True,
) -> None:
    """Writes a merged copy of `model` for use without dnc_ext. `model` stays as it is.

    Args:
        path: An ONNX file if it ends in .onnx, and otherwise a new folder for timm.
        support: Labeled images. With them, the classifier of `predict` is included.
        size, progress: As for `embed`.

    Raises:
        DncError: torch or timm cannot convert the model, or `path` cannot be written.

    Example:
        >>> export(model, "leaves.onnx", load_images("labeled"))
    """
    converted(model, Path(path).expanduser(), support, size, progress)()


def converted(
    model: nn.Module,
    path: Path,
    support: Images | None,
    size: int | None = None,
    progress: bool = True,
) -> Callable[[], None]:
    """Does the long work of `export`, and returns the call that writes its result."""
    merged, classifier = merge(copy.deepcopy(models.unwrapped(model)).cpu().eval()), None
    spec = models.input_spec_of(model, size)
    if support is not None:
        spec = (support := as_image_set(support)).input_spec(model, size)
        if spec.scale == "image" and support.deep:
            message = (
                "each deep image is stretched on its own for this model, which the export leaves "
                "to you; with --range LOW:HIGH, or a new adapter, it takes the files' values"
            )
            warnings.warn(message, DncWarning, stacklevel=3)
    models.record_input_spec(merged, spec)
    as_onnx = path.suffix.lower() == ".onnx"
    if support is not None:
        if not as_onnx:
            timm_folder(merged, None)  # refuses before the long work
        classifier = learn(model, support, size=size, progress=progress)
    if as_onnx:
        return partial(write_atomically, path, onnx_file(merged, classifier))
    return partial(write_folder_atomically, path, timm_folder(merged, classifier))
