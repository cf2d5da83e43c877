"""`embed` on decoded images, against the fastest of OpenVINO, onnxruntime and torch.

Our time includes tracing the model, packing its filters and normalising the pixels. The peers are
compiled beforehand, and get normalised images; having no cost to spread, they get a quarter.
"""

import copy
from functools import partial

import pytest
import torch

from bench import peers
from dnc_ext import embed, load_images, prepare

WORK = {64: (2304, 96), 224: (192, 8)}  # for each size: the images, and a peer's batch
TOLERANCE = {"float32": 5e-4, "bfloat16": 3e-2, "auto": 2e-3}  # dividing alone costs 2e-4
NARROW = "bfloat16" if peers.has_bfloat16() else "auto"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("size", WORK)
@pytest.mark.parametrize(("precision", "target"), [("float32", 1.6), (NARROW, 1.3)])
def test_embed(race, precision, target, size, tmp_path):
    (count, batch), source = WORK[size], peers.backbone("resnet18")
    prepare(adapted := copy.deepcopy(source))
    images = load_images(list(torch.randint(256, (count, 3, size, size), dtype=torch.uint8)))
    spec = images.input_spec(source, size)
    x = spec.normalize(images.pixels(spec, progress=False)[: count // 4]).contiguous()

    theirs = "float32" if precision == "auto" else precision
    path = peers.export(source, (batch, 3, size, size), tmp_path / "model.onnx")
    stock = {
        f"OpenVINO, {theirs}": peers.openvino(path, batch, theirs),
        "onnxruntime, float32": peers.onnxruntime(path, batch),
        f"torch, {theirs}": peers.stock_torch(source, batch, theirs),
    }
    ours = partial(embed, images=images, size=size, precision=precision, progress=False)
    runners = {"adapted": partial(ours, adapted), "un-adapted": partial(ours, source)}

    expected = peers.stock_torch(source, batch, "float32")(first := x[:batch])
    for name, run in runners.items():
        found = run(images=images.subset(range(batch)))
        assert (found - expected).norm() < TOLERANCE[precision] * expected.norm(), name
    for name, run in stock.items():
        assert (run(first) - expected).norm() < TOLERANCE[theirs] * expected.norm(), name

    calls = dict.fromkeys(runners, count) | dict.fromkeys(stock, len(x))
    runners |= {name: partial(run, x) for name, run in stock.items()}
    table, case = f"CPU embed, ResNet-18 in {precision}", f"an image at {size}"
    options = {"peer": stock, "each": target, "rounds": 3, "calls": calls}
    race(table, case, runners, ours=("adapted", "un-adapted"), **options)
