"""What the paper's two recipes share, and where its benchmark's code says otherwise."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dnc_ext.data import ImageSet
from dnc_ext.errors import require_one_of
from dnc_ext.progress import Progress
from dnc_ext.recipes.options import Options, UnlabeledRecipe
from dnc_ext.training.augmentation import Augmentation
from dnc_ext.training.recipe import Batch, Settings, cosine
from dnc_ext.training.student import Student


def tenths(progress: float, milestones: tuple[float, ...] = (0.4, 0.6, 0.8)) -> float:
    """A schedule that falls tenfold at each milestone."""
    return 0.1 ** sum(progress >= milestone for milestone in milestones)


@dataclass(frozen=True)
class Protocol:
    decay: Callable[[float], float]  # of the learning rate, by the share of the training done
    simclr_hidden: int | None  # the projector's inner width; None for that of the features
    byol_rate: float


PROTOCOLS = {"paper": Protocol(cosine, 512, 3e-5), "benchmark": Protocol(tenths, None, 3e-4)}


@dataclass
class PaperOptions(Options):
    protocol: str = "paper"

    def __post_init__(self) -> None:
        require_one_of("protocol", self.protocol, PROTOCOLS)

    def arguments(self, student: Student, images: ImageSet, progress: Progress) -> tuple[Any, ...]:
        return (self.protocol,)


class PaperRecipe(UnlabeledRecipe):
    """Two views of each image, in shuffled epochs. The schedule moves once an epoch."""

    augmentation = Augmentation(min_crop=0.08, jitter=0.4, grey=0.1, blur=0.3)
    live_statistics = True
    options = PaperOptions

    def __init__(self, student: Student, settings: Settings, protocol: str) -> None:
        super().__init__(student, settings)
        self.protocol, self.inputs["protocol"] = PROTOCOLS[protocol], protocol

    def schedule(self, step: int) -> float:
        epoch_steps = len(self.student) // self.settings.batch_size
        return self.protocol.decay((step - step % epoch_steps) / self.settings.steps)

    def draw(self, step: int) -> Batch:
        return {"index": self.settings.shuffled_batch(step, len(self.student)).repeat(2)}
