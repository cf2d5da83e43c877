"""A classifier's file: an adapter, with one more part beside it. docs/formats.md specifies it."""

from pathlib import PurePath
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from dnc_ext import archive
from dnc_ext.data import Labels
from dnc_ext.data.alike import Reference
from dnc_ext.data.scenes.footprint import Footprint
from dnc_ext.errors import InputError
from dnc_ext.files import StrPath
from dnc_ext.inference.examples import Examples
from dnc_ext.inference.familiarity import Familiarity
from dnc_ext.inference.linear_layer import LinearLayer
from dnc_ext.models import InputSpec

KIND, FORMAT = "classifier", 1


class Stored(NamedTuple):
    """All of a `Classifier` but its encoder, in the order of its fields."""

    layer: LinearLayer
    familiarity: Familiarity
    examples: Examples
    reference: Reference
    footprint: Footprint

    def as_part(self) -> archive.Part:
        layer, familiarity, examples, reference, footprint = self
        spec, labels = reference.spec, examples.labels
        manifest = {
            "format": FORMAT,
            "classes": layer.classes,
            "multi_label": layer.multi_label,
            "preprocessing": spec.as_json() | {"scale": spec.scale, "units": spec.units},
            "rgb": reference.rgb,
            "tile": reference.tile,
            **footprint._asdict(),
            "names": [*map(_without_folders, examples.names)],
            "labels": labels.entries,
            "groups": labels.groups,
            "digests": examples.digests,
        }
        tensors = {
            "classifier/weight": layer.weight,
            "classifier/bias": layer.bias,
            "classifier/limit": familiarity.limit,
            "labeled/features": examples.features,
            "labeled/structure": examples.structure,
            "labeled/copies": examples.copies,
            "labeled/levels": torch.from_numpy(reference.levels),
        }
        return archive.Part(KIND, manifest, tensors)


def read_classifier(path: StrPath) -> Stored:
    if archive.peek(path, "adapter") and not archive.peek(path, KIND):
        if archive.peek(path, "pixel_classifier"):
            raise InputError(f"{path} classifies pixels, not images; dnc map takes it")
        raise InputError(f"{path} holds an adapter, but no classifier; dnc fit makes one of it")
    with archive.reading(path, KIND, FORMAT) as part:
        manifest, own, labeled = part.manifest, *map(part.section, ("classifier/", "labeled/"))
        classes, multi_label = list(map(str, manifest["classes"])), bool(manifest["multi_label"])
        each = ([classes[position] for position in entry] for entry in manifest["labels"])
        labels = Labels.named(each, classes, groups=manifest["groups"], multi_label=multi_label)
        names, digests = (list(map(str, manifest[key])) for key in ("names", "digests"))
        features, structure, copies = (labeled[key] for key in ("features", "structure", "copies"))
        if not (
            len(labels)
            == len(names)
            == len(digests)
            == len(features)
            == len(structure)
            == len(copies)
            and own["weight"].shape == (*own["bias"].shape, features.shape[1])
            and len(own["bias"]) == len(classes)
        ):
            raise ValueError("the shapes of its tensors disagree")
        spec = InputSpec.from_json(manifest["preprocessing"])
        rgb, tile, metres = (_as_tuple(manifest[key]) for key in ("rgb", "tile", "metres"))
        return Stored(
            LinearLayer(classes, own["weight"], own["bias"], multi_label),
            Familiarity(F.normalize(features), labels.strata, structure, own["limit"]),
            Examples(features, labels, names, copies, structure, digests),
            Reference(spec, rgb, tile, labeled["levels"].numpy()),
            Footprint(metres, bool(manifest["edged"])),
        )


def _as_tuple(stored: list[Any] | None) -> Any:
    return stored and tuple(stored)


def _without_folders(name: str) -> str:
    """A list names its images by their paths, and an absolute one may name a user or a patient."""
    return PurePath(name).name if PurePath(name).is_absolute() else name
