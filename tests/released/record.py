"""Records a release: its interface, and the files that it writes for a tiny model.

With a checkout of that release first on the path, and in a new folder:
python /path/to/tests/released/record.py NAME
"""

import json
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

import timm
import torch
from safetensors.torch import save_file

import dnc_ext
from dnc_ext import fewshot, load_images
from dnc_ext.cli import main
from dnc_ext.models import load_backbone, save_weights
from dnc_ext.ops.conv import timings

SOURCE = {
    "architecture": "resnet10t",
    "model_args": {"channels": [4, 4, 8, 8], "stem_width": 4, "zero_init_last": False},
    "pretrained_cfg": {"input_size": [3, 32, 32], "mean": [0.4, 0.5, 0.6], "std": [0.2] * 3},
}
# The start of the names of a set's folders and outputs, and the flags that it is adapted with.
SETS = {"": "", "bands-": "--bands all --rgb 4,3,2", "tagged-": "", "ct-": "", "mr-": ""}
TIMED_LAYER = "tf32", 64, 64, (56, 56), (3, 3)


def commands_of(start):
    model = f"--model source --adapter {start}adapter.safetensors"
    images, support = f"{start}images", f"{start}support"
    return {
        f"{start}adapter.safetensors": f"adapt {images} --model source --steps 3 {SETS[start]}",
        f"{start}features.npz": f"embed {support} {model} --no-cache",
        f"{start}predictions.csv": f"predict {images} --support {support} {model} --no-cache",
    }


def applying(command, start):
    adapter = f"{start}adapter.safetensors"
    return f"{command} --support {start}support --model source --adapter {adapter}"


COMMANDS = {
    **{out: command for start in SETS for out, command in commands_of(start).items()},
    "timm": applying("export", ""),
    "bands-timm": applying("export", "bands-"),
    "bands-model.onnx": applying("export", "bands-"),
    "map.tif": applying("map scene.tif", "tagged-"),
    "run": "run images --model source --steps 3",
    "grid": "benchmark grid.toml",
}
PARTS = {"run": "run/result.json", "grid": "grid/cells"}  # of an output, all that is kept


def adapted(start=""):
    return dnc_ext.load_adapter(load_backbone("source"), f"{start}adapter.safetensors")


def train(start, checkpoint, on_step):
    options = {"steps": 4, "precision": "float32", "checkpoint": checkpoint, "on_step": on_step}
    return dnc_ext.conform(adapted(start), load_images(f"{start}images"), "neighbors", **options)


def head_accuracy(model, head):
    images = load_images("images")
    episodes = fewshot.sample_episodes(images.labels, images.classes, shots=1, episodes=20)
    return fewshot.score_head(head, fewshot.embed_maps(model, images), episodes).mean


def write_source():
    model = timm.create_model(SOURCE["architecture"], num_classes=0, **SOURCE["model_args"])
    Path("source").mkdir()
    Path("source/config.json").write_text(json.dumps(SOURCE), encoding="utf-8")
    save_file(model.state_dict(), "source/model.safetensors")
    return model


def write_by_calls(target):
    """What no command writes as it is."""

    def interrupt(taken, _):
        if taken == 2:
            signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    for start in "", "bands-":
        with suppress(KeyboardInterrupt):
            train(start, target / f"{start}checkpoint.safetensors", interrupt)
    model, head = adapted(), fewshot.FRN(8, tdm=True).eval()
    fewshot.save_with_head(model, head, target / "head.safetensors", seen=["a", "b"])
    write_rows(target / "head.json", {"accuracy": head_accuracy(model, head)})
    table = timings.Timings("no card: these costs are made up", disabled={"patch": "it erred"})
    table.add(TIMED_LAYER, 32, {"tiled": (0.5, 0.75)})
    timings.write(target / "timings.json", table)
    model, support = load_backbone("source"), load_images("support")
    dnc_ext.prepare(model, "dc-9+loco")
    dnc_ext.conform(model, support, "simclr", steps=2)
    torch.save({"model": model, "features": dnc_ext.embed(model, support)}, target / "pickled.pt")


def write_rows(path, rows):
    lines = (f"{json.dumps(key)}: {json.dumps(row)}" for key, row in rows.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def record(target):
    from tests.released import inputs, surface

    target.mkdir()
    inputs.write_inputs()
    torch.manual_seed(0)
    save_weights(write_source(), "resnet10t", target / "weights.safetensors")
    for out, command in COMMANDS.items():
        with suppress(SystemExit):
            main([*command.split(), "--out", out])
    for name in "source", *(PARTS.get(out, out) for out in COMMANDS):
        (target / name).parent.mkdir(exist_ok=True)
        (shutil.copytree if Path(name).is_dir() else shutil.copy)(name, target / name)
    write_by_calls(target)
    write_rows(target / "names.json", surface.manual_names(Path(dnc_ext.__file__).parents[1]))
    write_rows(target / "commands.json", surface.commands())


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[2]))  # for our tests; dnc_ext is imported already
    record(Path(__file__).with_name(sys.argv[1]))
