"""Meta-training as a recipe: each step is one episode of labeled images."""

from bisect import bisect_right
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from itertools import accumulate

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dnc_ext.data import ImageSet
from dnc_ext.fewshot import Episodes, Head, evaluate_head
from dnc_ext.fewshot.epochs import draw_epoch
from dnc_ext.inference import embed_maps
from dnc_ext.models import InputSpec
from dnc_ext.models.maps import FeatureMaps
from dnc_ext.training.augmentation import Augmentation
from dnc_ext.training.recipe import Batch, Recipe, Settings, changing
from dnc_ext.training.student import Student

OVERSIZE = 2  # views are cut from images this many times their size, so small crops stay sharp
RATE_DROP = 0.1


@dataclass(frozen=True)
class Curriculum:
    ways: int
    shots: int
    queries: int
    epochs: int
    stages: int  # equal parts of the epochs, each at a tenth of the rate of the one before
    validate_every: int  # epochs


class Epochs:
    """Every step's episode. An epoch follows from the seed and its number, so it can be redrawn."""

    def __init__(self, labels: Tensor, curriculum: Curriculum, seed: int) -> None:
        images = curriculum.shots + curriculum.queries

        @lru_cache(maxsize=1)
        def episodes(epoch: int) -> np.ndarray:
            rng = np.random.default_rng([seed, epoch])
            return draw_epoch(labels.numpy(), curriculum.ways, images, rng)

        self.labels, self.curriculum, self._episodes = labels, curriculum, episodes
        self.ends = list(accumulate(len(episodes(epoch)) for epoch in range(curriculum.epochs)))

    def epoch(self, step: int) -> int:
        return bisect_right(self.ends, step)

    def episode(self, step: int) -> Tensor:
        """Positions (ways, shots + queries)."""
        epoch = self.epoch(step)
        return torch.from_numpy(self._episodes(epoch)[step - self.ends[epoch]])


class Episodic(Recipe):
    """The published training from scratch. It ends on the weights that validated best.

    A backbone that does not train has its maps computed once, and so without augmentation.
    """

    title = "Meta-training"
    augmentation = Augmentation(min_crop=0.08, jitter=0.4)
    live_statistics = True
    dropout = True  # also seeds TDM's noise
    learning_rate = 0.1

    def __init__(
        self,
        model: nn.Module,
        images: ImageSet,
        spec: InputSpec,
        precision: str,
        settings: Settings,
        head: Head,
        epochs: Epochs,
        validation: tuple[ImageSet, Episodes],
    ) -> None:
        trains, shown = any(p.requires_grad for p in model.parameters()), settings.progress
        pixels = images.store(replace(spec, size=spec.size * OVERSIZE**trains), progress=shown)
        super().__init__(Student(FeatureMaps(model), pixels, spec, precision), settings)
        self.maps = None if trains else embed_maps(model, images, size=spec.size, progress=shown)
        self.head, self.epochs, self.validation = head, epochs, validation
        self.curriculum, (images, episodes) = epochs.curriculum, validation
        self.heads.append(head)
        self.inputs = {
            "head": f"{type(head).__name__} {head.options}",
            **asdict(self.curriculum),
            "labels": epochs.labels,
            "validation images": images.store(spec, progress=shown),
            "validation episodes": torch.cat([episodes.support, episodes.query], 2),
        }

    def optimizer(self, parameters: list[nn.Parameter], rate: Tensor) -> torch.optim.Optimizer:
        return torch.optim.SGD(
            parameters, rate, momentum=0.9, nesterov=True, weight_decay=5e-4, fused=True
        )

    def schedule(self, step: int) -> float:
        stage = self.epochs.epoch(step) * self.curriculum.stages // self.curriculum.epochs
        return RATE_DROP**stage

    def draw(self, step: int) -> Batch:
        return {"index": self.epochs.episode(step).flatten()}

    def views(self, batch: Batch) -> Tensor:
        if self.maps is not None:
            return self.maps[batch["index"]]
        return F.avg_pool2d(super().views(batch), OVERSIZE)

    def loss(self, views: Tensor, batch: Batch) -> Tensor:
        support, query = self._episode(views)
        ways = torch.arange(len(support), device=support.device)
        labels = ways.repeat_interleave(self.curriculum.queries)
        loss = F.cross_entropy(self.head(support, query), labels)
        return loss + self.head.auxiliary_loss(support)

    def after_step(self, step: int) -> bool:
        done = self.epochs.epoch(step + 1)
        due = done % self.curriculum.validate_every == 0 or done == self.curriculum.epochs
        if done == self.epochs.epoch(step) or not due:
            return False
        # The loop names the step at which weights diverged, which a validation could not.
        if all(tensor.isfinite().all() for tensor in self.trained().values()):
            (images, episodes), model = self.validation, self.student.model
            size = self.student.spec.size
            scores = evaluate_head(
                model, self.head, images, {"": episodes}, size=size, progress=False
            )
            self.notes.append(f"Validation after epoch {done}: {scores[''].mean:.2f}%")
            if scores[""].mean > self.findings.get("validation", -1):
                self.findings.update(validation=scores[""].mean, best_epoch=done)
                self.keep()
        return False

    def trained(self) -> dict[str, Tensor]:
        return changing(nn.ModuleList([self.student.model, self.head]))

    def _episode(self, views: Tensor) -> tuple[Tensor, Tensor]:
        maps = self.student.network(views) if self.maps is None else views
        maps, shots = maps.unflatten(0, (self.curriculum.ways, -1)), self.curriculum.shots
        return maps[:, :shots], maps[:, shots:].flatten(0, 1)


class PretrainedEpisodic(Episodic):
    """Gentler, to keep what the backbone knows: Adam, and BatchNorm's statistics frozen."""

    live_statistics = False
    learning_rate = 1e-3
    logit_spread = 2.0

    def optimizer(self, parameters: list[nn.Parameter], rate: Tensor) -> torch.optim.Optimizer:
        return torch.optim.Adam(parameters, rate, fused=True)

    @torch.no_grad()
    def set_temperature(self) -> None:
        """Pretrained features have a scale of their own, far from the one that γ = 1 suits."""
        batch = self.draw(0)
        batch["draws"] = self.draws(self.settings.generator("views"), batch["index"])
        logits = self.head(*self._episode(self.views(self.upload(batch))))
        if self.head.gamma.requires_grad and (spread := logits.std(1).mean()) > 0:
            self.head.gamma.mul_(self.logit_spread / spread)
