"""The one training loop, which runs any recipe."""

import math
import os
from contextlib import nullcontext
from dataclasses import dataclass

import torch

from dnc_ext import distributed
from dnc_ext.errors import DncError
from dnc_ext.layers.tracing import is_watched
from dnc_ext.models import record_preprocessing
from dnc_ext.progress import progress_bar
from dnc_ext.training.capture import has_graphs
from dnc_ext.training.checkpoint import Checkpoint, Position
from dnc_ext.training.identity import identify
from dnc_ext.training.interrupt import deferring_interrupt
from dnc_ext.training.memory import returning_memory, weighing_step
from dnc_ext.training.recipe import Recipe
from dnc_ext.training.step import Step, snapshot

GPU_READ_STEPS = 25  # the host waits for a GPU's losses only this often


@dataclass(frozen=True)
class Training:
    """What a training did: the settings that it resolved, and each step's loss."""

    recipe: str
    images: int
    steps: int
    size: int
    seed: int
    batch_size: int
    learning_rate: float
    flip: bool
    rotate: bool
    min_crop: float
    protocol: str
    ranks: int  # how many processes shared each batch
    findings: dict[str, float]  # `neighbors`: how "far" the images were judged to be, 0 to 1
    notes: list[str]  # sentences for the user
    precision: str  # of the products, as they ran
    kernels: dict[str, int]  # how many layers each served
    fused_norms: int
    fusion_refusal: str | None  # why the model ran unfused, if it did
    captured: bool  # whether the steps were replays of a CUDA graph
    losses: list[float]  # fewer than `steps` if the recipe stopped early


def train(
    name: str,
    recipe: Recipe,
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    capture: bool = True,
) -> Training:
    """Trains the recipe's model and heads in place. An error leaves them as they were.

    So does Ctrl-C if there is a `checkpoint`, from which the same call then resumes.
    """
    student, settings, step = recipe.student, recipe.settings, Step(recipe)
    if distributed.ranks() > 1:
        distributed.require_same(identify(name, step), student.device)
        distributed.require_same({"checkpoint": checkpoint is None}, student.device)
        distributed.broadcast(recipe.heads.state_dict().values())
    saved = None if checkpoint is None else Checkpoint(checkpoint, name, step)
    undo = snapshot(step.changing())
    with student.modes(recipe.live_statistics, recipe.dropout), student.working():
        try:
            _tune(recipe)
            captured = capture and _can_capture(recipe) and step.capture()
            losses = _take_steps(step, saved)
            coverage, kernels = student.network.coverage, student.network.kernels
            recipe.finish()
            distributed.broadcast(step.changing())
        except BaseException as error:
            if saved or isinstance(error, Exception):
                undo()
            raise
        finally:
            step.optimizer.zero_grad()
    record_preprocessing(student.model, student.preprocessing)
    return Training(
        recipe=name,
        images=len(student),
        steps=settings.steps,
        size=student.preprocessing.size,
        seed=settings.seed,
        batch_size=settings.batch_size,
        learning_rate=step.peak_rate,
        flip=settings.augmentation.flip,
        rotate=settings.augmentation.rotate,
        min_crop=settings.augmentation.min_crop,
        protocol=settings.protocol,
        ranks=distributed.ranks(),
        findings=recipe.findings,
        notes=recipe.notes,
        precision=student.network.precision,
        kernels=kernels,
        fused_norms=coverage.norms,
        fusion_refusal=coverage.refusal,
        captured=captured,
        losses=losses,
    )


def _take_steps(step: Step, saved: Checkpoint | None) -> list[float]:
    recipe, steps = step.recipe, step.settings.steps
    position = saved.resume() if saved else Position()
    losses, first = position.losses, len(position.losses)
    device = step.student.device
    if not losses:
        returning_memory(device)  # `begin` may take steps, before their size is known
        recipe.begin()
    # Ranks wait for each other at each step anyway, to agree on whether to go on.
    read_steps = 1 if device.type == "cpu" or distributed.ranks() > 1 else GPU_READ_STEPS
    with (
        progress_bar(recipe.title, steps - len(losses), step.settings.progress) as advance,
        deferring_interrupt(saved is not None) as interrupt,
    ):
        while not position.done:
            numbers, pending = range(len(losses), min(len(losses) + read_steps, steps)), []
            for number in numbers:
                with weighing_step(device) if number == first else nullcontext():
                    pending.append(step(number))
                position.done = bool(recipe.after_step(number)) or number == steps - 1
                if position.done:
                    break
            position.done, interrupted = distributed.anywhere(
                [position.done, interrupt.is_set()], device
            )
            for loss in torch.stack(pending).tolist():
                if not math.isfinite(loss):
                    raise _diverged(f"the loss became {loss}", len(losses))
                losses.append(loss)
            advance(len(pending), f"loss {losses[-1]:.3f}")
            if position.done and not all(weight.isfinite().all() for weight in step.parameters):
                raise _diverged("a weight stopped being finite", len(losses) - 1)
            if saved and (position.done or interrupted or saved.due()):
                saved.save(position)
            if interrupted:
                raise KeyboardInterrupt
    return losses


def _diverged(what: str, number: int) -> DncError:
    remedy = "try a lower learning rate" if number else "check the model's weights"
    return DncError(f"{what} at step {number + 1}, so the model is left as it was; {remedy}")


def _can_capture(recipe: Recipe) -> bool:
    """A replay runs no Python, so it would skip hooks, dropout's choices and the other ranks."""
    student = recipe.student
    needs_python = recipe.dropout or any(map(is_watched, student.model.modules()))
    return has_graphs(student.device) and not needs_python and distributed.ranks() == 1


def _tune(recipe: Recipe) -> None:
    """Chooses the kernels for the batch that the model will see in each step."""
    student, size = recipe.student, recipe.student.preprocessing.size
    views = math.ceil(recipe.pass_views() / distributed.ranks())
    _shape = views, student.pixels.shape[-1], size, size
