"""`dnc map`: by pixels from drawn labels, or by tiles from labeled tiles."""

import logging
import math
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from torch import nn

from dnc_ext import archive
from dnc_ext.commands.shared.encoding import stored_classifier
from dnc_ext.commands.shared.outputs import Outputs
from dnc_ext.commands.shared.stages import ready_model, result_of
from dnc_ext.commands.shared.support import load_support, reading_of
from dnc_ext.data import ImageSet
from dnc_ext.data.alike import alike
from dnc_ext.data.decode.band_options import Reading
from dnc_ext.data.scenes.canvas import OVERVIEW_SIDE, Canvas
from dnc_ext.data.scenes.scene import open_scene
from dnc_ext.data.scenes.scene_set import SceneSet
from dnc_ext.files import write_atomically, write_folder_atomically
from dnc_ext.inference.classifier import Classifier, support_classes
from dnc_ext.inference.maps import pixel_classifier
from dnc_ext.inference.maps.by_pixel import covers, read_alike
from dnc_ext.inference.maps.by_tile import as_image, map_scene
from dnc_ext.inference.maps.cover import Cover
from dnc_ext.inference.maps.fitting import fitted, legend_of, read_marks
from dnc_ext.inference.maps.legend import Legend
from dnc_ext.inference.maps.pixel_classifier import PixelClassifier
from dnc_ext.models import InputSpec
from dnc_ext.report.cover import cover_png
from dnc_ext.settings.everyday import Map

PICTURES = 24  # of a folder's maps

log = logging.getLogger(__name__)


def execute(job: Map) -> dict[str, Any]:
    outputs = Outputs(job)
    if job.classifier:
        by_pixels = bool(archive.peek(job.classifier.expanduser(), pixel_classifier.KIND))
    else:
        by_pixels = not job.support
    job.check_kind(by_pixels)
    return _by_pixels(job, outputs) if by_pixels else _by_tiles(job, outputs)


def _by_pixels(job: Map, outputs: Outputs) -> dict[str, Any]:
    with SceneSet(job.scene, reading_of(job.reading)) as scenes:
        classifier, spec = _loaded(job, scenes) if job.classifier else _fitted(job, scenes)
        classes = classifier.classes
        pixels, areas = np.zeros(len(classes), int), np.zeros(len(classes))
        with outputs.writing():
            if scenes.is_folder:
                write_folder_atomically(job.out, {})  # which appears once it has all the maps
            if job.save:
                classifier.save(job.save)
            found = covers(classifier, scenes, spec, True)
            for (canvas, own, cover), places in zip(found, _places(job.out, scenes), strict=True):
                image = ImageSet(canvas, reading=Reading.of(own, classifier.reference.rgb))
                _write(cover, canvas, image, *places)
                measured = cover.areas(canvas)
                pixels += cover.counts.sum(0)
                areas += math.nan if measured is None else measured

    def by_class(values: np.ndarray) -> dict[str, Any]:
        return dict(zip(classes, values.tolist(), strict=True))

    windows, held_out = classifier.windows, classifier.held_out
    result = result_of(job, windows.encoder.model)
    result["settings"] |= {"size": windows.spec.size, "tile": windows.tile}
    return result | {
        "images": len(scenes),
        "values": by_class(np.array(classifier.legend.values)),
        "pixels": by_class(pixels),
        "shares": by_class(pixels / max(pixels.sum(), 1)),
        "square_metres": None if np.isnan(areas).any() else by_class(areas),
        "held_out": held_out and asdict(held_out),
        "outside": classifier.outside,
    }


def _fitted(job: Map, scenes: SceneSet) -> tuple[PixelClassifier, InputSpec]:
    labels = [path.expanduser() for path in job.tables.labels]
    marks = read_marks(labels, scenes, job.tables.class_column, job.named_values)
    legend, network = legend_of(marks, job.named_colors), job.network
    log.info(f"Learning {len(marks.classes)} classes from {len(marks.labels):,} labeled pixels")
    model = ready_model(network.changed(size=None))
    options = job.tile, network.size, job.encoding.precision
    classifier = fitted(model, scenes, marks, legend, *options, True)
    return classifier, classifier.windows.spec


def _loaded(job: Map, scenes: SceneSet) -> tuple[PixelClassifier, InputSpec]:
    assert job.classifier
    network = job.network
    found = PixelClassifier.load(
        job.classifier,
        model=network.model,
        weights=network.weights,
        device=network.device,
        precision=job.encoding.precision,
    )
    found = replace(found, legend=found.legend.recoloured(job.named_colors))
    return found, read_alike(found, scenes)


def _by_tiles(job: Map, outputs: Outputs) -> dict[str, Any]:
    support = load_support(job.support, job) if job.support else None
    with open_scene(job.scene) as scene:
        bands, precision = job.reading.bands or job.reading.rgb, job.encoding.precision
        given: nn.Module | Classifier
        if support:
            legend = Legend.of(support_classes(support), None, job.named_colors)
            given = model = ready_model(job.network)
            count, image = len(support), alike(model, support, as_image(scene, bands))[1]
        else:
            assert job.classifier
            given = stored_classifier(job.classifier, job.network, job.encoding)
            legend = Legend.of(given.classes, None, job.named_colors)
            model, count = given.encoder.model, len(given.examples)
            image = given.reference.applied(as_image(scene, bands))
        log.info(f"Mapping {scene.width:,}×{scene.height:,} pixels by {count:,} labeled images")
        options: dict[str, Any] = {"tile": job.tile, "stride": job.stride, "reject": job.reject}
        cover = map_scene(given, support, scene, bands=bands, precision=precision, **options)
        cover = replace(cover, legend=legend)
        with outputs.writing():
            _write(cover, scene, image, job.out, job.out.with_suffix(".png"))
    tiles = {"tile": [cover.across.side, cover.down.side], "tiles": int((cover.labels >= 0).sum())}
    return result_of(job, model) | tiles | {"shares": cover.shares()}


def _places(out: Path, scenes: SceneSet) -> list[tuple[Path, Path | None]]:
    """Where each scene's map goes, and its picture. A folder's keep their images' names."""
    if not scenes.is_folder:
        return [(out, out.with_suffix(".png"))]
    stems = [str(PurePosixPath(name).with_suffix("")) for name in scenes.names]
    counts, step = Counter(map(str.casefold, stems)), math.ceil(len(scenes) / PICTURES)
    pairs = zip(stems, scenes.names, strict=True)
    names = (stem if counts[stem.casefold()] == 1 else name for stem, name in pairs)
    return [
        (out / f"{name}.tif", None if index % step else out / "pictures" / f"{name}.png")
        for index, name in enumerate(names)
    ]


def _write(cover: Cover, canvas: Canvas, image: ImageSet, path: Path, picture: Path | None) -> None:
    """`image` is the canvas, as the classifier read it."""
    write_atomically(path, cover.as_file(canvas))
    if picture:
        shown = image.read(0, OVERVIEW_SIDE)
        write_atomically(picture, cover_png(cover, shown, canvas.overview[1], canvas.names[0]))
