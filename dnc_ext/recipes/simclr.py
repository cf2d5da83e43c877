"""The paper's recipe: two views of an image attract each other, and repel all the others."""

import numpy as np
from torch import Tensor, nn

from dnc_ext.recipes.losses import nt_xent
from dnc_ext.recipes.paper import PaperRecipe
from dnc_ext.training.recipe import Batch, Settings, linear
from dnc_ext.training.student import Student

PROJECTED = 128
TEMPERATURE = 1.0


class SimCLR(PaperRecipe):
    learning_rate = 0.1

    def __init__(self, student: Student, settings: Settings, protocol: str = "paper") -> None:
        super().__init__(student, settings, protocol)
        width, rng = student.width(), settings.generator("head")
        self.projector = projector(width, self.protocol.simclr_hidden or width, rng)
        self.heads.append(self.projector).to(student.device)

    def pass_views(self) -> int:
        return 2 * self.settings.batch_size

    def loss(self, views: Tensor, batch: Batch) -> Tensor:
        return nt_xent(self.projector(self.student.features(views)), TEMPERATURE)


def projector(width: int, hidden: int, rng: np.random.Generator) -> nn.Module:
    return nn.Sequential(linear(width, hidden, rng), nn.ReLU(), linear(hidden, PROJECTED, rng))
