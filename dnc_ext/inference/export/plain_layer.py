"""The classifier of a timm folder, which has the model's plain output and no read-out."""

from dataclasses import replace

from torch import nn

from dnc_ext import models
from dnc_ext.data import ImageSet
from dnc_ext.errors import InputError, warn
from dnc_ext.inference.checking import Check, check_features
from dnc_ext.inference.classifier import Classifier
from dnc_ext.inference.embedded import embed_sets
from dnc_ext.inference.encoder import Encoder
from dnc_ext.inference.examples import Examples
from dnc_ext.inference.linear_layer import LinearLayer, fit_layer
from dnc_ext.progress import Progress

NO_READ_OUT = "a timm folder cannot hold the read-out"
REMEDY = "a .onnx file holds it, and adapting with --steps puts the gain into the weights"


def plain_layer(
    model: nn.Module,
    classifier: Classifier | None,
    support: ImageSet | None,
    size: int,
    progress: Progress,
) -> LinearLayer | None:
    """For the labels of the `classifier` or of the `support`. A warning says what it loses."""
    read_out, spec = models.read_out_of(model), models.input_spec_of(model, size)
    if support is not None:
        (known,) = embed_sets(encoder := Encoder(model, spec), support, progress=progress)
        classifier = Classifier.of(encoder, known, progress)
    if not read_out:
        return classifier.layer if classifier else None
    if not classifier:
        warn(f"{NO_READ_OUT}, so it gives the model's plain output; {REMEDY}")
        return None
    if support is not None:
        (known,) = embed_sets(Encoder(model, spec, read_out=False), support, progress=progress)
    read = classifier.examples
    output = read_out.plain_output(read.features) if support is None else known.features
    plain = replace(read, features=output)
    try:
        loss = (
            f": {_held_out_score(plain)} on held-out labeled images, against "
            f"{_held_out_score(read)} for predict and a .onnx file"
        )
    except InputError:  # too few labels to hold any out
        loss = ""
    warn(f"{NO_READ_OUT}, so its classifier takes the plain output{loss}; {REMEDY}")
    return fit_layer(plain.features, plain.labels, plain.units, progress)


def _held_out_score(examples: Examples) -> str:
    if isinstance(found := check_features(examples), Check):
        return f"{found.balanced_accuracy.value:.1f}%"
    return f"a mean average precision of {found.mean_average_precision.value:.1f}"
