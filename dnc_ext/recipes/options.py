"""The arguments of `conform` that only some recipes take. Each recipe names its own subclass."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import nn

from dnc_ext.data import ImageSet
from dnc_ext.models import InputSpec, ReadOut
from dnc_ext.progress import Progress
from dnc_ext.training.recipe import Recipe
from dnc_ext.training.student import Student


@dataclass
class Options:
    """Its fields are the arguments. Building one refuses bad values, and does no long work."""

    least_steps: ClassVar[int] = 1
    # A recipe that reads the model out leaves here what it had before the first step.
    untrained_read_out: ReadOut | None = field(default=None, init=False)

    def load(self, images: ImageSet) -> None:
        """Opens whatever else the options name, so that a fault shows before any decoding."""

    def candidates(self, images: ImageSet) -> ImageSet:
        """The images that need to be read at all."""
        return images

    def chosen(
        self, model: nn.Module, candidates: ImageSet, size: int | None, progress: Progress
    ) -> ImageSet:
        """Those of the `candidates` that train. Given those again, it returns them."""
        return candidates

    def other_images(self, model: nn.Module, spec: InputSpec) -> list[tuple[ImageSet, InputSpec]]:
        """Further sets that the training reads, and how."""
        return []

    def epoch(self, images: int) -> int:
        """How many images make an epoch, if so many train."""
        return images

    def arguments(self, student: Student, images: ImageSet, progress: Progress) -> tuple[Any, ...]:
        """What the recipe is built from, after the student and the settings. `images` train."""
        return ()


class UnlabeledRecipe(Recipe):
    """One that `conform` can train with."""

    options: ClassVar[type[Options]] = Options
