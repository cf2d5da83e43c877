"""A merged model, with its preprocessing and any classifier, for use without this library."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from torch import Tensor, nn

from dnc_ext import models
from dnc_ext.adapt import merge
from dnc_ext.data import Images, ImageSet, as_image_set
from dnc_ext.data.image_set import alike
from dnc_ext.errors import InputError, warn
from dnc_ext.files import StrPath, write_atomically, write_folder_atomically
from dnc_ext.inference.embedded import embed_sets
from dnc_ext.inference.embedding import embed
from dnc_ext.inference.export.onnx_file import input_of, onnx_file
from dnc_ext.inference.export.runtime import Verification, quantized, require_runtime, verified
from dnc_ext.inference.export.timm_folder import timm_folder
from dnc_ext.inference.prediction import learn, support_classes
from dnc_ext.progress import Progress, counting

MOST_VERIFIED, MOST_CALIBRATED = 1000, 256
BATCH_PIXELS = 32 * 64 * 64
LEAST_AGREEMENT, LEAST_COSINE = 95, 0.98


def export(
    model: nn.Module,
    path: StrPath,
    support: Images | None = None,
    *,
    size: int | None = None,
    int8: bool = False,
    verify: Images | None = None,
    progress: Progress = True,
) -> dict[str, Verification]:
    """Writes a merged copy of `model` for use without dnc_ext. `model` stays as it is.

    Args:
        path: An ONNX file if it ends in .onnx, and otherwise a new folder for timm.
        support: Labeled images. With them, the classifier of `predict` is included.
        int8: Quantises an ONNX file's convolutions, on the ranges of `support`, or else `verify`.
        verify: Images on which to run the ONNX file in onnxruntime. Up to 1,000 are taken.
        size, progress: As for `embed`.

    Returns:
        With `verify`, for "float32" and any "int8": the `bytes`, the `milliseconds` an image, the
        `agreement` with `predict` in percent, and the `cosine` with the features of `embed`.

    Raises:
        DncError: The model cannot be converted, onnxruntime is needed and missing, or
            `path` cannot be written.

    Example:
        >>> export(model, "leaves.onnx", load_images("labeled"))
    """
    write, found = converted(model, Path(path).expanduser(), support, size, int8, verify, progress)
    write()
    return found


def converted(
    model: nn.Module,
    path: Path,
    support: Images | None,
    size: int | None = None,
    int8: bool = False,
    verify: Images | None = None,
    progress: Progress = True,
) -> tuple[Callable[[], None], dict[str, Verification]]:
    """Does the long work of `export`. Returns the call that writes, and what `export` returns."""
    as_onnx = path.suffix.lower() == ".onnx"
    if int8 or verify is not None:
        if not as_onnx:
            raise InputError(f"int8 and verify need a .onnx file, not {path}")
        if support is None and verify is None:
            raise InputError("int8 needs images to measure ranges on: give support or verify")
        require_runtime()
    merged, classifier = merge(copy.deepcopy(models.unwrapped(model)).cpu().eval()), None
    spec = models.input_spec_of(model, size)
    verify = None if verify is None else sample(as_image_set(verify), MOST_VERIFIED)
    if support is not None:
        support_classes(support := as_image_set(support))  # refuses it before the long work
        if verify is not None:
            support, verify = alike(model, support, verify)
        spec = support.input_spec(model, size)
        if spec.scale == "image" and support.deep:
            warn(
                "each deep image is stretched on its own for this model, which the export leaves "
                "to you; with --range LOW:HIGH, or a new adapter, it takes the files' values"
            )
    models.record_input_spec(merged, spec)
    if verify is not None:
        features = embed(model, verify, size=size, progress=progress).cpu()
    if support is not None:
        if not as_onnx:
            timm_folder(merged, None)  # refuses before the long work
        (known,) = embed_sets(model, support, size=size, progress=progress)
        classifier = learn(known, progress)
    if not as_onnx:
        return partial(write_folder_atomically, path, timm_folder(merged, classifier)), {}

    def inputs(title: str, images: ImageSet) -> Iterator[Tensor]:
        count = max(1, BATCH_PIXELS // spec.size**2)
        batches = images.batches(images.input_spec(model, size), count, progress=False)
        return counting(title, (input_of(b, spec) for b in batches), len(images), progress)

    files, found = {"float32": (file := onnx_file(merged, classifier))}, {}
    if int8 and (typical := support or verify):
        typical = sample(typical.read_as(spec), MOST_CALIBRATED)
        file = files["int8"] = quantized(file, inputs("Quantising", typical))
    if verify is not None:
        for kind, each in files.items():
            found[kind] = verified(each, inputs(f"Verifying {kind}", verify), features, classifier)
        _warn_if_apart(found["int8" if int8 else "float32"], int8)
    return partial(write_atomically, path, file), found


def sample(images: ImageSet, most: int) -> ImageSet:
    """A fixed random choice."""
    return images.split(most)[0] if len(images) > most else images


def _warn_if_apart(found: Verification, int8: bool) -> None:
    if found.agreement is not None and found.agreement < LEAST_AGREEMENT:
        fault = f"gives {100 - found.agreement:.1f}% of the images another class than predict"
    elif not found.cosine >= LEAST_COSINE:
        fault = f"gives features with a cosine of only {found.cosine:.3f} to those of embed"
    else:
        return
    remedy = "; without --int8 it is exact" if int8 else ""
    warn(f"the file {fault}{remedy}")
