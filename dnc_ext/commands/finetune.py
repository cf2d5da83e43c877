"""`dnc finetune`."""

import logging
from dataclasses import asdict
from typing import Any

from dnc_ext import distributed
from dnc_ext.adapt import adapter_info, check_method, prepare, save_adapter
from dnc_ext.commands.shared.outputs import Outputs, dropping_if_empty
from dnc_ext.commands.shared.stages import joined, ready_model, result_of, trained_values
from dnc_ext.commands.shared.support import load_support
from dnc_ext.errors import InputError
from dnc_ext.recipes import finetune
from dnc_ext.settings.everyday import Finetune
from dnc_ext.settings.groups import Preparing
from dnc_ext.training import reusing_memory


def execute(job: Finetune) -> dict[str, Any] | None:
    """Writes the adapter. Under torchrun all ranks train, and all but rank 0 return None."""
    outputs, method = Outputs(job), _method(job)
    with joined(job.network.device) as device:
        images = load_support(job.labeled, job)
        model = ready_model(job.network.changed(device=str(device)))
        spec = images.input_spec(model, widen=True)
        if job.skip_bad:
            images = images.readable(spec)
        if not job.network.adapter:
            prepare(model, method, seed=job.seed)
        logging.getLogger(__name__).info(
            f"Fine-tuning {trained_values(model, spec):,} values on {len(images):,} images of "
            f"{len(images.classes)} classes, on {device}"
        )
        options = job.stepping.given()
        options.update(held_out=job.held_out, seed=job.seed)
        with dropping_if_empty(job.checkpoint), reusing_memory():
            outcome = finetune(model, images, checkpoint=job.checkpoint, **options)
        if not distributed.leads():
            return None
    with outputs.writing():
        save_adapter(model, job.out)
    result = result_of(job, model, method=method, steps=outcome.training.steps, device=str(device))
    return result | {"classes": images.classes, "skipped": list(images.skipped)} | asdict(outcome)


def _method(job: Finetune) -> str:
    if not job.network.adapter:
        check_method(method := job.method or Preparing.method)
        return method
    method = adapter_info(job.network.adapter).method or "divide"
    if job.method not in (None, method):
        raise InputError(
            f"{job.network.adapter} trains by the method {method}; for {job.method}, "
            "leave out --adapter, or adapt with that method first"
        )
    return method
