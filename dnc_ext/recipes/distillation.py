"""Dynamic Distillation (Islam et al., 2021): classify the source, and on strong views of the
target, match what a moving average of the model says of weak ones."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from dnc_ext.ops.augment import FACTOR
from dnc_ext.recipes.average import MovingAverage
from dnc_ext.recipes.paper import tenths
from dnc_ext.recipes.source_domain import Source, SourceOptions, SourceRecipe
from dnc_ext.training.augmentation import Augmentation, turn_hue
from dnc_ext.training.recipe import Batch, Settings, cosine
from dnc_ext.training.student import Student

SOURCE_EPOCHS = 60
MILESTONES = (0.7, 0.9)
TEMPERATURE = 0.1
JITTER_PROBABILITY, HUE = 0.8, 0.1


class DistillationOptions(SourceOptions):
    def epoch(self, images: int) -> int:
        return len(self.images)


class DynamicDistillation(SourceRecipe):
    augmentation = Augmentation(min_crop=0.2, jitter=0.4, grey=0.2, blur=0.5)  # the strong one
    options = DistillationOptions
    batch_size = 32
    learning_rate = 0.01

    def __init__(self, student: Student, settings: Settings, source: Source) -> None:
        super().__init__(student, settings, source)
        self.classifier = self.source_classifier()
        self.teacher = MovingAverage(student.model)
        self.teacher_network = student.at_precision(self.teacher)
        self.teacher_classifier = MovingAverage(self.classifier)
        self.heads.extend([self.classifier, self.teacher, self.teacher_classifier])

    @staticmethod
    def default_steps(images: int, batch_size: int) -> int:
        return SOURCE_EPOCHS * max(1, images // batch_size)

    def schedule(self, step: int) -> float:
        return tenths(step / self.settings.steps, MILESTONES)

    def draw(self, step: int) -> Batch:
        settings, size = self.settings, self.student.spec.size
        index = settings.shuffled_batch(step, len(self.student))
        source = settings.shuffled_batch(step, len(self.source.images), "source")
        rng, count = settings.generator("views", step), len(index)
        weak = replace(settings.augmentation, jitter=0, grey=0, blur=0)
        strong = settings.augmentation.draw(rng, count, size)
        jittered = torch.from_numpy(rng.random(count) < JITTER_PROBABILITY)
        strong[:, FACTOR] = torch.where(jittered[:, None], strong[:, FACTOR], 1.0)
        return {
            "index": index.repeat(2),
            "draws": torch.cat([weak.draw(rng, count, size), strong]),
            "hue": torch.from_numpy(rng.uniform(-HUE, HUE, count).astype("float32")) * jittered,
            "source": source,
            "source_draws": weak.draw(rng, len(source), size),
            "labels": self.source.labels[source],
            "weight": torch.tensor(min(1.0, 1.5 * (1 - cosine(step / settings.steps)))),
        }

    def pass_views(self) -> int:
        return 2 * self.settings.batch_size

    def loss(self, views: Tensor, batch: Batch) -> Tensor:
        weak, strong = views.chunk(2)
        strong = turn_hue(strong, batch["hue"], self.student.images.affine)
        source = self.source_views(batch)
        taught = self.teacher_classifier(self.student.features(weak, self.teacher_network))
        logits = self.classifier(self.student.features(torch.cat([source, strong])))
        supervised = F.cross_entropy(logits[: len(source)], batch["labels"])
        distilled = F.cross_entropy(logits[len(source) :], (taught / TEMPERATURE).softmax(1))
        # The growing weight scales only the gradient, so that steps' losses can be compared.
        return supervised + torch.lerp(distilled.detach(), distilled, batch["weight"])

    def after_step(self, step: int) -> bool:
        self.teacher.follow()
        self.teacher_classifier.follow()
        return False
