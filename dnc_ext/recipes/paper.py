"""What the paper's two recipes share, and where its benchmark's code says otherwise."""

from collections.abc import Callable
from dataclasses import dataclass

from dnc_ext.training.augmentation import Augmentation
from dnc_ext.training.recipe import Batch, Recipe, cosine


def tenths(progress: float, milestones: tuple[float, ...] = (0.4, 0.6, 0.8)) -> float:
    """A schedule that falls tenfold at each milestone."""
    return 0.1 ** sum(progress >= milestone for milestone in milestones)


@dataclass(frozen=True)
class Protocol:
    decay: Callable[[float], float]  # of the learning rate, by the share of the training done
    simclr_hidden: int | None  # the projector's inner width; None for that of the features
    byol_rate: float


PROTOCOLS = {"paper": Protocol(cosine, 512, 3e-5), "benchmark": Protocol(tenths, None, 3e-4)}


class PaperRecipe(Recipe):
    """Two views of each image, in shuffled epochs. The schedule moves once an epoch."""

    augmentation = Augmentation(min_crop=0.08, jitter=0.4, grey=0.1, blur=0.3)
    live_statistics = True

    @property
    def protocol(self) -> Protocol:
        return PROTOCOLS[self.settings.protocol]

    def schedule(self, step: int) -> float:
        epoch_steps = len(self.student) // self.settings.batch_size
        return self.protocol.decay((step - step % epoch_steps) / self.settings.steps)

    def draw(self, step: int) -> Batch:
        return {"index": self.settings.shuffled_batch(step, len(self.student)).repeat(2)}
