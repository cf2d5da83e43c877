"""`dnc map`."""

import logging
from typing import Any

from dnc_ext.commands.shared.outputs import Outputs
from dnc_ext.commands.shared.stages import ready_model, result_of
from dnc_ext.commands.shared.support import load_support
from dnc_ext.data.alike import alike
from dnc_ext.data.scenes.scene import OVERVIEW_SIDE, open_scene
from dnc_ext.files import write_atomically
from dnc_ext.inference.mapping import as_image, map_scene
from dnc_ext.report.cover import cover_png
from dnc_ext.settings.everyday import Map


def execute(job: Map) -> dict[str, Any]:
    outputs, support = Outputs(job), load_support(job.support, job)
    with open_scene(job.scene) as scene:
        model = ready_model(job.network)
        logging.getLogger(__name__).info(
            f"Mapping {scene.width:,}×{scene.height:,} pixels by {len(support):,} labeled images"
        )
        options: dict[str, Any] = {"tile": job.tile, "stride": job.stride, "reject": job.reject}
        bands, precision = job.reading.bands or job.reading.rgb, job.encoding.precision
        cover = map_scene(model, support, scene, bands=bands, precision=precision, **options)
        picture = alike(model, support, as_image(scene, bands))[1].read(0, OVERVIEW_SIDE)
        contents = (
            cover.geotiff(scene),
            cover_png(cover, picture, scene.overview[1], scene.names[0]),
        )
    with outputs.writing():
        for path, content in zip(job.files, contents, strict=True):
            write_atomically(path, content)
    tiles = {"tile": [cover.across.side, cover.down.side], "tiles": int((cover.labels >= 0).sum())}
    return result_of(job, model) | tiles | {"shares": cover.shares()}
