"""Classes for new images, from a few labeled ones."""

from torch import nn

from dnc_ext.data import Images, as_image_set
from dnc_ext.files import StrPath
from dnc_ext.inference.classifier import Classifier, Predictions, support_classes
from dnc_ext.inference.embedded import embed_sets
from dnc_ext.inference.encoder import Encoder
from dnc_ext.models import input_spec_of
from dnc_ext.progress import Progress

__all__ = ["Predictions", "predict"]


def predict(
    model: nn.Module,
    support: Images,
    images: Images,
    *,
    reject: bool = False,
    size: int | None = None,
    precision: str = "float32",
    cache: StrPath | None = None,
    progress: Progress = True,
) -> Predictions:
    """Gives each of `images` one of the classes of `support`, by a classifier fitted to that alone.

    Args:
        model, size, precision, progress: As for `embed`.
        support: Labeled images of two classes or more, with any number of each.
        images: The N images to classify.
        reject: Gives the class "" to an image that is more than 0.5 `unfamiliar`.
        cache: A folder that keeps each file's features for later calls with this model.

    Returns:
        The lists `names`, `classes` and `runners_up`, and the tensors `confidences` and
        `unfamiliar` (N,), in the order of `images`. If the support is multi-label, each of
        `classes` is like "a|b", and `chances` has each label's (N,).

    Raises:
        InputError: The support lacks labels, or an image cannot be read.

    Example:
        >>> found = predict(model, load_images("labeled"), load_images("new"))
        >>> dict(zip(found.names, found.classes))
    """
    support_classes(support := as_image_set(support))  # refuses it before the long work
    encoder = Encoder(model, input_spec_of(model, size), precision, cache=cache)
    known, new = embed_sets(encoder, support, images, progress=progress)
    return Classifier.of(encoder, known, progress).predictions(new, reject=reject)
