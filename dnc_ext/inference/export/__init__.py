"""A merged model, with its preprocessing and any classifier, for use without this library."""

import copy
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from torch import Tensor, nn

from dnc_ext import models
from dnc_ext.adapt import merge
from dnc_ext.data import Images, ImageSet, as_image_set
from dnc_ext.data.alike import alike
from dnc_ext.errors import DncError, InputError, warn
from dnc_ext.files import StrPath, write_atomically, write_folder_atomically
from dnc_ext.inference.classifier import Classifier, support_classes
from dnc_ext.inference.embedded import embed_sets
from dnc_ext.inference.embedding import embed
from dnc_ext.inference.encoder import Encoder
from dnc_ext.inference.export.integer_graph import Plan, Precision
from dnc_ext.inference.export.onnx_file import input_of, onnx_file
from dnc_ext.inference.export.plain_layer import plain_layer
from dnc_ext.inference.export.quantizing import attempts
from dnc_ext.inference.export.runtime import Verification, require_runtime, verified
from dnc_ext.inference.export.timm_folder import timm_folder
from dnc_ext.progress import Progress, counting

MOST_VERIFIED, MOST_CALIBRATED, MOST_PROBED = 1000, 256, 16
BATCH_PIXELS = 32 * 64 * 64


def export(
    model: nn.Module | Classifier,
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
        model: Or a `Classifier`, which brings its own support and size.
        path: An ONNX file if it ends in .onnx, and otherwise a new folder for timm.
        support: Labeled images. With them, the classifier of `predict` is included.
        int8: Quantises an ONNX file's layers, but for those that it harms, on the ranges of
            `support`, or else `verify`.
        verify: Images on which to run the ONNX file in onnxruntime. Up to 1,000 are taken. With
            `int8`, the default is `support`.
        size, progress: As for `embed`.

    Returns:
        With `verify` or `int8`, for "float32" and any "int8": the `bytes`, the `milliseconds` an
        image, the `agreement` with `predict` in percent, and the features' `cosine` and `noise`
        beside those of `embed`.

    Raises:
        DncError: The model cannot be converted, the file disagrees with it, onnxruntime is needed
            and missing, or `path` cannot be written.

    Example:
        >>> export(model, "leaves.onnx", load_images("labeled"))
    """
    write, found = converted(model, Path(path).expanduser(), support, size, int8, verify, progress)
    write()
    return found


def converted(
    given: nn.Module | Classifier,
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
    classifier, model = (
        (given, given.encoder.model) if isinstance(given, Classifier) else (None, given)
    )
    if classifier and (support is not None or size):
        raise InputError("a Classifier brings its own support and size; `grown` adds labels to it")
    merged = merge(copy.deepcopy(models.unwrapped(model)).cpu().eval())
    spec = classifier.encoder.spec if classifier else models.input_spec_of(model, size)
    verify, size = (
        None if verify is None else sample(as_image_set(verify), MOST_VERIFIED),
        spec.size,
    )
    if classifier and verify is not None:
        verify = classifier.reference.applied(verify)
    if support is not None:
        support_classes(support := as_image_set(support))  # refuses it before the long work
        if verify is not None:
            support, verify = alike(model, support, verify)
        spec = support.input_spec(model, size)
        if spec.scale == "image" and support.deep:
            warn(
                "each deep image is stretched on its own for this model, so the program that "
                "feeds the export must do that too; with --range LOW:HIGH, or a new adapter, the "
                "export takes the files' values"
            )
        if int8 and verify is None:
            verify = sample(support.read_as(spec), MOST_VERIFIED)
    models.record_input_spec(merged, spec)
    if verify is not None:
        features = embed(model, verify, size=size, progress=progress).cpu()
    if not as_onnx:
        if support is not None:
            timm_folder(merged, None)  # refuses before the long work
        layer = plain_layer(model, classifier, support, size, progress)
        return partial(write_folder_atomically, path, timm_folder(merged, layer)), {}
    if support is not None:
        encoder = Encoder(model, models.input_spec_of(model, size))
        (known,) = embed_sets(encoder, support, progress=progress)
        classifier = Classifier.of(encoder, known, progress)
    layer = classifier.layer if classifier else None

    def inputs(title: str, images: ImageSet, progress: Progress = progress) -> Iterator[Tensor]:
        count = max(1, BATCH_PIXELS // spec.size**2)
        batches = images.batches(images.input_spec(model, size), count, progress=False)
        return counting(title, (input_of(b, spec) for b in batches), len(images), progress)

    file = onnx_file(merged, classifier)
    if verify is None:
        return partial(write_atomically, path, file), {}
    found = {"float32": verified(file, inputs("Verifying", verify), features, layer)}
    if fault := found["float32"].fault:
        raise DncError(f"the ONNX file {fault}, so it is not written")
    if not int8:
        return partial(write_atomically, path, file), found
    typical = inputs("Quantising", sample((support or verify).read_as(spec), MOST_CALIBRATED))
    probes = list(inputs("", sample(verify, MOST_PROBED).read_as(spec), False))
    for plan, small in attempts(file, typical, probes, progress):
        found["int8"] = verified(small, inputs("Verifying int8", verify), features, layer)
        if not (fault := found["int8"].fault):
            _describe(plan)
            return partial(write_atomically, path, small), found
    raise DncError(
        f"the model does not bear 8 bits: at best the file {fault}; export it without --int8"
    )


def sample(images: ImageSet, most: int) -> ImageSet:
    """A fixed random choice."""
    return images.split(most)[0] if len(images) > most else images


def _describe(plan: Plan) -> None:
    counts = Counter(plan.values())
    logging.getLogger(__name__).info(
        f"Of {len(plan)} layers, {counts[Precision.INTEGER]} compute in integers, "
        f"{counts[Precision.STORED]} only store their weights in 8 bits, and "
        f"{counts[Precision.FLOAT]} stay in float"
    )
