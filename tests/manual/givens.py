"""What a page takes for granted: each function writes its files, and returns its Python names."""

from pathlib import Path

import pytest
import tifffile
import torch

from dnc_ext import conform, load_images, prepare, save_adapter
from dnc_ext.models import load_backbone, save_weights
from tests import scenes
from tests.pictures import save


def source():
    return load_backbone("resnet18.a1_in1k")


def prepared():
    prepare(model := source())
    return model


def model_and_images():
    unlabeled, labeled = load_images("eurosat").split(40)
    return {"model": source(), "unlabeled": unlabeled, "labeled": labeled.at_most(20)}


def backbones(monkeypatch):
    import torchvision

    def unpublished(weights, *_, **__):
        return torchvision.models.resnet18().state_dict()

    monkeypatch.setattr(torchvision.models.ResNet18_Weights, "get_state_dict", unpublished)
    torch.save(source().state_dict(), "mine.pth")
    save_weights(source(), "resnet50", Path("downloaded/model.safetensors"))


def finetune(monkeypatch):
    Path("labeled").symlink_to("caltech101")


def heads(monkeypatch):
    Path("results.csv").write_text("frn,frn+tdm\n70.1,71.3\n85.2,85.9\n60.4,60.2\n77.0,78.5\n")


def how_to_map(monkeypatch):
    pytest.importorskip("pyogrio")
    for name in "scene.tif", "next.tif":
        scenes.geotiff(name, scenes.values())
    scenes.geojson(Path("points.geojson"))
    save(Path("cells/a.png"), scenes.values(3))
    save(Path("strokes/a.png"), scenes.strokes())


def images(monkeypatch):
    Path("crops").symlink_to("caltech101")
    rows = (f"{name},{n % 9}\n" for n, name in enumerate(load_images("crops").names))
    Path("groups.csv").write_text("".join(["file,observation\n", *rows]))


def maps(monkeypatch):
    pytest.importorskip("rasterio")
    sensors(monkeypatch)
    conform(model := prepared(), load_images("tiles", bands="4,3,2"), steps=0)
    save_adapter(model, "tiles.safetensors")


def methods(monkeypatch):
    for name in ("eurosat", "crops"):
        save_adapter(prepared(), f"{name}.safetensors")


def recipes(monkeypatch):
    return model_and_images() | {"prepare": prepare, "conform": conform, "load_images": load_images}


def sensors(monkeypatch):
    layout = {"photometric": "minisblack", "planarconfig": "contig"}
    for name, side in [(f"tiles/{i % 2}/{i}", 16) for i in range(6)] + [("scene", 48)]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        values = torch.randint(4096, (side, side, 13)).numpy().astype("u2")
        tifffile.imwrite(f"{name}.tif", values, **layout)


def unusual(monkeypatch):
    Path("parts").symlink_to("photos/2024/may")
    Path("passed").symlink_to("photos/2024/june")


GIVENS = {
    "docs/backbones.md": backbones,
    "docs/heads.md": heads,
    "docs/how-to/finetune.md": finetune,
    "docs/how-to/unusual.md": unusual,
    "docs/how-to/map.md": how_to_map,
    "docs/images.md": images,
    "docs/maps.md": maps,
    "docs/methods.md": methods,
    "docs/recipes.md": recipes,
    "docs/sensors.md": sensors,
}
