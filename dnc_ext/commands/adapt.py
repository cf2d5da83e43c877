"""From unlabeled images to an adapted model, for `dnc adapt`, `dnc run` and a grid's cells."""

import logging
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from dnc_ext import distributed, models
from dnc_ext.adapt import check_method, prepare, save_adapter
from dnc_ext.adapt.bands import added_values
from dnc_ext.adapt.surgery import atoms_of
from dnc_ext.commands.shared.outputs import Outputs, dropping_if_empty
from dnc_ext.commands.shared.planning import announce, usual_images, with_preset
from dnc_ext.commands.shared.stages import check_size, joined, ready_backend, timed, trained_values
from dnc_ext.commands.shared.support import load_support, reading_of
from dnc_ext.data import ImageSet, load_images
from dnc_ext.data.image_set import naming_all
from dnc_ext.data.scenes.cutting import cut_scene
from dnc_ext.devices import choose_device
from dnc_ext.errors import InputError
from dnc_ext.layers import AtomConv2d
from dnc_ext.ops.conv.table import check_algorithm
from dnc_ext.progress import Progress
from dnc_ext.recipes.neighbors.options import NeighborsOptions
from dnc_ext.recipes.options import Options
from dnc_ext.recipes.unlabeled import conform_with, options_for, takes
from dnc_ext.settings.everyday import Adapt
from dnc_ext.settings.groups import Adapting, Network
from dnc_ext.settings.research import Run
from dnc_ext.training import reusing_memory

log = logging.getLogger(__name__)


class Adaptation(NamedTuple):
    result: dict[str, Any]  # the keys of result.json that need no labels
    source_atoms: dict[str, Tensor]  # as they were before training
    read_out: models.ReadOut | None  # the source model's, from before training


def execute(job: Adapt) -> dict[str, Any] | None:
    """Writes the adapter. Under torchrun all ranks train, and all but rank 0 return None."""
    outputs = Outputs(job)
    check_names(job.adapting, job.algorithm)
    with joined(job.network.device) as device:
        support = load_support(job.support, job) if job.support else None
        if support and job.skip_bad:
            support = support.readable()
        if job.data.expanduser().is_file():
            sides = (job.tile, job.tile) if job.tile else support.tile if support else None
            images = cut_scene(job.data, reading_of(job.reading), sides)
        elif len(images := load_images(job.data, **job.reading.given())) < 2:
            raise InputError(f"{job.data} has one image, but training needs two")
        job = with_preset(job, images, device)
        model = models.load_backbone(job.network.name, job.network.weights).to(device)
        done = adapt_as_asked(job, model, images, support, job.checkpoint, skip_bad=job.skip_bad)
        if not distributed.leads():
            return None
    with outputs.writing():
        save_adapter(model, job.out)
    return done.result


def adapted_model(
    images: ImageSet,
    network: Network,
    *,
    preset: str | None = None,
    checkpoint: Path | None = None,
    skip_bad: bool = False,
    progress: Progress = True,
) -> nn.Module:
    """What `dnc adapt` makes of the images with these flags alone, for a command that got no
    adapter. The model is on its device."""
    flags = {name: value for name, value in network.flat().items() if name != "adapter"}
    flags["preset"] = preset
    job = Adapt.of(data=Path(), out=Path("unused.safetensors"), skip_bad=skip_bad, **flags)
    job = with_preset(job, images, device := choose_device(network.device))
    model = models.load_backbone(job.network.name, job.network.weights).to(device)
    adapt_as_asked(job, model, images, None, checkpoint, skip_bad=skip_bad, progress=progress)
    return model


def check_names(how: Adapting, algorithm: str) -> None:
    """Refuses what the record cannot without torch, before an image or a model is read."""
    check_algorithm(algorithm)
    check_method(how.preparing.method, algorithm)
    if takes(how.recipe, "source") and not how.source:
        raise InputError(f"the recipe {how.recipe} needs --source, or that key: labeled images")
    if how.source and not takes(how.recipe, "source"):
        raise InputError(f"the recipe {how.recipe} takes no --source")
    if how.protocol not in (None, "paper"):
        options_for(how.recipe, protocol=how.protocol)
    if how.stepping.steps == 0 and how.recipe != "neighbors":
        raise InputError(f"--steps 0 fits a read-out, which the recipe {how.recipe} does not have")


def adapt_as_asked(
    job: Adapt | Run,
    model: nn.Module,
    images: ImageSet,
    support: ImageSet | None,
    checkpoint: Path | None,
    **more: Any,
) -> Adaptation:
    """`adapt` for a command. Its source and teacher are loaded before any image is decoded."""
    how, plan = job.adapting, job.planning
    source = load_images(how.source).at_most(how.source_per_class) if how.source else None
    if source and job.skip_bad:
        source = source.readable()
    options = options_for(
        how.recipe,
        protocol=how.protocol,
        source=source,
        support=support,
        teacher=plan.teacher,
        teacher_size=plan.teacher_size,
        max_images=plan.max_images,
    )
    if isinstance(options, NeighborsOptions):
        options.usual_images = usual_images(job, models.device_of(model))
        options.trains_near = plan.preset is None
    options.load(images)
    announce(job, model, options, len(images))
    done = adapt(how, job.network, model, images, options, checkpoint, job.algorithm, **more)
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
    options: Options,
    checkpoint: Path | None,
    algorithm: str,
    needed_later: ImageSet | None = None,
    progress: Progress = True,
    skip_bad: bool = False,
) -> Adaptation:
    """Prepares and conforms `model` in place. Any bad file among the images that train, or are
    `needed_later`, is refused before the first long stage, or with `skip_bad` left out of the
    training. No other image is decoded, unless the options ask to look at them all.
    """
    device, spec = models.device_of(model), unlabeled.input_spec(model, network.size, widen=True)
    check_size(model, network.size or spec.size)
    others, shown = options.other_images(model, spec), distributed.leads() and progress
    candidates, seconds = options.candidates(unlabeled).read_as(spec), dict[str, float]()
    with timed(seconds, "decode"):
        # On every rank, so that none waits for another long enough to time out.
        if skip_bad:
            candidates = candidates.readable(spec, progress=shown)
        skipped, chosen = candidates.skipped, options.chosen(model, candidates, spec.size, shown)
        chosen.require_room(spec)
        if needed_later:
            with naming_all(spec, chosen):
                needed_later.store(spec, progress=shown)
        for part, own in (chosen, spec), *others:
            part.store(own, progress=shown)
    backend = ready_backend(device, algorithm)
    with timed(seconds, "divide"):
        division = prepare(model, algorithm=algorithm, **how.preparing.given())
    total = division.total + added_values(model, spec)
    division = replace(division, trainable=trained_values(model, spec), total=total)
    source_atoms = atoms_of(model)
    count = len(unlabeled) - len(skipped)
    kind = "random" if chosen is candidates else "well-spread"
    share = "" if len(chosen) == count else f"a {kind} {len(chosen):,} of "
    what = f"Adapting {division.trainable:,} values of"
    log.info(
        f"{'Reading out' if how.stepping.steps == 0 else what} {network.name} on {share}{count:,} "
        f"unlabeled images, at size {spec.size}, on {device}"
    )
    if spec.bands or spec.range or spec.frames:
        log.info(f"Reading {spec.described()}")
    arguments: dict[str, Any] = how.stepping.given() | {
        "seed": how.preparing.seed,
        "size": spec.size,
    }
    arguments |= {"checkpoint": checkpoint, "progress": progress}
    dropping = dropping_if_empty(checkpoint) if checkpoint else nullcontext()
    with timed(seconds, "conform"), dropping, reusing_memory():
        training = asdict(conform_with(model, chosen, how.recipe, options, **arguments))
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
    return Adaptation(result, source_atoms, options.untrained_read_out)
