"""Teaches each image's neighbours to the model's output, and reads the model out."""

from dataclasses import replace

import torch
from torch import Tensor

from dnc_ext import distributed
from dnc_ext.data import ImageSet
from dnc_ext.devices import upload
from dnc_ext.errors import InputError
from dnc_ext.inference.encoder import Encoder
from dnc_ext.models import Description, ReadOut, backbone_of
from dnc_ext.recipes.learning_rates import ScaledRecipe, scaled_rate
from dnc_ext.recipes.losses import length_loss, neighbor_loss, neighbor_targets
from dnc_ext.recipes.neighbors.enlarged import describe_enlarged
from dnc_ext.recipes.neighbors.graph import nearest, with_self
from dnc_ext.recipes.neighbors.kept_share import keep_best_share
from dnc_ext.recipes.neighbors.options import NeighborsOptions
from dnc_ext.recipes.neighbors.plan import plan_for
from dnc_ext.recipes.neighbors.regression import fit_read_out
from dnc_ext.recipes.neighbors.teacher import are_unrelated, views_of
from dnc_ext.recipes.options import UnlabeledRecipe
from dnc_ext.training.augmentation import Augmentation
from dnc_ext.training.recipe import Batch, Settings
from dnc_ext.training.student import Student

STEPS = 100
RATE = 0.042  # for scales of size 1
NEAR_STEPS, NEAR_SHARE = 60, 0.2  # and of the rate: a model that knows the images has much to lose
FULL_RATE_IMAGES = 200  # fewer show too little of the domain to move the model far
TEMPERATURE = 0.1  # of the teacher


class Neighbors(ScaledRecipe, UnlabeledRecipe):
    augmentation = Augmentation(min_crop=0.8, jitter=0.1)
    batch_size = 32
    decay_share = 0.4
    options = NeighborsOptions

    def __init__(
        self,
        student: Student,
        settings: Settings,
        options: NeighborsOptions | None = None,
        images: ImageSet | None = None,
    ) -> None:
        """`images` are the student's, for a teacher that reads them at another size."""
        super().__init__(student, settings)
        self.given = options = options or NeighborsOptions()
        description = self._describe()
        views, other = views_of(description), images and self._other_description(images)
        self.plan = plan_for(views, views_of(other) if other else [])
        self.read_out = self._fit(description, teacher := self.plan.teacher(views))
        options.untrained_read_out = self.read_out
        if options.second and are_unrelated(views, self.plan.others):
            self.notes.append(
                "The teacher has nothing in common with the model. Are its features those of "
                "these images, in their order?"
            )

        found = self.plan.is_far or options.second is not None or bool(student.spec.visible)
        degree = settings.earlier.get("far", found if options.far is None else options.far)
        far = distributed.shared(degree > 0.5)  # another device's rounding could tip it
        self.findings.update(inner_weight=self.plan.inner_weight, far=float(far))
        if not settings.steps_given:
            most = settings.steps if far else NEAR_STEPS * options.trains_near
            steps = settings.earlier.get("steps", min(settings.steps, most))
            self.settings = replace(settings, steps=int(steps))
        self.learning_rate = scaled_rate(student.model, RATE if far else NEAR_SHARE * RATE)
        self.learning_rate *= min(1, len(student) / FULL_RATE_IMAGES)

        self.inputs["far"] = options.far
        if options.second and other:
            self.inputs["teacher"] = options.second.identity or other.output
        self.length = description.output.norm(dim=1).mean().item()
        partners = with_self(nearest(teacher, min(round(len(teacher) ** 0.5), len(teacher) - 1)))
        self.restore({"vectors": teacher, "partners": partners})
        trained = (weight for weight in student.model.parameters() if weight.requires_grad)
        self.source = {w: w.detach().clone() for w in trained} if options.labeled else {}

    @staticmethod
    def default_steps(images: int, batch_size: int) -> int:
        return min(images, STEPS)

    def draw(self, step: int) -> Batch:
        """Random images, and for each a partner from among itself and its neighbours."""
        rng, count = self.settings.generator("batch", step), self.settings.batch_size
        images, choices = self.partners.shape
        firsts = upload(rng.choice(images, count, False), self.student.device)
        ranks = upload(rng.integers(choices, size=count), self.student.device)
        index = torch.cat([firsts, self.partners[firsts, ranks]])
        return {"index": index, "targets": neighbor_targets(self.teacher[index], TEMPERATURE)}

    def pass_views(self) -> int:
        return 2 * self.settings.batch_size

    def loss(self, views: Tensor, batch: Batch) -> Tensor:
        features = self.student.features(views)
        return neighbor_loss(features, batch["targets"]) + length_loss(features, self.length)

    def finish(self) -> None:
        if not self.settings.steps:
            if self.given.labeled is not None:
                self.notes.append(
                    "The labeled images were not used: they choose how much of a training is "
                    "kept, and nothing trained. --steps asks for a training."
                )
            return
        if self.given.labeled is not None:
            choice = keep_best_share(self.student, self.source, self.given.labeled)
            self.findings.update(choice._asdict())
            self.notes.append(
                f"Kept {choice.kept:.0%} of the change to the weights. A labeled image is closer "
                f"to its own class than to another {choice.separation:.0%} of the time, and was "
                f"{choice.source_separation:.0%}."
            )
        description = self._describe()
        self.read_out = self._fit(description, self.plan.teacher(views_of(description)))

    def state(self) -> dict[str, Tensor]:
        return {"vectors": self.teacher, "partners": self.partners}

    def restore(self, state: dict[str, Tensor]) -> None:
        self.teacher = state["vectors"].to(self.student.device)
        self.partners = state["partners"].to(self.student.device)

    def _describe(self) -> Description:
        student = self.student
        encoder = Encoder(student.model, student.spec, student.precision, read_out=False)
        pixels = student.images.store.split(encoder.batch_size)
        return encoder.describe(pixels, len(student), self.settings.progress)

    def _other_description(self, images: ImageSet) -> Description | None:
        """That of a second teacher, or else the model's own of the enlarged images."""
        if second := self.given.second:
            return second.describe(images, self.student.device, self.settings.progress)
        try:
            return describe_enlarged(self.student, images, self.settings.progress)
        except InputError as error:
            self.notes.append(
                f"The teacher saw no enlarged images, since {str(error).rstrip('.')}."
            )
        return None

    def _fit(self, description: Description, teacher: Tensor) -> ReadOut:
        layers = backbone_of(self.student.model).inner_positions()
        return distributed.shared(
            fit_read_out(description, layers, self.plan.inner_weight, teacher)
        )
