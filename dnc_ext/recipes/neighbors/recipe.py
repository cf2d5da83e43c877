"""The default recipe: finds each image's neighbours, and teaches them to the model's output."""

from dataclasses import asdict, replace

import torch
from torch import Tensor

from dnc_ext import distributed
from dnc_ext.devices import upload
from dnc_ext.errors import InputError
from dnc_ext.inference.feature_rows import require_finite
from dnc_ext.recipes.learning_rates import ScaledRecipe, typical_scale
from dnc_ext.recipes.losses import length_loss, neighbor_loss, neighbor_targets
from dnc_ext.recipes.neighbors.advice import Advice
from dnc_ext.recipes.neighbors.anchors import BATCH_SHARE, MOST_COLLAGES, Anchors
from dnc_ext.recipes.neighbors.bands import BANDS_FAR, with_false_colours
from dnc_ext.recipes.neighbors.describe import (
    Description,
    centred,
    describe,
    enlarged,
    enlarged_side,
)
from dnc_ext.recipes.neighbors.graph import distinct
from dnc_ext.recipes.neighbors.guard import STOP_MARGIN, Guard, are_close, sure_pairs
from dnc_ext.recipes.neighbors.judge import judge
from dnc_ext.recipes.neighbors.teacher import Teacher, first_teacher, next_teacher, outer
from dnc_ext.training.augmentation import Augmentation
from dnc_ext.training.recipe import Batch, Settings
from dnc_ext.training.student import Student

NEAR_STEPS, FAR_STEPS = 60, 300
NEAR_RATE, FAR_RATE = 0.006, 0.042  # for scales of size 1
FULL_RATE_IMAGES = 200  # fewer show too little of the domain to move the model far
ANCHOR_WEIGHT = 1.25  # when far = 1
NEAR_TEMPERATURE, FAR_TEMPERATURE = 0.2, 0.1  # of the teacher: sharp targets erase more
REVIEW = 0.4  # the share of the steps after which the guard and the teacher look again
LEAST_STEPS_TO_REVIEW = 40
SURE_SKEW = 0.5
IMAGES_PER_STEP = 3  # past the usual bank: without more steps, more images gain nothing
LEAST_SECONDED = 0.25  # of the surest pairs; chance is about 0.03
TIE = 1e-5  # in cosine: a teacher may give a whole class one vector
TRAINING_PASSES = 2.5  # what a view costs in a step, in forward passes


class Neighbors(ScaledRecipe):
    augmentation = Augmentation(min_crop=0.8, jitter=0.1)
    batch_size = 32
    decay_share = 0.4
    max_images = 4096  # the search takes time in proportion to the square of this

    def __init__(self, student: Student, settings: Settings, advice: Advice | None = None) -> None:
        def look(view: str) -> Description:
            return describe(student, view, settings.progress)

        self.advice = advice = advice or Advice()
        upright, mirrored = look("upright"), look("mirrored")
        require_finite(upright.output + mirrored.output)
        rows = distinct(upright.outer(), mirrored.outer())
        flip, rotate = settings.augmentation.flip, settings.augmentation.rotate
        own = upright.averaged_with(mirrored) if flip else upright
        try:
            larger, notes = enlarged(student, settings.progress), []
        except InputError as error:
            cause = str(error).rstrip(".")
            larger, notes = [], [f"The teacher saw no enlarged images, since {cause}."]
        found = asdict(judge(upright, mirrored, [own, *larger], rows))
        found["judged"] = found["far"]  # whatever the bands or the user make of it
        found["far"] = max(found["far"], BANDS_FAR if student.spec.visible else 0)
        found |= {} if settings.far is None else {"far": float(settings.far)}
        # Rank 0's, and that of the run that resumes: another device's rounding can move it.
        found = distributed.shared({key: settings.earlier.get(key, found[key]) for key in found})
        self.far = found["far"]
        self.temperature = NEAR_TEMPERATURE + (FAR_TEMPERATURE - NEAR_TEMPERATURE) * self.far
        # An outside model has news even of a near domain.
        self.effort = 1.0 if advice.features else self.far
        if not settings.steps_given:
            steps = NEAR_STEPS + (max(FAR_STEPS, settings.steps) - NEAR_STEPS) * self.effort
            settings = replace(settings, steps=min(round(steps), settings.steps))
        super().__init__(student, settings)
        self.findings.update(found)
        self.notes += notes
        self.inputs["teacher"] = advice.teacher
        self.learning_rate = NEAR_RATE + (FAR_RATE - NEAR_RATE) * self.effort
        self.learning_rate *= typical_scale(student.model) * min(1, len(student) / FULL_RATE_IMAGES)
        self.length = upright.output.norm(dim=1).mean().item()
        pairs = rows[sure_pairs(*(centred(view.output[rows]) for view in (upright, mirrored)))]
        # Near the source, the weights move too little to forget.
        self.anchors = Anchors(student, settings, upright.output) if self.effort else None
        del upright, mirrored
        if rotate:
            own = own.averaged_with(look("turned"))
        own = with_false_colours(student, own, rotate or flip, settings.progress)
        self._adopt(first_teacher([own, *larger], self.far, advice.features, rows))
        # A checkpoint brings its own teacher, and version 0.1's knew of no skew.
        skew = settings.earlier.get("skew", 0.0) if settings.earlier else self.teacher.skew
        self.skew = self.findings["skew"] = distributed.shared(skew)
        if self.skew > SURE_SKEW:
            self.notes.append("Some kinds of image seem rare, so they were drawn more often.")
        if larger:  # a pair that the model itself parts, when it looks closer, was not sure
            pairs = pairs[_close(outer([own, *larger]), pairs)]
        if student.spec.visible:  # the added bands may tell a pair apart
            pairs = pairs[_close(self.teacher.vectors, pairs)]
        self.guard = Guard(student, self._seconded(pairs), found["stability"], found["judged"])

    def _seconded(self, pairs: Tensor) -> Tensor:
        """Those that any outside model holds close too: it is there to overrule the others."""
        if not (self.advice.features and len(pairs)):
            return pairs
        close = _close(centred(self.advice.features[0]), pairs)
        if (share := close.float().mean().item()) >= LEAST_SECONDED:
            return pairs[close]
        self.notes.append(
            f"The teacher agrees with only {share:.0%} of the model's surest neighbours. Are its "
            "features those of these images, in their order?"
        )
        return pairs

    def _adopt(self, teacher: Teacher) -> None:
        self.teacher, self.chances = teacher, None  # on the host, so that no draw waits for a GPU
        if teacher.weights is not None:
            weights = teacher.weights.cpu().numpy().astype(float)
            self.chances = weights / weights.sum()

    @staticmethod
    def default_steps(images: int, batch_size: int) -> int:
        """The most; a nearer domain takes fewer."""
        return min(images, FAR_STEPS + max(0, images - Neighbors.max_images) // IMAGES_PER_STEP)

    @staticmethod
    def work(images: int, steps: int, batch_size: int, size: int) -> float:
        """The most that a training asks of the model, in forward passes of one image."""
        described = images * (3 + (enlarged_side(size) / size) ** 2) + MOST_COLLAGES
        return described + steps * batch_size * (2 + BATCH_SHARE) * TRAINING_PASSES

    def draw(self, step: int) -> Batch:
        rng, count = self.settings.generator("batch", step), self.settings.batch_size
        images, choices = self.teacher.partners.shape
        firsts = upload(rng.choice(images, count, False, self.chances), self.student.device)
        ranks = upload(rng.integers(choices, size=count), self.student.device)
        index = torch.cat([firsts, self.teacher.partners[firsts, ranks]])
        targets = neighbor_targets(self.teacher.vectors[index], self.temperature)
        batch = {"index": index, "targets": targets}
        return batch | {"anchors": self.anchors.draw(step)} if self.anchors else batch

    def pass_views(self) -> int:
        return 2 * self.settings.batch_size + (self.anchors.count if self.anchors else 0)

    def loss(self, views: Tensor, batch: Batch) -> Tensor:
        if not self.anchors:
            return self._image_loss(self.student.features(views), batch)
        features = self.student.features(torch.cat([views, self.anchors.views(batch["anchors"])]))
        drift = self.anchors.loss(features[len(views) :], batch["anchors"])
        # The drift starts at 0 and can only grow, so it steers but stays out of the recorded loss.
        steering = ANCHOR_WEIGHT * self.effort * (drift - drift.detach())
        return self._image_loss(features[: len(views)], batch) + steering

    def _image_loss(self, features: Tensor, batch: Batch) -> Tensor:
        return neighbor_loss(features, batch["targets"]) + length_loss(features, self.length)

    def after_step(self, step: int) -> bool:
        steps, taken = self.settings.steps, step + 1
        if steps < LEAST_STEPS_TO_REVIEW or taken != round(REVIEW * steps):
            return False
        watching = self.guard.active and self.advice.support is None
        if watching and self.guard.agreement() < self.guard.floor - STOP_MARGIN:
            self.notes.append(
                f"Stopped after {taken} of {steps} steps: the model was losing the source model's "
                "surest neighbours."
            )
            return True
        # The inner layers lead the teacher, and have learnt since; if skewed, also its errors.
        if self.far > 0.5 and self.skew <= SURE_SKEW:
            view = "mirrored" if self.settings.augmentation.flip else "upright"
            description = describe(self.student, view)
            if description.output.isfinite().all():  # if not, the loop reports the loss
                self._adopt(next_teacher(self.teacher, description, self.far))
        return False

    def finish(self) -> None:
        if (support := self.advice.support) is not None:
            pixels = support.store(self.student.spec, progress=False)
            share, after, before = self.guard.follow(pixels, support.labeling.indices)
            self.findings.update(kept=share, separation=after, source_separation=before)
            self.notes.append(
                f"Kept {share:.0%} of the change to the weights. A labeled image is closer to its "
                f"own class than to another {after:.0%} of the time, and was {before:.0%}."
            )
            return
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
        return {name: value for name, value in vars(self.teacher).items() if torch.is_tensor(value)}

    def restore(self, state: dict[str, Tensor]) -> None:
        self._adopt(Teacher(state["vectors"], state["partners"], state.get("weights")))


def _close(vectors: Tensor, pairs: Tensor) -> Tensor:
    """(pairs,): whether these unit rows hold each pair close, among the paired images."""
    images, places = pairs.unique(return_inverse=True)
    return are_close(vectors[images], places, TIE)
