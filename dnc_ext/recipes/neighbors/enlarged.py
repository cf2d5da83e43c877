"""Small images, described again at twice their size.

No detail is added, but a model knows more of things at the scale that it was trained on.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from dnc_ext.errors import InputError
from dnc_ext.inference.encoder import Encoder
from dnc_ext.models import Description, input_spec_of, trying_size
from dnc_ext.progress import Progress
from dnc_ext.training.student import Student

LARGEST_SIZE = 224  # most models were trained at this size


def enlarged_size(size: int) -> int:
    """0 for images that are large already."""
    return 2 * size if 2 * size <= LARGEST_SIZE else 0


def describe_enlarged(student: Student, progress: Progress) -> Description | None:
    """Raises an InputError if the model takes only its own size."""
    if not (size := enlarged_size(student.spec.size)):
        return None
    spec = replace(student.spec, size=(size := input_spec_of(student.model, size).size))
    encoder = Encoder(student.model, spec, student.precision, read_out=False)

    def enlarged(pixels: Tensor) -> Tensor:
        planes = F.interpolate(
            pixels.permute(0, 3, 1, 2).float(), size, mode="bicubic", antialias=True
        )
        levels = planes.round_().clamp_(0, torch.iinfo(pixels.dtype).max)
        return levels.to(pixels.dtype).permute(0, 2, 3, 1)

    with trying_size(size, Exception):  # each library has its own way to refuse a size
        (rows,) = encoder.run([enlarged(student.images.store[:2])], encoder.features)
        if len(rows) != 2 or not rows.isfinite().all():
            raise InputError("it does not give each image finite features")
    batches = map(enlarged, student.images.store.split(encoder.batch_size))
    return encoder.describe(batches, len(student), progress)
