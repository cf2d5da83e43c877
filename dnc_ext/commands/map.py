"""`dnc map`."""

import logging
from typing import Any

from torch import nn

from dnc_ext.commands.shared.encoding import stored_classifier
from dnc_ext.commands.shared.outputs import Outputs
from dnc_ext.commands.shared.stages import ready_model, result_of
from dnc_ext.commands.shared.support import load_support
from dnc_ext.data.alike import alike
from dnc_ext.data.scenes.scene import OVERVIEW_SIDE, open_scene
from dnc_ext.files import write_atomically
from dnc_ext.inference.classifier import Classifier
from dnc_ext.inference.mapping import as_image, map_scene
from dnc_ext.report.cover import cover_png
from dnc_ext.settings.everyday import Map


def execute(job: Map) -> dict[str, Any]:
    outputs, support = Outputs(job), job.support and load_support(job.support, job)
    with open_scene(job.scene) as scene:
        bands, precision = job.reading.bands or job.reading.rgb, job.encoding.precision
        given: nn.Module | Classifier
        if support:
            given = model = ready_model(job.network)
            count, image = len(support), alike(model, support, as_image(scene, bands))[1]
        else:
            assert job.classifier
            given = stored_classifier(job.classifier, job.network, job.encoding)
            model, count = given.encoder.model, len(given.examples)
            image = given.reference.applied(as_image(scene, bands))
        logging.getLogger(__name__).info(
            f"Mapping {scene.width:,}×{scene.height:,} pixels by {count:,} labeled images"
        )
        options: dict[str, Any] = {"tile": job.tile, "stride": job.stride, "reject": job.reject}
        cover = map_scene(given, support, scene, bands=bands, precision=precision, **options)
        picture = image.read(0, OVERVIEW_SIDE)
        contents = (
            cover.geotiff(scene),
            cover_png(cover, picture, scene.overview[1], scene.names[0]),
        )
    with outputs.writing():
        for path, content in zip(job.files, contents, strict=True):
            write_atomically(path, content)
    tiles = {"tile": [cover.across.side, cover.down.side], "tiles": int((cover.labels >= 0).sum())}
    return result_of(job, model) | tiles | {"shares": cover.shares()}
