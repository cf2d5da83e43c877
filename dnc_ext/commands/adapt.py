"""From unlabeled images to an adapted model, for `dnc adapt`, `dnc run` and a grid's cells."""

import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from dnc_ext import distributed, models
from dnc_ext.adapt import check_method, prepare, save_adapter
from dnc_ext.adapt.bands import added_values
from dnc_ext.commands.shared.outputs import Outputs, dropping_if_empty
from dnc_ext.commands.shared.planning import announce, with_preset
from dnc_ext.commands.shared.stages import check_size, joined, ready_backend, timed, trained_values
from dnc_ext.commands.shared.support import load_support
from dnc_ext.data import ImageSet, as_labeled, load_images
from dnc_ext.data.image_set import naming_all
from dnc_ext.errors import InputError
from dnc_ext.layers import AtomConv2d
from dnc_ext.ops.conv.table import check_algorithm
from dnc_ext.recipes import conform, needs_source
from dnc_ext.recipes.neighbors.advice import check_support
from dnc_ext.recipes.neighbors.outside import Outside
from dnc_ext.recipes.unlabeled import bank_of, check_advice, check_protocol, surveyed
from dnc_ext.report import atoms_of
from dnc_ext.settings.everyday import Adapt
from dnc_ext.settings.groups import Adapting, Network
from dnc_ext.settings.research import Run
from dnc_ext.training import reusing_memory

log = logging.getLogger(__name__)


class Adaptation(NamedTuple):
    result: dict[str, Any]  # the keys of result.json that need no labels
    source_atoms: dict[str, Tensor]  # as they were before training


def execute(job: Adapt) -> dict[str, Any] | None:
    """Writes the adapter. Under torchrun all ranks train, and all but rank 0 return None."""
    outputs = Outputs(job)
    check_names(job.adapting, job.algorithm)
    with joined(job.network.device) as device:
        if len(images := load_images(job.data, **job.reading.given())) < 2:
            raise InputError(f"{job.data} has one image, but training needs two")
        support = load_support(job.support, job) if job.support else None
        if support and job.skip_bad:
            support = support.readable()
        job = with_preset(job, images, device)
        model = models.load_backbone(job.network.name, job.network.weights).to(device)
        result, _ = adapt_as_asked(job, model, images, support, skip_bad=job.skip_bad)
        if not distributed.leads():
            return None
    with outputs.writing():
        save_adapter(model, job.out)
    return result


def check_names(how: Adapting, algorithm: str) -> None:
    """Refuses what the record cannot without torch, before an image or a model is read."""
    check_algorithm(algorithm)
    check_method(how.preparing.method, algorithm)
    check_protocol(how.recipe, how.protocol or "paper")
    if needs_source(how.recipe) and not how.source:
        raise InputError(f"the recipe {how.recipe} needs --source, or that key: labeled images")
    if how.source and not needs_source(how.recipe):
        raise InputError(f"the recipe {how.recipe} takes no --source")


def adapt_as_asked(
    job: Adapt | Run,
    model: nn.Module,
    images: ImageSet,
    support: ImageSet | None = None,
    **options: Any,
) -> Adaptation:
    """`adapt` for a command. Its source and teacher are loaded before any image is decoded."""
    how, plan = job.adapting, job.planning
    source = load_images(how.source).at_most(how.source_per_class) if how.source else None
    if source and job.skip_bad:
        source = source.readable()
    check_advice(how.recipe, plan.teacher, plan.teacher_size, support, plan.max_images)
    if support:
        check_support(support)
    teacher = Outside(plan.teacher, plan.teacher_size, images) if plan.teacher else None
    announce(job, model, teacher, len(images))
    options.update(teacher=teacher, support=support, max_images=plan.max_images)
    done = adapt(how, job.network, model, images, source, job.checkpoint, job.algorithm, **options)
    skipped = (path for part in (support, source) if part for path in part.skipped)
    done.result["skipped"] = list(dict.fromkeys([*done.result["skipped"], *skipped]))
    training = done.result["training"]
    used = {name: training[name] for name in ("size", "steps", "flip", "rotate", "protocol")}
    used |= {"precision": how.stepping.precision or "auto", "device": str(models.device_of(model))}
    return done._replace(result=job.result(**used) | done.result)


def adapt(
    how: Adapting,
    network: Network,
    model: nn.Module,
    unlabeled: ImageSet,
    source: ImageSet | None,
    checkpoint: Path,
    algorithm: str,
    needed_later: ImageSet | None = None,
    progress: bool = True,
    skip_bad: bool = False,
    max_images: int | None = None,
    **advice: Any,
) -> Adaptation:
    """Prepares and conforms `model` in place. Any bad file among the images that train, or are
    `needed_later`, is refused before the first long stage, or with `skip_bad` left out of the
    training. No other image is decoded, unless `max_images` asks to look at them all.
    """
    device, spec = models.device_of(model), unlabeled.input_spec(model, network.size, widen=True)
    check_size(model, spec.size)
    if source:
        as_labeled(source)
        source.require_room(spec, "give --source-per-class, or a smaller --size")
    shown = progress and distributed.leads()
    bank = (unlabeled if max_images else bank_of(unlabeled, how.recipe)).read_as(spec)
    seconds: dict[str, float] = {}
    with timed(seconds, "decode"):
        # On every rank, so that none waits for another long enough to time out.
        if skip_bad:
            bank = bank.readable(spec, progress=shown)
        skipped = bank.skipped
        if max_images:
            bank = surveyed(bank, model, spec.size, max_images, shown)
        bank.require_room(spec)
        for part in filter(None, (needed_later, bank, source)):
            own = part.input_spec(model, spec.size) if part is source else spec
            with naming_all(spec, *[bank] * (part is needed_later)):
                part.store(own, progress=shown)
    backend = ready_backend(device, algorithm)
    with timed(seconds, "divide"):
        division = prepare(model, algorithm=algorithm, **how.preparing.given())
    total = division.total + added_values(model, spec)
    division = replace(division, trainable=trained_values(model, spec), total=total)
    source_atoms = atoms_of(model)
    count = len(unlabeled) - len(skipped)
    kind = "well-spread" if max_images else "random"
    share = "" if len(bank) == count else f"a {kind} {len(bank):,} of "
    log.info(
        f"Adapting {division.trainable:,} values of {network.name} on {share}{count:,} "
        f"unlabeled images, at size {spec.size}, on {device}"
    )
    if spec.bands or spec.range or spec.frames:
        log.info(f"Reading {spec.described()}")
    options = how.stepping.given()
    options.update(recipe=how.recipe, protocol=how.protocol or "paper", seed=how.preparing.seed)
    options.update(size=spec.size, source=source, max_images=max_images, **advice)
    with timed(seconds, "conform"), dropping_if_empty(checkpoint), reusing_memory():
        training = asdict(conform(model, bank, checkpoint=checkpoint, progress=progress, **options))
    result = {
        "input": spec.as_json(),
        "backend": backend,
        **{name: training[name] for name in ("precision", "kernels")},
        "algorithms": {
            name: layer.plan._asdict()
            for name, layer in model.named_modules()
            if isinstance(layer, AtomConv2d) and layer.plan
        },
        "seconds": seconds,
        "images": {"unlabeled": count},
        "skipped": list(skipped),
        "division": asdict(division),
        "training": training,
    }
    return Adaptation(result, source_atoms)
