"""What the recipes share that also train on labeled images of the model's own domain."""

import copy
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dnc_ext.errors import InputError
from dnc_ext.training.recipe import Batch, Recipe, Settings
from dnc_ext.training.student import Student, Views

FIT_ITERATIONS = 200


@dataclass(frozen=True)
class Source:
    images: Views
    labels: Tensor  # (N,) on the CPU
    classes: int
    classifier: nn.Linear | None = None  # the user's, on the model's features


class SourceRecipe(Recipe):
    live_statistics = True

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
