"""`dnc embed`."""

import logging
from typing import Any

import numpy as np

from dnc_ext import models
from dnc_ext.commands.shared.encoding import embedded, skipped
from dnc_ext.commands.shared.outputs import Outputs
from dnc_ext.commands.shared.stages import ready_model, result_of
from dnc_ext.data import load_images
from dnc_ext.errors import counted
from dnc_ext.files import writing_atomically
from dnc_ext.settings.everyday import Embed

FEATURES_FORMAT = 1

log = logging.getLogger(__name__)


def execute(job: Embed) -> dict[str, Any]:
    """Writes the features file that docs/formats.md specifies."""
    outputs, images = Outputs(job), load_images(job.images, **job.reading.given())
    spec = images.input_spec(model := ready_model(job.network))
    log.info(f"Embedding {counted(len(images), 'image')}, at size {spec.size}")
    ((images, features, _),) = sets = embedded(job.encoding, model, images)
    with outputs.writing(), writing_atomically(job.out) as file:
        np.savez(
            file,
            format=FEATURES_FORMAT,
            features=features.numpy(),
            names=images.names,
            model=models.architecture_of(model) or "",
            **spec.as_json(),
        )
    found = {"images": len(features), "width": features.shape[1], "skipped": skipped(sets)}
    return result_of(job, model) | found
