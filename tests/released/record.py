"""Records a release: its interface, and the files that its commands write for a tiny model.

With that release first on the path, and in a new folder: python /path/to/tests/released/record.py
"""

import json
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import timm
import torch
from dnc_ext.backbones import load_backbone, save_weights
from safetensors.torch import save_file

import dnc_ext
from dnc_ext import load_images
from dnc_ext.cli import main

sys.path.append(str(Path(__file__).parents[2]))

SOURCE = {
    "architecture": "resnet10t",
    "model_args": {"channels": [4, 4, 8, 8], "stem_width": 4, "zero_init_last": False},
    "pretrained_cfg": {"input_size": [3, 32, 32], "mean": [0.4, 0.5, 0.6], "std": [0.2] * 3},
}
GRID = """format = 1
dataset = "images"
model = "source"
recipe = "simclr"
method = ["atoms", "lora-2"]
steps = 2
episodes = 4
"""
MODEL = "--model source --adapter adapter.safetensors"
COMMANDS = {
    "adapter.safetensors": "adapt images --model source --steps 3",
    "features.npz": f"embed support {MODEL}",
    "predictions.csv": f"predict images --support support {MODEL}",
    "timm": f"export --support support {MODEL}",
    "run": "run images --model source --steps 3",
    "grid": "benchmark grid.toml",
}
KEPT = "source", "timm", "run/result.json", "grid/cells", *list(COMMANDS)[:3]


def write_inputs():
    """As BMP, since a grid's cell is named by the files' lengths."""
    from tests.pictures import class_folders

    class_folders(Path("images"), suffix="bmp")
    class_folders(Path("support"), classes=3, images=3, suffix="bmp")
    Path("grid.toml").write_text(GRID, encoding="utf-8")


def pickled():
    """A trained model, and what the functions returned on the way."""
    model, images, support = load_backbone("source"), *map(load_images, ("images", "support"))
    return {
        "model": model,
        "report": dnc_ext.prepare(model, "dc-9+loco"),
        "training": dnc_ext.conform(model, support, "simclr", steps=2),
        "score": dnc_ext.evaluate(model, images, episodes=2),
        "predictions": dnc_ext.predict(model, support, support),
        "features": dnc_ext.embed(model, support),
    }


def record(target):
    from tests.released import surface

    write_inputs()
    torch.manual_seed(0)
    model = timm.create_model(SOURCE["architecture"], num_classes=0, **SOURCE["model_args"])
    Path("source").mkdir()
    Path("source/config.json").write_text(json.dumps(SOURCE), encoding="utf-8")
    save_file(model.state_dict(), "source/model.safetensors")
    for out, command in COMMANDS.items():
        with suppress(SystemExit):
            main([*command.split(), "--out", out])
    save_weights(model, "resnet10t", "weights.safetensors")
    torch.save(pickled(), "pickled.pt")
    for name in *KEPT, "weights.safetensors", "pickled.pt":
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if Path(name).is_dir() else shutil.copy)(name, target / name)
    names = {name: surface.described(surface.imported(name)) for name in surface.public_names()}
    for name, rows in ("names", names), ("commands", surface.commands()):
        lines = (f"{json.dumps(key)}: {json.dumps(row)}" for key, row in rows.items())
        (target / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    record(Path(__file__).with_name(dnc_ext.__version__))
