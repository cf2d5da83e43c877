"""What a user can give `neighbors` besides the images."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dnc_ext import distributed
from dnc_ext.data import Images, ImageSet, as_image_set
from dnc_ext.errors import InputError
from dnc_ext.inference.encoder import Encoder
from dnc_ext.inference.feature_rows import require_finite
from dnc_ext.models import InputSpec
from dnc_ext.progress import Progress
from dnc_ext.recipes.neighbors.second_teacher import SecondTeacher, TeacherLike
from dnc_ext.recipes.options import Options
from dnc_ext.settings import MOST_IMAGES, Rule, between
from dnc_ext.training.student import Student

USUAL_IMAGES = 4096  # the search for neighbours takes time in proportion to the square of this
BANDWIDTH = 0.2  # of the mean distance between images, within which they count as a crowd
MOST_CHANCE = 16  # times the median image's, so that outliers do not fill the draw


@dataclass
class NeighborsOptions(Options):
    least_steps = 0  # which gives the read-out alone

    far: float | None = None
    teacher: TeacherLike | None = None
    teacher_size: int | None = None
    support: Images | None = None
    max_images: int | None = None

    def __post_init__(self) -> None:
        Rule("from 0 to 1", lambda value: 0 <= value <= 1).check("far", self.far)
        between(3).check("teacher_size", self.teacher_size)
        between(2, MOST_IMAGES).check("max_images", self.max_images)
        if self.teacher_size and self.teacher is None:
            raise InputError("the teacher's size is given, but no teacher")
        self.usual_images = USUAL_IMAGES  # so many random ones are taken, without `max_images`
        self.trains_near = True  # which improves `model(x)`, but not the read-out
        self.second: SecondTeacher | None = None
        self.labeled = None if self.support is None else as_image_set(self.support)
        if self.labeled is not None:
            counts = torch.bincount(self.labeled.labeling.indices)
            if (counts > 0).sum() < 2 or counts.max() < 2:
                raise InputError("the support needs two classes, and two images of one of them")

    def load(self, images: ImageSet) -> None:
        if self.teacher is not None and self.second is None:
            self.second = SecondTeacher(self.teacher, self.teacher_size, images)

    def candidates(self, images: ImageSet) -> ImageSet:
        if self.max_images or len(images) <= self.usual_images:
            return images
        return images.split(self.usual_images)[0]

    def chosen(
        self, model: nn.Module, candidates: ImageSet, size: int | None, progress: Progress
    ) -> ImageSet:
        if not self.max_images or len(candidates) <= self.max_images:
            return candidates
        encoder = Encoder(model, candidates.input_spec(model, size), "auto", read_out=False)
        features = require_finite(encoder.embed(candidates, progress)).cpu()
        return candidates.subset(distributed.shared(well_spread(features, self.max_images)))

    def other_images(self, model: nn.Module, spec: InputSpec) -> list[tuple[ImageSet, InputSpec]]:
        return [] if self.labeled is None else [(self.labeled, spec)]

    def arguments(self, student: Student, images: ImageSet, progress: Progress) -> tuple[Any, ...]:
        return self, images


def well_spread(features: Tensor, count: int) -> list[int]:
    """A fixed draw of `count` rows, in which rare kinds are about as likely as common ones."""
    random = torch.Generator().manual_seed(0)
    sample = F.normalize(features[torch.randperm(len(features), generator=random)[:USUAL_IMAGES]])
    reach = BANDWIDTH * (1 - sample.mean(0).square().sum()).clamp_min(1e-3)
    parts = (F.normalize(part) @ sample.T for part in features.split(USUAL_IMAGES))
    crowds = 1 + torch.cat([part.sub_(1).div_(reach).exp_().sum(1) for part in parts])
    chances = (1 / crowds).clamp(max=MOST_CHANCE * (1 / crowds).median())
    return torch.multinomial(chances, count, generator=random).sort().values.tolist()
