"""Holds the model's features on pictures of no domain, so that it forgets less of other domains."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from dnc_ext.devices import upload
from dnc_ext.progress import counting
from dnc_ext.recipes.neighbors.bands import colours_of, shown_of
from dnc_ext.recipes.neighbors.collage import collages
from dnc_ext.training.recipe import Settings
from dnc_ext.training.student import Student

MOST_COLLAGES = 2048
LARGEST_SIDE = 128  # larger views are enlarged from this, which bounds the time and the memory
NEAR_SHARE = 0.4  # of the collages: those most like the images would hold back the adaptation
NEAR_IMAGES, NEAR_RANK = 400, 3
BATCH_SHARE = 3 / 8  # anchors in a step, for each of its images
VARIANCE_FLOOR = 0.05  # of the mean variance


class Anchors:
    """Built on the source weights, from the images' features (N, d)."""

    def __init__(self, student: Student, settings: Settings, features: Tensor) -> None:
        self.student, self.settings = student, settings
        self.count = math.ceil(BATCH_SHARE * settings.batch_size)
        total = min(math.ceil(self.count * settings.steps / (1 - NEAR_SHARE)), MOST_COLLAGES)
        rng, side = settings.generator("collages"), min(student.spec.size, LARGEST_SIDE)
        self.pixels = features.new_empty((total, side, side, 3), dtype=torch.uint8)
        self.colours = upload(colours_of(student.spec), student.device)
        self.affine = student.images.affine * upload(shown_of(student.spec), student.device)
        parts = []
        passes = torch.arange(total, device=student.device).split(student.images.pass_size)
        with torch.no_grad():
            for index in counting("Anchoring", passes, total, settings.progress):
                self.pixels[index] = upload(collages(rng, side, len(index)), student.device)
                parts.append(student.features(self.views(index)))
        self.targets = torch.cat(parts)

        own = F.normalize(features[:: math.ceil(len(features) / NEAR_IMAGES)])
        likeness = (F.normalize(self.targets) @ own.T).topk(min(NEAR_RANK, len(own))).values.mean(1)
        self.kept = likeness.argsort(stable=True)[: math.ceil((1 - NEAR_SHARE) * total)]
        # Quiet channels count as much as loud ones: another domain may need them.
        variance = self.targets[self.kept].var(0, correction=0)
        weights = 1 / (variance + VARIANCE_FLOOR * variance.mean()).clamp_min(1e-12)
        self.weights = weights / (weights * variance).sum().clamp_min(1e-12) * variance.any()

    def draw(self, step: int) -> Tensor:
        chosen = self.settings.generator("anchors", step).integers(len(self.kept), size=self.count)
        return self.kept[upload(chosen, self.student.device)]

    def views(self, index: Tensor) -> Tensor:
        student, (scale, shift) = self.student, self.affine
        levels = (self.pixels[index] / 255)[..., self.colours]
        views = torch.addcmul(shift, levels, scale).permute(0, 3, 1, 2)
        if student.spec.size > LARGEST_SIDE:
            views = F.interpolate(views, student.spec.size, mode="bilinear")
        return views.to(student.dtype)

    def loss(self, features: Tensor, index: Tensor) -> Tensor:
        """0 for the source model, and 1 for a model that gives every anchor their mean."""
        return ((features - self.targets[index]).square() * self.weights).sum(1).mean()
