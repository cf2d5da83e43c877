"""The one training loop, which runs any recipe."""

import logging
import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, fields

import torch

from dnc_ext import distributed
from dnc_ext.errors import DncError
from dnc_ext.files import StrPath
from dnc_ext.layers.tracing import is_watched
from dnc_ext.models import record_input_spec, record_read_out
from dnc_ext.progress import progress_bar
from dnc_ext.training.capture import has_graphs
from dnc_ext.training.checkpoint import Checkpoint, identify
from dnc_ext.training.interrupt import deferring_signals
from dnc_ext.training.kernel_timing import tune_if_worthwhile
from dnc_ext.training.memory import RETURNING, tune, weighing_step
from dnc_ext.training.recipe import Recipe
from dnc_ext.training.step import Step, snapshot

GPU_READ_STEPS = 25  # the host waits for a GPU's losses only this often

OnStep = Callable[[int, float], object]  # is told the number of steps taken, and the last loss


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
    findings: dict[str, float]  # what the recipe decided, as docs/recipes.md lists
    notes: list[str]  # sentences for the user
    precision: str  # of the products, as they ran
    fused_norms: int
    fusion_refusal: str | None  # why the model ran unfused, if it did
    captured: bool  # whether the steps were replays of a CUDA graph
    losses: list[float]  # fewer than `steps` if the recipe stopped early
    kernels: dict[str, int] = field(default_factory=dict)  # how many layers each served


def train(
    name: str,
    recipe: Recipe,
    *,
    checkpoint: StrPath | None = None,
    capture: bool = True,
    on_step: OnStep | None = None,
) -> Training:
    """Trains the recipe's model and heads in place. An error leaves them as they were.

    So do Ctrl-C and SIGTERM if there is a `checkpoint`, from which the same call then resumes.
    """
    student, settings, step = recipe.student, recipe.settings, Step(recipe)
    with student.modes(recipe.live_statistics, recipe.dropout):
        if distributed.ranks() > 1:
            distributed.require_same(identify(name, step) | {"checkpoint": checkpoint is None})
            distributed.broadcast(recipe.heads.state_dict().values())
        saved = None if checkpoint is None else Checkpoint(checkpoint, name, step)
        undo = snapshot(step.changing.values())
        try:
            captured, losses = False, list[float]()
            if settings.steps:
                views = math.ceil(recipe.pass_views() / distributed.ranks())
                tune_if_worthwhile(student, views, settings.steps)
                captured = capture and _can_capture(recipe) and step.capture()
                losses = _take_steps(step, saved, on_step)
            coverage, kernels = student.network.coverage, student.network.kernels
            recipe.finish()
            distributed.broadcast(step.changing.values())
        except BaseException as error:
            if saved or isinstance(error, Exception):
                undo()
            elif settings.steps:  # the weights have moved, and a read-out holds only for its own
                record_read_out(student.model, None)
            raise
        finally:
            step.optimizer.zero_grad()
    record_input_spec(student.model, student.spec)
    record_read_out(student.model, recipe.read_out)
    for note in recipe.notes:
        logging.getLogger(__name__).info(f"note: {note}")
    recorded = {each.name for each in fields(Training)} - {"learning_rate"}
    return Training(
        **{key: value for key, value in settings.deciding().items() if key in recorded},
        recipe=name,
        protocol=recipe.inputs.get("protocol", "paper"),
        images=len(student),
        size=student.spec.size,
        learning_rate=step.peak_rate,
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


def _take_steps(step: Step, saved: Checkpoint | None, on_step: OnStep | None) -> list[float]:
    recipe, steps = step.recipe, step.settings.steps
    losses, done = saved.resume() if saved else ([], False)
    if not (first := len(losses)):
        tune(RETURNING)  # `begin` may take steps, before their size is known
        recipe.begin()
    # Ranks wait for each other at each step anyway, to agree on whether to go on.
    waits = step.student.device.type == "cpu" or distributed.ranks() > 1
    pending, read_steps = [], 1 if waits else GPU_READ_STEPS
    with (
        progress_bar(recipe.title, steps - first, step.settings.progress) as advance,
        deferring_signals(saved is not None) as signals,
    ):
        for number in range(first, first if done else steps):
            with weighing_step() if number == first else nullcontext():
                pending.append(step(number))
            done = bool(recipe.after_step(number)) or number == steps - 1
            if not done and len(pending) < read_steps:
                continue
            for loss in torch.stack(pending).tolist():
                if not math.isfinite(loss):
                    raise _diverged(f"the loss became {loss}", len(losses), step)
                losses.append(loss)
                if on_step is not None:
                    on_step(len(losses), loss)
            advance(len(pending), f"loss {losses[-1]:.3f}")
            pending.clear()
            ended, caught = zip(*distributed.gathered((done, set(signals))), strict=True)
            done, stopped = any(ended), any(caught)
            signals.update(*caught)
            if done and not all(weight.isfinite().all() for weight in step.parameters):
                raise _diverged("a weight stopped being finite", number, step)
            if saved and (done or stopped or saved.due()):
                saved.save(losses, done)
            if done or stopped:
                break
    return losses


def _diverged(what: str, number: int, step: Step) -> DncError:
    remedy = "try a lower learning rate" if number else "check the model's weights"
    if step.scaler.is_enabled():
        remedy += ", or the precision float32"
    return DncError(f"{what} at step {number + 1}, so the model is left as it was; {remedy}")


def _can_capture(recipe: Recipe) -> bool:
    """A replay runs no Python, so it would skip hooks, dropout's choices and the other ranks."""
    student = recipe.student
    needs_python = recipe.dropout or any(map(is_watched, student.model.modules()))
    return has_graphs(student.device) and not needs_python and distributed.ranks() == 1
