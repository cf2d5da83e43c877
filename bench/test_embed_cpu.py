"""`embed` on decoded images, against the fastest of OpenVINO, onnxruntime and torch.

Our time includes comparing with the model, packing the weights and normalising the pixels. The
peers are compiled beforehand, and get normalised images; having no cost to spread, they get fewer.
"""

import copy
from functools import partial

import pytest

from bench import peers
from dnc_ext import embed, load_images, prepare
from dnc_ext.ops.precision import multiplies_bytes

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
]
WORK = {  # the images, and a peer's batch
    ("DINOv2-small", 126): (256, 8),
    ("DINOv2-small", 224): (80, 2),
    ("ConvNeXt-Tiny", 128): (256, 8),
    ("ResNet-18", 64): (2304, 96),
    ("ResNet-18", 224): (192, 8),
}
PEER_BATCHES = 4
TOLERANCE = {"float32": 1e-3, "auto": 1e-2, "bfloat16": 5e-2}


class Case:
    """An adapted model with its images, and the source model as the peers take it."""

    def __init__(self, title, size, folder):
        (self.count, self.batch), self.source = WORK[title, size], peers.backbone(title, size)
        prepare(adapted := copy.deepcopy(self.source))
        self.images = load_images(list(peers.photos(self.count, size)))
        spec = self.images.input_spec(self.source, size)
        self.all_x = spec.normalize(self.images.pixels(spec, progress=False)).contiguous()
        self.x = self.all_x[: PEER_BATCHES * self.batch]
        self.embed = partial(embed, adapted, size=size, progress=False)
        self.path = peers.export(self.source, (self.batch, 3, size, size), folder / "model.onnx")
        self.expected = peers.stock_torch(self.source, self.batch, "float32")(self.x)

    def error(self, found):
        return float((found - self.expected).norm() / self.expected.norm())

    def errors(self, precision, stock):
        ours = self.embed(self.images.subset(range(len(self.x))), precision=precision)
        return {"ours": self.error(ours)} | {n: self.error(run(self.x)) for n, run in stock.items()}

    def race(self, race, table, precision, stock, errors, target):
        runners = {"ours": partial(self.embed, self.images, precision=precision)}
        # Only OpenVINO runs batches side by side, and so needs several.
        given = {name: self.x if "OpenVINO" in name else self.x[: self.batch] for name in stock}
        runners |= {name: partial(run, given[name]) for name, run in stock.items()}
        calls = {"ours": self.count} | {name: len(x) for name, x in given.items()}
        notes = {name: f"errs by {error:.2%}" for name, error in errors.items()}
        options = {"peer": stock, "each": target, "rounds": 3, "calls": calls, "notes": notes}
        race(table, f"an image at {self.x.shape[-1]}", runners, ours="ours", **options)


@pytest.mark.parametrize(
    ("title", "size", "target"),
    [
        ("DINOv2-small", 126, 1.1),
        ("DINOv2-small", 224, 1.1),
        ("ConvNeXt-Tiny", 128, 1.2),
        ("ResNet-18", 64, 1.2),
        ("ResNet-18", 224, 1.2),
    ],
)
def test_embed(race, title, size, target, tmp_path):
    case, theirs = Case(title, size, tmp_path), peers.fastest_float()
    stock = {
        f"OpenVINO, {theirs}": peers.openvino(case.path, case.batch, theirs),
        "onnxruntime, float32": peers.onnxruntime(case.path, case.batch),
        f"torch, {theirs}": peers.stock_torch(case.source, case.batch, theirs),
    }
    errors = case.errors("auto", stock)
    assert errors["ours"] < TOLERANCE["auto"]
    assert max(errors[name] for name in stock) < TOLERANCE[theirs]
    case.race(race, f"CPU embed, {title}", "auto", stock, errors, target)


@pytest.mark.parametrize(("title", "size"), [("DINOv2-small", 126), ("ResNet-18", 224)])
def test_embed_in_int8(race, title, size, tmp_path):
    """NNCF calibrates on other images than the error is measured on."""
    case = Case(title, size, tmp_path)
    peer = peers.openvino(case.path, case.batch, peers.fastest_float(), case.all_x[len(case.x) :])
    errors = case.errors("int8", stock := {"OpenVINO, int8": peer})
    assert errors["ours"] <= errors["OpenVINO, int8"] / 2
    remark = "" if multiplies_bytes() else " (without VNNI, ours keeps 16 bits)"
    case.race(race, f"CPU embed in int8, {title}{remark}", "int8", stock, errors, 1.0)
