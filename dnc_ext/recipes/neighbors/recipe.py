"""The default recipe: finds each image's neighbours, and teaches them to the model's output."""

from dataclasses import asdict, replace

import torch
from torch import Tensor, nn

from dnc_ext import distributed
from dnc_ext.devices import upload
from dnc_ext.recipes.losses import length_loss, neighbor_loss, neighbor_targets
from dnc_ext.recipes.neighbors.anchors import Anchors
from dnc_ext.recipes.neighbors.bands import with_false_colours
from dnc_ext.recipes.neighbors.describe import Description, describe
from dnc_ext.recipes.neighbors.graph import distinct
from dnc_ext.recipes.neighbors.guard import STOP_MARGIN, Guard
from dnc_ext.recipes.neighbors.judge import judge
from dnc_ext.recipes.neighbors.rates import scaled_adam, typical_scale
from dnc_ext.recipes.neighbors.teacher import Teacher, build_teacher
from dnc_ext.training.augmentation import Augmentation
from dnc_ext.training.recipe import Batch, Recipe, Settings
from dnc_ext.training.student import Student

NEAR_STEPS, FAR_STEPS = 60, 300
NEAR_RATE, FAR_RATE = 0.003, 0.042  # for scales of size 1
ANCHOR_WEIGHT = 1.25  # when far = 1
WARM_UP_STEPS, DECAY_SHARE = 10, 0.4
REVIEWS = (0.25, 0.55)  # the shares of the steps after which the guard and the teacher look again
LEAST_STEPS_TO_REVIEW = 40


class Neighbors(Recipe):
    augmentation = Augmentation(min_crop=0.8, jitter=0.1)
    batch_size = 32
    max_images = 4096  # the search takes time in proportion to the square of this

    def __init__(self, student: Student, settings: Settings) -> None:
        def look(view: str) -> Description:
            return describe(student, view, settings.progress)

        upright, mirrored = look("upright"), look("mirrored")
        rows = distinct(upright.outer(), mirrored.outer())
        originals = upright.subset(rows), mirrored.subset(rows)
        found = asdict(judge(*originals))
        found |= {} if settings.far is None else {"far": float(settings.far)}
        # Rank 0's, and that of the run that resumes: another device's rounding can move it.
        found = distributed.shared({key: settings.earlier.get(key, found[key]) for key in found})
        self.far = found["far"]
        if not settings.steps_given:
            steps = round(NEAR_STEPS + (FAR_STEPS - NEAR_STEPS) * self.far)
            settings = replace(settings, steps=min(steps, settings.steps))
        super().__init__(student, settings)
        self.findings.update(found)
        self.learning_rate = NEAR_RATE + (FAR_RATE - NEAR_RATE) * self.far
        self.learning_rate *= typical_scale(student.model)
        self.length = upright.output.norm(dim=1).mean().item()
        self.guard = Guard(student, rows, *originals, found["stability"])
        # Near the source, the weights move too little to forget.
        self.anchors = Anchors(student, settings, upright.output) if self.far else None
        flip, rotate = settings.augmentation.flip, settings.augmentation.rotate
        description = upright.averaged_with(mirrored) if flip else upright
        if rotate or (flip and self.far > 0.5):  # more views steady a noisy description
            others = look("upside down").averaged_with(look("turned")) if flip else look("turned")
            description = description.averaged_with(others)
        description = with_false_colours(student, description, settings.progress)
        self.teacher = build_teacher(description, self.far)

    @staticmethod
    def default_steps(images: int, batch_size: int) -> int:
        """The most; a nearer domain takes fewer."""
        return min(images, FAR_STEPS)

    def optimizer(self, parameters: list[nn.Parameter], rate: Tensor) -> torch.optim.Optimizer:
        return scaled_adam(self.student.model, parameters, rate)

    def schedule(self, step: int) -> float:
        left = 1 - step / self.settings.steps
        return min(1, (step + 1) / WARM_UP_STEPS) * min(1, left / DECAY_SHARE)

    def draw(self, step: int) -> Batch:
        rng, count = self.settings.generator("batch", step), self.settings.batch_size
        images, choices = self.teacher.partners.shape
        firsts = upload(rng.choice(images, count, replace=False), self.student.device)
        ranks = upload(rng.integers(choices, size=count), self.student.device)
        index = torch.cat([firsts, self.teacher.partners[firsts, ranks]])
        batch = {"index": index, "targets": neighbor_targets(self.teacher.vectors[index])}
        return batch | {"anchors": self.anchors.draw(step)} if self.anchors else batch

    def pass_views(self) -> int:
        return 2 * self.settings.batch_size + (self.anchors.count if self.anchors else 0)

    def loss(self, views: Tensor, batch: Batch) -> Tensor:
        if not self.anchors:
            return self._image_loss(self.student.features(views), batch)
        features = self.student.features(torch.cat([views, self.anchors.views(batch["anchors"])]))
        drift = self.anchors.loss(features[len(views) :], batch["anchors"])
        # The drift starts at 0 and can only grow, so it steers but stays out of the recorded loss.
        steering = ANCHOR_WEIGHT * self.far * (drift - drift.detach())
        return self._image_loss(features[: len(views)], batch) + steering

    def _image_loss(self, features: Tensor, batch: Batch) -> Tensor:
        return neighbor_loss(features, batch["targets"]) + length_loss(features, self.length)

    def after_step(self, step: int) -> bool:
        steps, taken = self.settings.steps, step + 1
        if steps < LEAST_STEPS_TO_REVIEW or taken not in (round(r * steps) for r in REVIEWS):
            return False
        if self.guard.active and self.guard.agreement() < self.guard.floor - STOP_MARGIN:
            self.notes.append(
                f"Stopped after {taken} of {steps} steps: the model was losing the source model's "
                "surest neighbours."
            )
            return True
        if self.far > 0.5:
            # Each review takes another view, which averages them at no cost.
            mirrored = self.settings.augmentation.flip and taken < steps / 2
            description = describe(self.student, "mirrored" if mirrored else "upright")
            if description.output.isfinite().all():  # if not, the loop reports the loss
                self.teacher = build_teacher(description, self.far, self.teacher)
        return False

    def finish(self) -> None:
        if not self.guard.active:
            self.notes.append("There were too few images to check that adaptation did no harm.")
            return
        share, agreement = self.guard.step_back()
        self.findings.update(agreement=agreement, floor=self.guard.floor, kept=share)
        if share < 1:
            self.notes.append(
                f"Kept {share:.0%} of the change to the weights: with more, under "
                f"{self.guard.floor:.0%} of the source model's surest neighbours stayed close."
            )

    def state(self) -> dict[str, Tensor]:
        return dict(vars(self.teacher))

    def restore(self, state: dict[str, Tensor]) -> None:
        self.teacher = Teacher(**state)
