"""BYOL: from one view, predict what a moving average of the model makes of the other."""

import numpy as np
import torch
from torch import Tensor, nn

from dnc_ext.recipes.average import MovingAverage
from dnc_ext.recipes.losses import byol_loss
from dnc_ext.recipes.paper import PaperRecipe
from dnc_ext.training.recipe import Batch, Settings, linear
from dnc_ext.training.student import Student

HIDDEN, PROJECTED = 4096, 256


class BYOL(PaperRecipe):
    def __init__(self, student: Student, settings: Settings, protocol: str = "paper") -> None:
        super().__init__(student, settings, protocol)
        self.learning_rate = self.protocol.byol_rate
        rng = settings.generator("head")
        self.projector = _head(student.width(), rng).to(student.device)
        self.predictor = _head(PROJECTED, rng).to(student.device)
        self.target = MovingAverage(student.model)
        self.target_network = student.at_precision(self.target)
        self.target_projector = MovingAverage(self.projector)
        self.heads.extend([self.projector, self.predictor, self.target, self.target_projector])

    def optimizer(self, parameters: list[nn.Parameter], rate: Tensor) -> torch.optim.Optimizer:
        return torch.optim.Adam(parameters, rate, fused=True, capturable=rate.is_cuda)

    def loss(self, views: Tensor, batch: Batch) -> Tensor:
        features, halves = self.student.features, views.chunk(2)  # each has its own statistics
        targets = [self.target_projector(features(half, self.target_network)) for half in halves]
        predictions = [self.predictor(self.projector(features(half))) for half in halves]
        return byol_loss(predictions[0], targets[1]) + byol_loss(predictions[1], targets[0])

    def after_step(self, step: int) -> bool:
        self.target.follow()
        self.target_projector.follow()
        return False


def _head(inputs: int, rng: np.random.Generator) -> nn.Module:
    first, last = linear(inputs, HIDDEN, rng), linear(HIDDEN, PROJECTED, rng)
    return nn.Sequential(first, nn.BatchNorm1d(HIDDEN), nn.ReLU(), last)
