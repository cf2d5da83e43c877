"""Meta-training as a recipe: each step is one episode of labeled images."""

from bisect import bisect_right
from dataclasses import asdict, dataclass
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
from dnc_ext.models import Preprocessing
from dnc_ext.models.maps import FeatureMaps
from dnc_ext.training.augmentation import Augmentation
from dnc_ext.training.recipe import Batch, Recipe, Settings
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
        @lru_cache(maxsize=1)
        def episodes(epoch: int) -> np.ndarray:
            rng, images = (
                np.random.default_rng([seed, epoch]),
                curriculum.shots + curriculum.queries,
            )
            return draw_epoch(labels.numpy(), curriculum.ways, images, rng)

        self.labels, self.curriculum, self._episodes = labels, curriculum, episodes
        self.ends = list(accumulate(len(episodes(epoch)) for epoch in range(curriculum.epochs)))

    def epoch(self, step: int) -> int:
        return bisect_right(self.ends, step)

    def episode(self, step: int) -> Tensor:
        """Positions (ways, shots + queries)."""
        epoch = self.epoch(step)
        return torch.from_numpy(self._episodes(epoch)[step - self.ends[epoch]])


class MapStudent(Student):
    """A backbone that trains, on augmented views."""

    def __init__(
        self,
        model: nn.Module,
        images: ImageSet,
        preprocessing: Preprocessing,
        precision: str,
        progress: bool,
    ) -> None:
        pixels = images.pixels(OVERSIZE * preprocessing.size, progress=progress)
        super().__init__(FeatureMaps(model), pixels, preprocessing, precision)

    def views(self, index: Tensor, draws: Tensor, fetched: Tensor | None = None) -> Tensor:
        return F.avg_pool2d(super().views(index, draws, fetched), OVERSIZE)

    def maps(self, views: Tensor) -> Tensor:
        return self.network(views)


class FrozenStudent(Student):
    """A backbone that does not train. Its maps are computed once, and so are not augmented."""

    def __init__(
        self,
        model: nn.Module,
        images: ImageSet,
        preprocessing: Preprocessing,
        precision: str,
        progress: bool,
    ) -> None:
        pixels = images.pixels(preprocessing.size, progress=progress)
        self._maps = embed_maps(model, images, size=preprocessing.size, progress=progress)
        super().__init__(FeatureMaps(model), pixels, preprocessing, precision)

    def views(self, index: Tensor, draws: Tensor, fetched: Tensor | None = None) -> Tensor:
        return self._maps[index]

    def maps(self, views: Tensor) -> Tensor:
        return views


class Episodic(Recipe):
    """The published training from scratch. It ends on the weights that validated best."""

    title = "Meta-training"
    augmentation = Augmentation(min_crop=0.08, jitter=0.4)
    live_statistics = True
    dropout = True  # also seeds TDM's noise
    learning_rate = 0.1

    def __init__(
        self,
        student: MapStudent | FrozenStudent,
        settings: Settings,
        head: Head,
        epochs: Epochs,
        validation: tuple[ImageSet, Episodes],
    ) -> None:
        super().__init__(student, settings)
        self.maps, self.head, self.epochs, self.validation = student.maps, head, epochs, validation
        self.curriculum = epochs.curriculum
        self.heads.append(head)
        self.best: dict[str, Tensor] = {}
        images, episodes = validation
        self.inputs = {
            "head": f"{type(head).__name__} {head.options}",
            **asdict(self.curriculum),
            "labels": epochs.labels,
            "validation images": images.pixels(self._size, progress=settings.progress),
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
        index = self.epochs.episode(step).flatten()
        rng, side = self.settings.generator("views", step), self.student.pixels.shape[1]
        return {"index": index, "draws": self.settings.augmentation.draw(rng, len(index), side)}

    def loss(self, views: Tensor, batch: Batch) -> Tensor:
        support, query = self._episode(views)
        ways = torch.arange(len(support), device=support.device)
        labels = ways.repeat_interleave(self.curriculum.queries)
        loss = F.cross_entropy(self.head(support, query), labels)
        return loss + self.head.auxiliary_loss(support)

    def after_step(self, step: int) -> bool:
        done = self.epochs.epoch(step + 1)
        due = done % self.curriculum.validate_every == 0 or done == self.curriculum.epochs
        # The loop names the step at which weights diverged, which a validation could not.
        if done > self.epochs.epoch(step) and due and self._finite():
            images, episodes = self.validation
            (score,) = evaluate_head(
                self.student.model,
                self.head,
                images,
                {"": episodes},
                size=self._size,
                progress=False,
            ).values()
            self.notes.append(f"Validation after epoch {done}: {score.mean:.2f}%")
            if score.mean > self.findings.get("validation", -1):
                self.findings.update(validation=score.mean, best_epoch=done)
                self.best = {name: tensor.detach().clone() for name, tensor in self._trained()}
        return False

    def finish(self) -> None:
        for name, tensor in self._trained():
            tensor.detach().copy_(self.best[name])

    def state(self) -> dict[str, Tensor]:
        return self.best

    def restore(self, state: dict[str, Tensor]) -> None:
        self.best = state

    @property
    def _size(self) -> int:
        return self.student.preprocessing.size

    def _episode(self, views: Tensor) -> tuple[Tensor, Tensor]:
        maps, shots = (
            self.maps(views).unflatten(0, (self.curriculum.ways, -1)),
            self.curriculum.shots,
        )
        return maps[:, :shots], maps[:, shots:].flatten(0, 1)

    def _trained(self) -> list[tuple[str, Tensor]]:
        both = nn.ModuleList([self.student.model, self.head])
        weights = [
            (name, weight) for name, weight in both.named_parameters() if weight.requires_grad
        ]
        return [*weights, *both.named_buffers()]

    def _finite(self) -> bool:
        return all(tensor.isfinite().all() for _, tensor in self._trained())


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
        batch = {name: self.student.upload(tensor) for name, tensor in self.draw(0).items()}
        logits = self.head(*self._episode(self.student.views(batch["index"], batch["draws"])))
        if self.head.gamma.requires_grad and (spread := logits.std(1).mean()) > 0:
            self.head.gamma.mul_(self.logit_spread / spread)
