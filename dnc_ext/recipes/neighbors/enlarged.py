"""The images at twice the model's input size, for the teacher alone.

A model knows more of things at the scale that it was trained on, even if a file has no more detail.
"""

from dataclasses import replace

import torch

from dnc_ext.data import ImageSet
from dnc_ext.errors import InputError
from dnc_ext.inference.encoder import Encoder
from dnc_ext.models import Description, input_spec_of, trying_size
from dnc_ext.progress import Progress
from dnc_ext.training.student import Student

LARGEST_SIZE = 224  # most models were trained at this size


def enlarged_size(size: int) -> int:
    """0 for a size that is large already."""
    return 2 * size if 2 * size <= LARGEST_SIZE else 0


def describe_enlarged(student: Student, images: ImageSet, progress: Progress) -> Description | None:
    """Raises an InputError if the model takes only its own size."""
    if not (size := enlarged_size(student.spec.size)):
        return None
    spec = replace(student.spec, size=(size := input_spec_of(student.model, size).size))
    encoder = Encoder(student.model, spec, student.precision, read_out=False)
    images = images.quiet()  # their first decoding has warned already
    with trying_size(size, Exception):  # each library has its own way to refuse a size
        trial = encoder.embed(images.subset([0, 1]).quiet())
        if not torch.isfinite(trial).all():
            raise InputError("its features are not finite")
    return encoder.describe_set(images, progress)
