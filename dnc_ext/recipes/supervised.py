"""The paper's source training: cross-entropy on labeled images, from random weights."""

import torch.nn.functional as F
from torch import Tensor, nn

from dnc_ext.recipes.paper import PaperRecipe, tenths
from dnc_ext.training.recipe import Batch, Recipe, Settings, linear
from dnc_ext.training.student import Student


class Supervised(Recipe):
    augmentation = PaperRecipe.augmentation
    title = "Pretraining"
    live_statistics = True
    learning_rate = 0.1

    def __init__(self, student: Student, settings: Settings, labels: Tensor, classes: int) -> None:
        super().__init__(student, settings)
        self.labels = self.inputs["labels"] = labels
        self.classifier = linear(student.width(), classes, settings.generator("classifier"))
        nn.init.zeros_(self.classifier.bias)
        self.heads.append(self.classifier.to(student.device))

    def schedule(self, step: int) -> float:
        return tenths(step / self.settings.steps)

    def draw(self, step: int) -> Batch:
        index = self.settings.shuffled_batch(step, len(self.student))
        return {"index": index, "labels": self.labels[index]}

    def loss(self, views: Tensor, batch: Batch) -> Tensor:
        return F.cross_entropy(self.classifier(self.student.features(views)), batch["labels"])
