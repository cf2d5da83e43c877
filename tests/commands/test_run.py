"""`dnc run`, on a tiny model and tiny images."""

import io
import json
import os
import socket
import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch

from dnc_ext import conform, evaluate, load_adapter, load_images, models, prepare, report
from dnc_ext.commands import run as running
from dnc_ext.inference import episode_classifiers as classifiers
from dnc_ext.ops import native
from tests.pictures import class_folders, save

FILES = ["adapter.safetensors", "report.html", "result.json"]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "runs" / "[bold]first"


@pytest.fixture
def dnc_run(dnc, monkeypatch, weights, out):
    """Returns the exit status, standard output, and the lines of standard error."""
    native.library("cpu")
    monkeypatch.setattr(classifiers, "EPOCHS", 5)
    monkeypatch.setattr(running, "report_page", lambda *_, **__: "")  # it takes a second

    def run(*arguments, size=("--size", 16)):
        quick = ["--model", weights, "--unlabeled", 12, "--steps", 2, "--device", "cpu", *size]
        return dnc("run", "--out", out, *quick, *arguments)

    return run


def result_in(out):
    return json.loads((out / "result.json").read_text())


def test_result_and_table_are_what_the_adapter_scores(dnc_run, data, weights, out, monkeypatch):
    monkeypatch.setattr(running, "report_page", report.report_page)
    status, table, log = dnc_run(data, "--algorithm", "fused")
    assert status == 0
    assert str(out) in log[-1]
    result = result_in(out)
    assert (result["format"], result["backend"], result["settings"]["steps"]) == (1, "cpu", 2)
    assert result["algorithms"]["layer1.0.conv1"] == {"forward": "fused", "backward": "fused"}
    assert all(result["seconds"][stage] > 0 for stage in ("divide", "conform", "evaluate"))

    model, labeled = models.load_backbone(weights), load_images(data).split(12)[1]
    before = evaluate(model, labeled, shots=1, size=16, precision="auto")
    load_adapter(model, out / "adapter.safetensors", algorithm="fused")
    after = evaluate(model, labeled, shots=1, precision="auto")
    assert before != after
    for stored, score in (
        (result["accuracy"]["source"], before),
        (result["accuracy"]["adapted"], after),
        (result["gain"], after.gain_over(before)),
    ):
        assert stored["1-shot"] == {k: getattr(score, k) for k in ("mean", "ci95", "ci95_images")}
        assert f"{score.mean:.2f} ± {score.ci95_images:.2f}" in table
    page = (out / "report.html").read_text()
    assert all(name in page for name in ("layer1.0.conv1", *labeled.classes))


def test_terminal_without_unicode_still_gets_the_table(dnc_run, data, monkeypatch):
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert dnc_run(data)[0] == 0
    assert b"Gain, paired" in terminal.buffer.getvalue()


def test_without_data_the_digits_get_their_preset(dnc_run, out):
    status, printed, _ = dnc_run("--method", "norm", "--recipe", "simclr", "--json", size=())
    assert (status, result := json.loads(printed)) == (0, result_in(out))
    assert result["images"] == {"unlabeled": 12, "labeled": 1785, "classes": list("0123456789")}
    assert [result["training"][key] for key in ("size", "min_crop", "flip")] == [32, 0.8, False]
    assert result["algorithms"] == {}


@pytest.mark.filterwarnings("always::dnc_ext.errors.DncWarning")
def test_without_kernels_it_warns_once_and_says_so(dnc_run, data, out, monkeypatch):
    monkeypatch.setattr(native, "found", native.Found({"cpu": "no compiler"}))
    assert dnc_run(data, "--algorithm", "fused") == (1, "", ["error: no compiler"])
    status, _, log = dnc_run(data)
    assert status == 0
    assert [line for line in log if "no compiler" in line] == [log[0]]
    assert log[0].startswith("warning: ")
    result = result_in(out)
    assert result["backend"] == "torch"
    assert {name for plan in result["algorithms"].values() for name in plan.values()} == {
        "composed"
    }


@pytest.fixture
def refused(dnc_run, out):
    """The one line of a run that must stop before any long work, and leave nothing behind."""

    def run(*arguments):
        existed = out.parent.exists()
        status, printed, (line,) = dnc_run(*arguments)
        assert (status != 0, printed, out.parent.exists()) == (True, "", existed)
        assert line.startswith("error: ")
        return line

    return run


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--method lora", "unknown method 'lora'"),
        ("--recipe moco", "unknown recipe 'moco'"),
        ("--algorithm fast", "unknown algorithm 'fast'"),
        ("--device cuda:99", "no device 'cuda:99'"),
        ("--device gpu", "no device 'gpu'"),
        ("--model resnet19", "unknown model 'resnet19'"),
        ("--model absent.pth", "no weights file absent.pth"),
        ("--size 0", "--size must be"),
        ("--size big", "--size"),
        ("--steps -1", "--steps must be"),
        ("--seed -1", "--seed must be"),
        ("--unlabeled half", "neither a fraction"),
        ("--unlabeled 1.5", "fraction below 1 or a count"),
        ("--unlabeled 1", "training needs two"),
        ("--unlabeled 150", "leaves one side of 150 images empty"),
        ("--unlabeled 0.5", "labeled images, but an episode needs 20"),
        ("--l1 -1", "l1"),
        ("--classifier svm", "unknown classifier 'svm'"),
        ("--batch-size 1", "--batch-size must be"),
        ("--layout xray", "unknown layout 'xray'"),
        ("--layout cub", "must hold CUB_200_2011/images"),
        ("--recipe startup", "needs --source"),
        ("--recipe startup --source absent", "absent: No such file"),
        ("--protocol benchmark", "is for simclr and byol"),
        ("--source photos", "takes no --source"),
        ("--source-per-class 3", "needs --source"),
        ("--epochs 3", "--epochs"),
    ],
)
def test_bad_flag(refused, data, flags, cause):
    assert cause in refused(data, *flags.split())


def test_bad_folder(refused, tmp_path):
    folder = tmp_path / "data"
    assert f"{folder}: No such file" in refused(folder)
    folder.mkdir()
    assert "no images" in refused(folder)
    class_folders(folder)
    (folder / "class 3" / "two\nlines [red].jpg").touch()
    assert r"class 3/two\nlines [red].jpg" in refused(folder)
    save(folder / "cover.png")
    assert "cover.png" in refused(folder)


@pytest.mark.filterwarnings("always::dnc_ext.errors.DncWarning")
def test_a_rare_class_drops_from_the_episodes(dnc, dnc_run, out, tmp_path):
    folder = class_folders(tmp_path / "data", classes=4)
    save(folder / "a rare one" / "1.png")
    status, table, log = dnc_run(folder)
    assert (status, "4-way" in table) == (0, True)
    assert log[0].startswith("warning: an episode needs 20 images of a class")
    assert "'a rare one'" in log[0]
    flags = "eval", folder, "--adapter", out / "adapter.safetensors", "--episodes", 4
    assert "'a rare one' (1)" in dnc(*flags, "--ways", 4).log[0]
    assert "class 'a rare one' has 1" in dnc(*flags).refusal


@pytest.mark.parametrize(("kernel", "cause"), [(17, "images of size 16"), (1, "nothing to divide")])
def test_model_that_cannot_do_the_job(refused, data, monkeypatch, kernel, cause):
    monkeypatch.setattr(models, "load_backbone", lambda *_: torch.nn.Conv2d(3, 4, kernel))
    assert cause in refused(data)


@pytest.mark.parametrize("name", FILES)
def test_earlier_result_is_kept(refused, data, out, name):
    out.mkdir(parents=True)
    (out / name).write_text("earlier")
    assert f"{name} already exists" in refused(data)
    assert [path.read_text() for path in out.iterdir()] == ["earlier"]


def test_unwritable_out(refused, data, out):
    out.parent.touch()
    assert "cannot write to --out" in refused(data)


def test_nan_loss_ends_in_one_line_and_writes_nothing(dnc_run, data, out):
    status, printed, log = dnc_run(data, "--learning-rate", 1e30, "--precision", "float32")
    assert (status, printed, list(out.iterdir())) == (1, "", [])
    assert log[-1].startswith("error: the loss became nan")


def test_ctrl_c_exits_quietly_and_the_same_command_resumes(dnc_run, data, out, monkeypatch):
    assert dnc_run(data, "--out", out.parent)[0] == 0
    with monkeypatch.context() as patch:
        patch.setattr(running, "embed", Mock(side_effect=KeyboardInterrupt))
        assert dnc_run(data)[0] == 130
    assert [path.name for path in out.iterdir()] == ["checkpoint.safetensors"]
    status, _, log = dnc_run(data, "--seed", 1)
    assert (status, "checkpoint of a run with" in log[-1]) == (1, True)

    status, _, log = dnc_run(data)
    assert (status, any(line.endswith("after step 2") for line in log)) == (0, True)
    assert sorted(path.name for path in out.iterdir()) == FILES
    adapters = {(each / "adapter.safetensors").read_bytes() for each in (out, out.parent)}
    assert len(adapters) == 1


def test_l1_and_the_classifier_reach_the_result(dnc_run, data, weights, out):
    flags = "--recipe simclr --l1 1e-4 --classifier centroid --batch-size 4"
    assert dnc_run(data, *flags.split()).status == 0
    result = result_in(out)
    assert result["training"]["batch_size"] == 4
    model, labeled = models.load_backbone(weights), load_images(data).split(12)[1]
    expected = evaluate(model, labeled, classifier="centroid", size=16, precision="auto")
    assert result["accuracy"]["source"]["5-shot"]["mean"] == expected.mean
    errors = [layer.error for layer in prepare(model, l1=1e-4).layers]
    assert [layer["error"] for layer in result["division"]["layers"]] == errors


def test_source_images_reach_the_recipe_and_its_note_the_user(dnc_run, data, weights, out):
    flags = "--recipe", "dynamic-distillation", "--source", data, "--source-per-class", 2
    status, _, log = dnc_run(data, *flags)
    (note,) = result_in(out)["training"]["notes"]
    assert (status, f"note: {note}" in log, "5 source classes" in note) == (0, True, True)
    model, images = models.load_backbone(weights), load_images(data)
    prepare(model)
    expected = conform(
        model, images.split(12)[0], flags[1], steps=2, size=16, source=images.at_most(2)
    )
    assert result_in(out)["training"]["losses"] == pytest.approx(expected.losses, rel=1e-4)


def test_two_gloo_processes_finish_and_rank_0_alone_reports(dnc_run, data, weights, out):
    assert dnc_run(data, "--out", out.parent)[0] == 0
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    shared |= {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    flags = ["--unlabeled", "12", "--steps", "2", "--size", "16", "--device", "cpu"]
    flags += ["--model", weights]
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "dnc_ext", "run", data, "--out", out, *flags],
            env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in "01"
    ]
    try:
        printed = [process.communicate(timeout=240)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], printed
    assert ["Adapting" in text for text in printed] == [True, False]
    assert ["Gain, paired" in text for text in printed] == [True, False]
    assert sorted(path.name for path in out.iterdir()) == FILES
    together, alone = (result_in(each)["training"] for each in (out, out.parent))
    assert together["ranks"] == 2
    assert together["losses"] == pytest.approx(alone["losses"], rel=1e-3)


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True)


def test_help_has_an_example_and_does_not_wait_for_torch():
    finished = python("-X", "importtime", "-m", "dnc_ext", "run", "--help")
    assert "Example: dnc run" in finished.stdout
    assert "typer" in finished.stderr
    assert "torch" not in finished.stderr
