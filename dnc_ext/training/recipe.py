"""What the training loop asks of a recipe."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from dnc_ext import devices, distributed
from dnc_ext.models import ReadOut
from dnc_ext.progress import Progress
from dnc_ext.training.augmentation import Augmentation
from dnc_ext.training.student import Student

EPOCHS = 1000

Batch = dict[str, Tensor]


@dataclass(frozen=True)
class Settings:
    steps: int
    batch_size: int  # images
    seed: int
    augmentation: Augmentation
    learning_rate: float | None = None  # the peak; None leaves it to the recipe
    progress: Progress = False  # only rank 0 ever shows it
    steps_given: bool = True  # if not, `steps` is the recipe's default, and it may take fewer
    earlier: dict[str, float] = field(default_factory=dict, compare=False)  # `earlier_findings`

    def __post_init__(self) -> None:
        object.__setattr__(self, "progress", distributed.leads() and self.progress)

    def deciding(self) -> dict[str, Any]:
        """Those that decide the result."""
        values = vars(self) | vars(self.augmentation)
        return {k: v for k, v in values.items() if k not in ("augmentation", "progress", "earlier")}

    def generator(self, purpose: str, number: int = 0) -> np.random.Generator:
        """A private stream that depends on nothing drawn before it, so any step can be redone."""
        return _generator(self.seed, purpose, number)

    def shuffled_batch(self, step: int, images: int, purpose: str = "epoch") -> Tensor:
        """This step's share of a shuffle that is redone each epoch. A short last one is dropped."""
        count = min(self.batch_size, images)
        epoch, position = divmod(step, images // count)
        return torch.tensor(_shuffle(self.seed, purpose, epoch, images)[position * count :][:count])


def _generator(seed: int, purpose: str, number: int) -> np.random.Generator:
    return np.random.default_rng([seed, number, *purpose.encode()])


@lru_cache(maxsize=4)  # a step draws from up to two sets
def _shuffle(seed: int, purpose: str, epoch: int, images: int) -> np.ndarray:
    return _generator(seed, purpose, epoch).permutation(images)


class Recipe(ABC):
    """Build one, and hand it to `train`. The methods that are not abstract are optional hooks."""

    augmentation: ClassVar[Augmentation]
    batch_size: ClassVar[int] = 64  # the default
    title: ClassVar[str] = "Conforming"  # of the progress bar
    live_statistics: ClassVar[bool] = False  # whether BatchNorm is in training mode
    dropout: ClassVar[bool] = False  # whether the other layers are; seeded anew for each step
    learning_rate: float

    def __init__(self, student: Student, settings: Settings) -> None:
        self.student, self.settings = student, settings
        self.image_sets = {"index": student.images}  # by the entry of a batch that indexes each
        self.best: dict[str, Tensor] = {}
        self.heads = nn.ModuleList()  # trained, saved and undone with the model
        self.read_out: ReadOut | None = None  # of the trained model; any earlier one is dropped
        self.findings: dict[str, float] = {}  # for the record of the run
        self.notes: list[str] = []  # sentences for the user
        # What else decides the result, such as labels, as tensors or JSON values under names for
        # the user. A checkpoint that was made with others is refused.
        self.inputs: dict[str, Any] = {}

    @staticmethod
    def default_steps(images: int, batch_size: int) -> int:
        return EPOCHS * (images // batch_size)

    def optimizer(self, parameters: list[nn.Parameter], rate: Tensor) -> torch.optim.Optimizer:
        """One that a CUDA graph can hold, and whose state starts as zeros."""
        return torch.optim.SGD(parameters, rate, momentum=0.9, weight_decay=1e-4, fused=True)

    @abstractmethod
    def schedule(self, step: int) -> float:
        """The share of the learning rate that this step takes."""

    @abstractmethod
    def draw(self, step: int) -> Batch:
        """The image of each view under "index", and whatever else the loss needs.

        This runs outside the CUDA graph. Shapes are the same at every step. A recipe that
        augments its views in several ways gives their "draws" too.
        """

    @abstractmethod
    def loss(self, views: Tensor, batch: Batch) -> Tensor:
        """This runs inside the CUDA graph, so it may not wait for the device."""

    def draws(self, rng: np.random.Generator, index: Tensor) -> Tensor:
        """The augmentation of a view of each of these images."""
        return self.settings.augmentation.draw(rng, len(index), self.student.images.store.shape[1])

    def upload(self, batch: Batch) -> Batch:
        return {name: devices.upload(t, self.student.device) for name, t in batch.items()}

    def views(self, batch: Batch) -> Tensor:
        """What `loss` gets."""
        fetched = batch.get("index_pixels")
        return self.student.images.augmented(batch["index"], batch["draws"], fetched)

    def pass_views(self) -> int:
        """How many views the model trains on in one call. Kernels are tuned for that batch."""
        return self.settings.batch_size

    def begin(self) -> None:  # noqa: B027
        """Runs before the first step, so not after a resume from a later one."""

    def after_step(self, step: int) -> bool:
        """Runs outside the CUDA graph, once the weights have moved. True stops the training."""
        return False

    def trained(self) -> dict[str, Tensor]:
        """What `keep` keeps."""
        return changing(self.student.model)

    def keep(self) -> None:
        """Notes the present weights as the best so far."""
        self.best = {name: tensor.detach().clone() for name, tensor in self.trained().items()}

    def finish(self) -> None:
        """Runs after the last step, and again after a resume. Puts the best weights back."""
        trained = self.trained()
        for name, tensor in self.best.items():
            trained[name].detach().copy_(tensor)

    def state(self) -> dict[str, Tensor]:
        """What a checkpoint must hold besides the model, `heads`, `findings` and `notes`."""
        return self.best

    def restore(self, state: dict[str, Tensor]) -> None:
        """Takes `state()` back, on the device, into a recipe built on the starting weights."""
        self.best = state


def changing(module: nn.Module, section: str = "") -> dict[str, Tensor]:
    """What training writes to: the parameters that require grad, and the buffers."""
    trained = [(name, p) for name, p in module.named_parameters() if p.requires_grad]
    prefix = section and f"{section}/"
    return {prefix + name: tensor for name, tensor in (*trained, *module.named_buffers())}


def cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


def linear(inputs: int, outputs: int, rng: np.random.Generator) -> nn.Linear:
    """Starts as nn.Linear does, but not from the global generator."""
    layer = nn.Linear(inputs, outputs, device="meta").to_empty(device="cpu").requires_grad_(False)
    for parameter in layer.parameters():
        parameter.numpy()[:] = rng.uniform(-1, 1, parameter.shape) / inputs**0.5
    return layer.requires_grad_()
