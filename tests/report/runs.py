"""The material of a run, made up: a result, a model, images and features."""

import json
from pathlib import Path

import torch
from PIL import Image
from torch import nn

from dnc_ext import prepare
from dnc_ext.adapt.surgery import atoms_of
from dnc_ext.commands.run import checks
from dnc_ext.data import ImageSet, Labels
from dnc_ext.data.decode.raster import Raster
from dnc_ext.data.listing.source import Source
from dnc_ext.report import report_page

# Of a real run, cut to its first layers.
RESULT = Path(__file__).with_name("result1.json")


class Swatches(Source):
    """A source of plain images, which notes those that are decoded."""

    max_threads = 1

    def __init__(self, classes, each):
        self.classes, self.decoded = classes, []
        self.labels = [label for label in range(len(classes)) for _ in range(each)]
        self.names = [f"{classes[label]}/{i}.png" for i, label in enumerate(self.labels)]

    def raster(self, index, request):
        self.decoded.append(index)
        return Raster(Image.new("RGB", (8, 8), (40 * self.labels[index] % 256, 120, index % 256)))

    def labeling(self):
        return Labels(self.classes, [(label,) for label in self.labels])


def result():
    content = json.loads(RESULT.read_text(encoding="utf-8"))
    for scores in *content["accuracy"].values(), content["gain"]:
        for score in scores.values():
            score["ci95_images"] = score["ci95"] + 1
    return content


def clusters(labels, noise, width=16):
    return torch.randn(int(labels.max()) + 1, width)[labels] + noise * torch.randn(
        len(labels), width
    )


def page(
    content=None,
    images=None,
    *,
    method="atoms",
    kernels=(3, 3),
    before=None,
    after=None,
    checked=None,
):
    content = content or result()
    images = images or ImageSet(Swatches(["a", "b", "c"], 6))
    content["settings"]["method"], content["images"]["classes"] = method, images.classes
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), *(nn.Conv2d(8, 8, size) for size in kernels)
    )
    prepare(model, method)
    atoms = atoms_of(model)
    for parameter in model.parameters():
        parameter.data += 0.03 * torch.randn_like(parameter) * parameter.requires_grad
    if checked is not None:
        content["check"] = checks(images, source=torch.randn_like(checked), adapted=checked)
    return report_page(
        content,
        model,
        images,
        source_features=clusters(images.labels, 3) if before is None else before,
        adapted_features=clusters(images.labels, 0.1) if after is None else after,
        source_atoms=atoms,
    )
