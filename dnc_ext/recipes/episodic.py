"""`meta_train`: trains a head and its backbone, on one episode of labeled images in each step."""

from bisect import bisect_right
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from itertools import accumulate

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dnc_ext import distributed
from dnc_ext.data import Images, ImageSet, as_image_set
from dnc_ext.errors import InputError
from dnc_ext.fewshot import Episodes, Head, evaluate_head, sample_episodes
from dnc_ext.fewshot.episodes import draw_epoch
from dnc_ext.files import StrPath
from dnc_ext.inference import embed_maps
from dnc_ext.inference.embedding import map_shape
from dnc_ext.models import InputSpec, device_of, evaluating, record_input_spec, unwrapped
from dnc_ext.models.maps import FeatureMaps
from dnc_ext.progress import Progress
from dnc_ext.settings import POSITIVE, PRECISION, between
from dnc_ext.training.augmentation import Augmentation
from dnc_ext.training.loop import OnStep, Training, train
from dnc_ext.training.recipe import Batch, Recipe, Settings, changing
from dnc_ext.training.student import Student

OVERSIZE = 2  # views are cut from images this many times their size, so small crops stay sharp
RATE_DROP = 0.1
VALIDATION_WAYS, VALIDATION_QUERIES = 5, 16
VALIDATE_EVERY = 20  # epochs
MAX_COUNT = 100_000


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
    def begin(self) -> None:
        """Pretrained features have a scale of their own, far from the one that γ = 1 suits."""
        batch = self.draw(0)
        batch["draws"] = self.draws(self.settings.generator("views"), batch["index"])
        with evaluating(self.head), self.student.modes(live_statistics=False):
            logits = self.head(*self._episode(self.views(self.upload(batch))))
        if self.head.gamma.requires_grad and (spread := logits.std(1).mean()) > 0:
            self.head.gamma.mul_(self.logit_spread / spread)
        distributed.broadcast([self.head.gamma])


def meta_train(
    model: nn.Module,
    head: Head,
    images: Images,
    validation: Images,
    *,
    pretrained: bool = False,
    ways: int = 20,
    shots: int = 5,
    queries: int = 15,
    epochs: int = 800,
    stages: int = 2,
    validate_every: int = VALIDATE_EVERY,
    validation_episodes: int = 1000,
    learning_rate: float | None = None,
    size: int | None = None,
    seed: int = 0,
    precision: str = "auto",
    checkpoint: StrPath | None = None,
    progress: Progress = True,
    on_step: OnStep | None = None,
) -> Training:
    """Trains, in place, the head and whatever requires grad in `model`, on labeled `images`.

    Args:
        model: Gives feature maps (N, d, h, w), with d = `head.channels`.
        validation: Labeled images of other classes. The weights that did best on them are kept.
        pretrained: Take Adam at a low rate, and freeze BatchNorm's statistics.
        ways, shots, queries: An episode's classes, and the support and query images of each.
        epochs, stages: The rate falls tenfold after each stage. The defaults suit Conv-4.
        validate_every, validation_episodes: After how many epochs, and on how many episodes.
        learning_rate, size, seed, precision, checkpoint, progress, on_step: As in `conform`.

    Returns:
        What `conform` does. Its findings are the best `validation` accuracy and its `best_epoch`.

    Raises:
        InputError: A number is out of range, or there are too few classes or images for it.

    Example:
        >>> train, val, test = split_classes("birds")
        >>> meta_train(model, FRN(640), train, val, pretrained=True, ways=5, epochs=40)
    """
    PRECISION.require("precision", precision)
    images, validation = as_image_set(images), as_image_set(validation)
    curriculum = Curriculum(ways, shots, queries, epochs, stages, validate_every)
    check_curriculum(curriculum, head, images, seed, learning_rate)
    episodes = validation_episodes_of(validation, shots, validation_episodes)
    model = unwrapped(model)
    validation = validation.read_as(spec := images.input_spec(model, size))
    channels = map_shape(model, spec.size, images=len(validation))[0]
    if channels != head.channels:
        raise InputError(f"the head takes {head.channels} channels, but the model gives {channels}")
    if not any(weight.requires_grad for weight in (*model.parameters(), *head.parameters())):
        raise InputError("neither the model nor the head has anything to train")

    kind = PretrainedEpisodic if pretrained else Episodic
    drawn = Epochs(images.labeling.indices, curriculum, seed)
    settings = Settings(
        steps=drawn.ends[-1],
        batch_size=ways * (shots + queries),
        seed=seed,
        augmentation=kind.augmentation,
        learning_rate=learning_rate,
        progress=progress,
    )
    head.to(device_of(model))
    recipe = kind(model, images, spec, precision, settings, head, drawn, (validation, episodes))
    with evaluating(head):
        head.train()
        training = train("episodic", recipe, checkpoint=checkpoint, on_step=on_step)
    record_input_spec(model, spec)
    return training


def validation_episodes_of(images: ImageSet, shots: int, count: int) -> Episodes:
    labels, ways = images.labeling.indices, min(VALIDATION_WAYS, max(2, len(images.classes)))
    return sample_episodes(
        labels, images.classes, shots, ways=ways, queries=VALIDATION_QUERIES, episodes=count
    )


def check_curriculum(
    curriculum: Curriculum, head: Head, images: ImageSet, seed: int, learning_rate: float | None
) -> None:
    for name, value in vars(curriculum).items():
        least = {"ways": 2, "shots": head.least_shots}.get(name, 1)
        between(least, MAX_COUNT).require(name, value)
    POSITIVE.check("learning_rate", learning_rate)
    # What an evaluation would refuse: too few classes, or one that no episode could use.
    sizes = {name: getattr(curriculum, name) for name in ("shots", "ways", "queries")}
    sample_episodes(images.labeling.indices, images.classes, **sizes, episodes=2, seed=seed)
