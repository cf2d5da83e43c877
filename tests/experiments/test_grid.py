"""`dnc benchmark`, on a tiny model and tiny images."""

import csv
import json
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import timm
import torch
from filelock import FileLock
from safetensors.torch import save_file

from dnc_ext import conform, evaluate, load_images, merge, models, prepare
from dnc_ext.cli import main
from dnc_ext.commands import adapt as adapting
from dnc_ext.experiments.grid import adaptation, paper
from dnc_ext.experiments.grid.workbench import Workbench
from dnc_ext.ops import native
from dnc_ext.recipes import RECIPES
from dnc_ext.settings.research import Benchmark
from tests.pictures import class_folders, save

TINY = {
    "format": 1,
    "dataset": "leaves",
    "unlabeled": 6,
    "size": 16,
    "steps": 2,
    "episodes": 8,
    "recipe": "simclr",
}


def tiny_weights(path, seed=0):
    torch.manual_seed(seed)
    model = timm.create_model("test_resnet", zero_init_last=False)
    save_file(model.state_dict(), path, {"model": "test_resnet"})
    return str(path)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    class_folders(root / "leaves", images=24)
    tiny_weights(root / "tiny.safetensors")
    return root


class Command:
    def __init__(self, folder, data, capsys):
        self.grid, self.out, self.data, self.capsys = (
            folder / "g.toml",
            folder / "out",
            data,
            capsys,
        )

    def arguments(self, *flags, **keys):
        """Writes the grid. A key set to None is left out."""
        keys = TINY | {"model": str(self.data / "tiny.safetensors")} | keys
        lines = (f"{key} = {json.dumps(value)}" for key, value in keys.items() if value is not None)
        self.grid.write_text("\n".join(lines))
        places = ["--data", self.data, "--out", self.out, "--device", "cpu"]
        return list(map(str, ["benchmark", self.grid, *places, *flags]))

    def __call__(self, *flags, **keys):
        self.capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(self.arguments(*flags, **keys))
        self.printed, log = self.capsys.readouterr()
        self.log = log.splitlines()
        self.ran = [line.partition(": ")[2] for line in self.log if line.startswith("Cell ")]
        return stop.value.code

    def rows(self):
        with (self.out / "g.csv").open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    def tables(self):
        return [(self.out / f"g.{suffix}").read_bytes() for suffix in ("csv", "md", "tex")]


@pytest.fixture
def dnc(tmp_path, data, capsys):
    native.library("cpu")
    return Command(tmp_path, data, capsys)


def test_json_lists_the_cells(dnc):
    for flags, status in (("--check",), "pending"), ((), "finished"):
        assert dnc("--json", *flags) == 0
        assert {cell["status"] for cell in json.loads(dnc.printed)["cells"]} == {status}


def test_tables_hold_what_the_library_gives(dnc, data):
    assert dnc(method=["atoms", "norm"], seed=[0, 1]) == 0
    rows = dnc.rows()
    assert [row["method"] for row in rows] == ["un-adapted", "atoms", "atoms", "norm", "norm"]
    assert len(dnc.ran) == 5

    unlabeled, labeled = load_images(data / "leaves").split(6)
    model = models.load_backbone(data / "tiny.safetensors")
    before = evaluate(model, labeled, shots=1, episodes=8, size=16)
    report = prepare(model, seed=1)
    losses = conform(model, unlabeled, "simclr", steps=2, size=16, seed=1).losses
    after = evaluate(model, labeled, shots=1, episodes=8)
    gain = after.gain_over(before)
    assert float(rows[0]["1-shot"]) == pytest.approx(before.mean)
    names = "1-shot", "1-shot_ci95", "1-shot_gain", "1-shot_gain_ci95", "first_loss", "last_loss"
    assert [float(rows[2][name]) for name in (*names, "trainable")] == pytest.approx(
        [after.mean, after.ci95, gain.mean, gain.ci95, *losses, report.trainable]
    )
    assert rows[2]["loss_falls"] == str(losses[1] < losses[0])
    assert rows[2]["merged_equals_adapter"] == "True"

    mean = (float(rows[1]["1-shot"]) + after.mean) / 2
    _, markdown, latex = (table.decode() for table in dnc.tables())
    assert dnc.printed == markdown
    assert f"{mean:.2f} ± " in markdown
    assert rf"atoms & simclr & {mean:.2f} $\pm$ " in latex


def test_only_cells_whose_inputs_changed_run_again(dnc, data, tmp_path):
    dnc.data = shutil.copytree(data, tmp_path / "copy")
    assert (dnc(), len(dnc.ran)) == (0, 2)
    tables = dnc.tables()
    assert (dnc(), dnc.ran, dnc.tables()) == (0, [], tables)
    assert (dnc(steps=3), dnc.ran) == (0, ["dataset leaves, method atoms, recipe simclr"])

    def finished(**keys):
        assert dnc("--check", **keys) == 0
        return dnc.log[-1].partition("of which ")[2][0]

    assert [finished(), finished(l1=0), finished(classifier="centroid")] == ["2", "1", "0"]
    tiny_weights(dnc.data / "tiny.safetensors", seed=1)
    assert finished() == "0"
    tiny_weights(dnc.data / "tiny.safetensors")
    assert finished() == "2"
    save(dnc.data / "leaves" / "class 0" / "new.png")
    assert finished() == "0"


KILLED_IN_THE_FOURTH_STEP = """
import itertools, os, signal, sys
from dnc_ext.cli import main
from dnc_ext.recipes import RECIPES
from dnc_ext.training import checkpoint

checkpoint.SAVE_SECONDS = checkpoint.PATIENCE = 0
calls, loss = itertools.count(1), RECIPES["simclr"].loss
RECIPES["simclr"].loss = lambda *arguments: (
    os.kill(os.getpid(), signal.SIGKILL) if next(calls) == 4 else loss(*arguments)
)
main(sys.argv[1:])
"""


def test_killing_a_grid_and_starting_again_gives_the_same_tables(dnc, monkeypatch):
    keys = {"method": ["atoms", "lora-2"]}
    assert dnc(**keys) == 0
    tables = dnc.tables()
    shutil.rmtree(dnc.out)
    command = ["-c", KILLED_IN_THE_FOURTH_STEP, *dnc.arguments(**keys)]
    killed = subprocess.run([sys.executable, *command], capture_output=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr

    steps, loss = [], RECIPES["simclr"].loss
    monkeypatch.setattr(RECIPES["simclr"], "loss", lambda *each: steps.append(1) or loss(*each))
    assert dnc(**keys) == 0
    assert (len(dnc.ran), len(steps), dnc.tables()) == (1, 1, tables)
    assert not list(dnc.out.glob("work/*.checkpoint"))


def test_failed_cell_spares_the_others_and_is_tried_again(dnc, monkeypatch):
    def fragile(model, method, **options):
        if method == "norm":
            raise RuntimeError("device lost\nsecond line")
        return prepare(model, method, **options)

    monkeypatch.setattr(adapting, "prepare", fragile)
    assert dnc(method=["norm", "atoms"]) == 1
    assert [row["status"] for row in dnc.rows()] == ["finished", "failed", "finished"]
    assert dnc.log[-1].startswith("error: 1 of 3 cells failed")
    assert dnc.log[-1].endswith("RuntimeError: device lost")
    assert len(dnc.ran) == 3
    monkeypatch.undo()
    assert (dnc(method=["norm", "atoms"]), len(dnc.ran)) == (0, 1)


def test_source_set_reaches_only_the_recipes_that_take_one(dnc):
    assert dnc(recipe=["simclr", "dynamic-distillation"], source="leaves", source_per_class=2) == 0
    assert [row["source"] for row in dnc.rows()] == ["", "", "leaves"]
    assert "5 source classes" in dnc.rows()[2]["notes"]


def test_wrong_merge_shows_in_the_table(dnc, monkeypatch):
    def wrong(model):
        model.bn1.weight.data.mul_(1.1)
        return merge(model)

    monkeypatch.setattr(adaptation, "merge", wrong)
    assert dnc() == 0
    assert dnc.rows()[1]["merged_equals_adapter"] == "False"


def test_ranks_skip_a_held_cell_and_rank_0_takes_it_over(dnc, monkeypatch):
    assert dnc() == 0
    tables, key = dnc.tables(), dnc.rows()[1]["cell"]
    shutil.rmtree(dnc.out)
    (dnc.out / "work").mkdir(parents=True)
    lock, holder = FileLock(dnc.out / "work" / f"{key}.lock"), ThreadPoolExecutor(1)
    holder.submit(lock.acquire).result()
    monkeypatch.setenv("RANK", "1")
    assert (dnc(), dnc.ran, dnc.printed) == (0, ["dataset leaves, method un-adapted"], "")
    assert not (dnc.out / "g.csv").exists()
    monkeypatch.setenv("RANK", "0")
    holder.submit(lambda: (time.sleep(0.4), lock.release()))
    assert (dnc(), len(dnc.ran), dnc.tables()) == (0, 1, tables)


def test_papers_figure_stands_beside_ours(dnc, data, tmp_path, monkeypatch):
    dnc.data = shutil.copytree(data, tmp_path / "copy")
    for label in range(5):
        source = data / "leaves" / f"class {label}"
        shutil.copytree(source, dnc.data / "cub" / "images" / f"00{label}.Bird")
    rows = [
        row | {"model": row["model"].replace("resnet18", "test_resnet")} for row in paper.rows()
    ]
    monkeypatch.setattr(paper, "rows", lambda: rows)
    with pytest.warns(match="differ from the published"):
        load_images(dnc.data / "cub", layout="cub")
    assert dnc("--dataset", "cub", dataset=["cub", "leaves"], method="dc-9", unlabeled=0.05) == 0
    assert [row["5-shot_paper"] for row in dnc.rows()] == ["", "70.25"]
    assert "(46.34) |" in dnc.printed
    assert "(192,340) |" in dnc.printed


@pytest.mark.filterwarnings("ignore:dividing loses")
def test_error_of_division(dnc, data):
    keys = dict.fromkeys(TINY.keys() - {"format"}) | {"kind": "divide", "method": "dc-6"}
    assert dnc(**keys) == 0
    source = models.load_backbone(data / "tiny.safetensors")
    model = models.load_backbone(data / "tiny.safetensors")
    names = [layer.name for layer in prepare(model, "dc-6").divided]
    wanted, found = (
        torch.cat([each.get_submodule(name).weight.detach().flatten() for name in names])
        for each in (source, model)
    )
    (row,) = dnc.rows()
    errors = [
        float((found - wanted).square().mean()),
        float((found - wanted).norm() / wanted.norm()),
    ]
    assert [float(row["mean_squared_error"]), float(row["relative_error"])] == pytest.approx(
        errors, rel=1e-4
    )


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"method": ["atoms", "lora"]}, "unknown method 'lora'"),
        ({"recipe": ["simclr", "moco"]}, "unknown recipe 'moco'"),
        ({"recipe": "startup"}, "needs --source, or that key"),
        ({"recipe": "startup", "source": "zebras"}, "zebras: No such file"),
        ({"protocol": "mine"}, "unknown protocol"),
        ({"classifier": "svm"}, "unknown classifier 'svm'"),
        ({"l1": [0, -1]}, "l1"),
        ({"learning_rate": 0}, "learning_rate must be"),
        ({"dataset": ["leaves", "zebras"]}, "zebras: No such file"),
        ({"dataset": ["leaves", "isic"]}, "must hold ISIC2018_Task3_Training_GroundTruth.csv"),
        ({"unlabeled": [6, 0.5]}, "an episode needs 20"),
        ({"unlabeled": 1}, "training needs two"),
        ({"model": "absent.pth"}, "no weights file absent.pth"),
        ({"methods": "atoms"}, "cannot use the grid g: unknown key 'methods'"),
    ],
)
def test_bad_grid_is_refused_before_any_work(dnc, keys, cause):
    assert (dnc(**keys), dnc.out.exists()) == (1, False)
    (line,) = dnc.log
    assert cause in line


def test_lack_of_room_names_the_key_that_helps(dnc, monkeypatch):
    monkeypatch.setattr("dnc_ext.data.decoder.MAX_MEMORY_BYTES", 100 * 16 * 16 * 3)
    monkeypatch.setattr("shutil.disk_usage", lambda folder: SimpleNamespace(free=0))
    assert dnc("--check") == 1
    assert "set labeled_per_class" in dnc.log[-1]
    assert (dnc("--check", labeled_per_class=20), dnc.out.exists()) == (0, False)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "remove it"),
        ('{"format": 1, "status": "finished"}', "remove it"),
        ('{"format": 2}', "upgrade"),
    ],
)
def test_unreadable_cell_is_named_and_kept(dnc, text, cause):
    assert dnc(**dict.fromkeys(TINY.keys() - {"format"}), kind="divide") == 0
    (record,) = (dnc.out / "cells").iterdir()
    record.write_text(text)
    assert dnc(**dict.fromkeys(TINY.keys() - {"format"}), kind="divide") == 1
    assert (str(record) in dnc.log[-1], cause in dnc.log[-1]) == (True, True)
    assert record.read_text() == text


def test_workbench_keeps_one_sets_pixels(data):
    bench = Workbench(Benchmark(grid="quick", data=data, out=Path()), Path())
    first = bench.task("leaves", 6, None, 2, 8)
    assert bench.task("leaves", 6, None, 2, 8) is first
    bench.task("leaves", 6, None, 2, 16)
    assert bench.task("leaves", 6, None, 2, 8).labeled is not first.labeled
