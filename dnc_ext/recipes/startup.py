"""STARTUP (Phoo and Hariharan, 2021): classify the source, keep the source model's soft labels of
the target, and do SimCLR on it. Held-out images choose the learning rate and the weights."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from dnc_ext import distributed
from dnc_ext.errors import InputError
from dnc_ext.models import evaluating
from dnc_ext.progress import progress_bar
from dnc_ext.recipes.losses import nt_xent
from dnc_ext.recipes.paper import PROTOCOLS
from dnc_ext.recipes.simclr import TEMPERATURE, projector
from dnc_ext.recipes.source_domain import Source, SourceRecipe
from dnc_ext.training.augmentation import Augmentation
from dnc_ext.training.recipe import EPOCHS, Batch, Settings, linear
from dnc_ext.training.step import Step, snapshot
from dnc_ext.training.student import Student

RATES = (0.1, 0.05, 0.03, 0.01, 0.005, 0.003, 0.001)
TRIAL_STEPS = 50  # for each rate, rounded up to whole epochs
HELD_TARGET, HELD_SOURCE = 0.1, 0.05
CHECK_EPOCHS = 2


class Startup(SourceRecipe):
    augmentation = Augmentation(min_crop=0.08, jitter=0.4)
    batch_size = 256

    def __init__(self, student: Student, settings: Settings, source: Source) -> None:
        if min(len(student), len(source.images)) < 3:
            raise InputError("startup holds images out, so it needs 3 target and 3 source images")
        super().__init__(student, settings, source)
        with torch.no_grad():
            logits = self.source_classifier()(student.embed(settings.progress))
        self.soft_labels = logits.softmax(1).cpu().add_(1e-6)
        width, rng = student.width(), settings.generator("head")
        self.classifier = linear(width, source.classes, rng)
        self.projector = projector(width, PROTOCOLS["paper"].simclr_hidden or width, rng)
        self.heads.extend([self.classifier, self.projector]).to(student.device)
        self.epoch_loss = torch.zeros((), device=student.device)  # summed over the steps so far
        self.heads.register_buffer("epoch_loss", self.epoch_loss)

        rng = settings.generator("held out")
        self.held_target, self.kept_target = _hold_out(len(student), HELD_TARGET, rng)
        self.held_source, self.kept_source = _hold_out(len(source.images), HELD_SOURCE, rng)
        self.epoch_steps = max(1, len(self.kept_target) // settings.batch_size)
        self._start_schedule(settings.learning_rate or RATES[0], [])

    @staticmethod
    def default_steps(images: int, batch_size: int) -> int:
        return EPOCHS * max(1, (images - _held(images, HELD_TARGET)) // batch_size)

    def schedule(self, step: int) -> float:
        return float(self.plateau.get_last_lr()[0]) / self.learning_rate

    def draw(self, step: int) -> Batch:
        shuffled = self.settings.shuffled_batch
        target = self.kept_target[shuffled(step, len(self.kept_target))]
        source = self.kept_source[shuffled(step, len(self.kept_source), "source")]
        rng = self.settings.generator("views", step)
        return self._target_batch(target, rng) | self._source_batch(source, rng)

    def loss(self, views: Tensor, batch: Batch) -> Tensor:
        loss = self._source_loss(batch) + self._target_loss(views, batch)
        self.epoch_loss += loss.detach()
        return loss

    def begin(self) -> None:
        """Tries each rate from the same start. The trials never outlast the training."""
        if self.settings.learning_rate:
            return
        steps = math.ceil(TRIAL_STEPS / self.epoch_steps) * self.epoch_steps
        steps, losses = min(steps, max(1, self.settings.steps // len(RATES))), {}
        with progress_bar("Trying rates", steps * len(RATES), self.settings.progress) as advance:
            for rate in RATES:
                self._start_schedule(rate, [])
                trial = Step(self)
                undo = snapshot(trial.changing.values())
                for number in range(steps):
                    trial(number)
                    advance()
                losses[rate] = self.held_out_loss()
                undo()
        self._start_schedule(min(losses, key=losses.__getitem__), [])

    def after_step(self, step: int) -> bool:
        done = step + 1
        if done % self.epoch_steps == 0:
            self.epoch_losses.append(self.epoch_loss.item() / self.epoch_steps)
            self.plateau.step(self.epoch_losses[-1])
            self.epoch_loss.zero_()
        if done % (CHECK_EPOCHS * self.epoch_steps) == 0 or done == self.settings.steps:
            loss = self.held_out_loss()
            if loss < self.findings.get("held_out_loss", math.inf):
                self.findings |= {"held_out_loss": loss, "kept_step": done}
                self.keep()
        return False

    def state(self) -> dict[str, Tensor]:
        rate_and_losses = [self.learning_rate, *self.epoch_losses]
        return {"/schedule": torch.tensor(rate_and_losses, dtype=torch.float64), **self.best}

    def restore(self, state: dict[str, Tensor]) -> None:
        rate, *losses = state.pop("/schedule").tolist()
        self._start_schedule(rate, losses)
        self.best = state

    @torch.no_grad()
    def held_out_loss(self) -> float:
        """In eval mode, on the same views each time. NaN counts as infinite."""
        rng, student = self.settings.generator("held-out views"), self.student
        total = torch.zeros((), device=student.device)
        with evaluating(student.model):
            for index in self.held_target.split(self.settings.batch_size):
                batch = self.upload(self._target_batch(index, rng))
                loss = self._target_loss(self.views(batch), batch)
                total += loss * len(index) / len(self.held_target)
            for index in self.held_source.split(self.settings.batch_size):
                batch = self.upload(self._source_batch(index, rng))
                total += self._source_loss(batch) * len(index) / len(self.held_source)
        distributed.broadcast([total])
        return total.nan_to_num(math.inf, math.inf).item()

    def _start_schedule(self, rate: float, epoch_losses: list[float]) -> None:
        """torch's rule, on a stand-in optimiser: the true one's rate lies on the device."""
        self.learning_rate, self.epoch_losses = rate, epoch_losses
        stand_in = torch.optim.SGD([torch.zeros(())], rate)
        self.plateau = ReduceLROnPlateau(
            stand_in, factor=0.5, patience=10, cooldown=10, min_lr=1e-5
        )
        for loss in epoch_losses:
            self.plateau.step(loss)

    def _target_batch(self, index: Tensor, rng: np.random.Generator) -> Batch:
        index = index.repeat(2)
        return {"index": index, "draws": self.draws(rng, index), "soft": self.soft_labels[index]}

    def _source_batch(self, index: Tensor, rng: np.random.Generator) -> Batch:
        labels = self.source.labels[index]
        return {"source": index, "source_draws": self.draws(rng, index), "labels": labels}

    def _target_loss(self, views: Tensor, batch: Batch) -> Tensor:
        features = torch.cat([self.student.features(half) for half in views.chunk(2)])
        log_odds = self.classifier(features).log_softmax(1)
        divergence = F.kl_div(log_odds, batch["soft"], reduction="batchmean")
        return divergence + nt_xent(self.projector(features), TEMPERATURE)

    def _source_loss(self, batch: Batch) -> Tensor:
        views = self.source_views(batch)
        return F.cross_entropy(self.classifier(self.student.features(views)), batch["labels"])


def _held(images: int, share: float) -> int:
    return max(1, int(images * share))


def _hold_out(images: int, share: float, rng: np.random.Generator) -> tuple[Tensor, ...]:
    """The indices of the images that are held out, and of the rest."""
    return torch.from_numpy(rng.permutation(images)).tensor_split([_held(images, share)])
