"""What the recipes share that also train on labeled images of the model's own domain."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dnc_ext.data import Images, ImageSet, as_image_set
from dnc_ext.errors import InputError, in_context
from dnc_ext.models import InputSpec
from dnc_ext.progress import Progress
from dnc_ext.recipes.options import Options, UnlabeledRecipe
from dnc_ext.training.recipe import Batch, Settings
from dnc_ext.training.student import Student, Views

FIT_ITERATIONS = 200


@dataclass(frozen=True)
class Source:
    images: Views
    labels: Tensor  # (N,) on the CPU
    classes: int
    classifier: nn.Linear | None = None  # the user's, on the model's features


@dataclass
class SourceOptions(Options):
    source: Images | None = None
    source_classifier: nn.Linear | None = None

    def __post_init__(self) -> None:
        if self.source is None:
            raise InputError("the recipe needs source=: labeled images of the model's own domain")
        self.images, given = as_image_set(self.source), self.source_classifier
        with in_context("cannot use the source: "):
            self.labels = self.images.labeling.indices
            if len(self.labels.unique()) < 2:
                raise InputError("the images are all of one class")
        classes = len(self.images.classes)
        if given is not None and not (
            isinstance(given, nn.Linear) and given.out_features == classes
        ):
            raise InputError(
                f"source_classifier must be an nn.Linear to the source's {classes} classes"
            )

    def other_images(self, model: nn.Module, spec: InputSpec) -> list[tuple[ImageSet, InputSpec]]:
        theirs = self.images.input_spec(model, spec.size)  # which keeps its own range
        if theirs.channels != spec.channels:
            raise InputError("a recipe with a source takes three bands, as in --bands 4,3,2")
        self.images.require_room(theirs, "give --source-per-class, or a smaller --size")
        return [(self.images, theirs)]

    def arguments(self, student: Student, images: ImageSet, progress: Progress) -> tuple[Any, ...]:
        ((source, theirs),) = self.other_images(student.model, student.spec)
        views = Views(source.store(theirs), student.spec, student.device, student.dtype)
        return (Source(views, self.labels, len(source.classes), self.source_classifier),)


class SourceRecipe(UnlabeledRecipe):
    live_statistics = True
    options = SourceOptions

    def __init__(self, student: Student, settings: Settings, source: Source) -> None:
        super().__init__(student, settings)
        self.source, self.image_sets["source"] = source, source.images
        given = nn.Identity() if source.classifier is None else source.classifier
        self.inputs = {
            "source images": source.images.store,
            "source labels": source.labels,
            "source classifier": list(given.parameters()),
        }

    def source_views(self, batch: Batch) -> Tensor:
        fetched = batch.get("source_pixels")
        return self.source.images.augmented(batch["source"], batch["source_draws"], fetched)

    def source_classifier(self) -> nn.Linear:
        """A copy of the user's, or else one that is fitted to the model as it stands."""
        given, classes, width = self.source.classifier, self.source.classes, self.student.width()
        if given is None:
            self.notes.append(f"Fitted a linear classifier to the {classes:,} source classes.")
            features = self.student.embed(self.settings.progress, self.source.images)
            return fit_classifier(features, self.source.labels.to(features.device), classes)
        if given.in_features != width:
            raise InputError(
                f"source_classifier takes {given.in_features} features, but the model gives {width}"
            )
        return copy.deepcopy(given).to(self.student.device, torch.float32).requires_grad_()


@torch.enable_grad()
def fit_classifier(features: Tensor, labels: Tensor, classes: int) -> nn.Linear:
    """Logistic regression with C = 1, by L-BFGS on the features' device.

    scikit-learn's would fit a source such as ImageNet, with its 1,000 classes, on the CPU.
    """
    centre = features.mean(0)
    centred = features - centre  # the same optimum, in far fewer iterations
    layer = nn.Linear(len(centre), classes, device="meta").to_empty(device=features.device)
    parameters = [nn.init.zeros_(parameter) for parameter in layer.parameters()]
    optimizer = torch.optim.LBFGS(
        parameters, max_iter=FIT_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimizer.zero_grad()
        penalty = layer.weight.square().sum() / (2 * len(labels))
        (loss := F.cross_entropy(layer(centred), labels) + penalty).backward()
        return loss.detach()

    optimizer.step(objective)
    optimizer.zero_grad()
    layer.bias.detach().sub_(layer.weight.detach() @ centre)
    return layer
