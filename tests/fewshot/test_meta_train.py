"""Episodic training, its files, and the commands around it."""

import json
import signal
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from safetensors import safe_open
from torch import nn
from torch.testing import assert_close

from dnc_ext import load_adapter, load_images, prepare, save_adapter
from dnc_ext.data import split_classes
from dnc_ext.errors import DncError, InputError
from dnc_ext.experiments.explain import explain
from dnc_ext.experiments.grid.grid_file import read_grid
from dnc_ext.experiments.meta_train import curriculum_of
from dnc_ext.fewshot import CTX, DSN, FRN, ProtoNet, Score, load_head
from dnc_ext.fewshot.episodes import draw_epoch
from dnc_ext.fewshot.heads import build_head
from dnc_ext.inference import embed, embed_maps
from dnc_ext.models import build, load_backbone, save_weights
from dnc_ext.recipes import episodic, meta_train
from dnc_ext.recipes.episodic import Curriculum, Episodic, Epochs
from dnc_ext.settings.research import GRIDS, MetaTrain
from tests.pictures import class_folders

SMALL = {"ways": 2, "shots": 2, "queries": 3, "epochs": 2, "size": 8, "validation_episodes": 4}
FLAGS = "--split", "2/2/2", "--shots", 5, "--queries", 5, "--epochs", 1, "--episodes", 10


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return class_folders(tmp_path_factory.mktemp("data"), classes=6, images=21)


@pytest.fixture(scope="module")
def split(data):
    return split_classes(data, (2, 2, 2))


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "conv4.safetensors"
    save_weights(build("conv4", pretrained=False), "conv4", path)
    return path


def tiny(head=FRN, **options):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 6, 3, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.Dropout(0.1)
    return nn.Sequential(*layers), head(6, True, **options)


def state(*modules):
    return {key: value.clone() for key, value in nn.ModuleList(modules).state_dict().items()}


def test_an_epoch_uses_no_image_twice_and_ends_when_classes_run_out():
    labels = np.random.default_rng(0).permutation(np.repeat(range(5), [40, 23, 9, 4, 3]))
    episodes = draw_epoch(labels, 2, 4, np.random.default_rng(0))
    assert len(np.unique(episodes)) == episodes.size
    drawn = labels[episodes]
    assert (drawn == drawn[..., :1]).all()
    assert (drawn[:, 0, 0] != drawn[:, 1, 0]).all()
    assert (np.bincount(np.delete(labels, episodes.ravel())) >= 4).sum() < 2


def test_classes_are_drawn_in_proportion_to_their_images():
    labels, rng = np.repeat(range(3), [6, 3, 1]), np.random.default_rng(0)
    firsts = [labels[draw_epoch(labels, 2, 1, rng)[0, 0, 0]] for _ in range(1000)]
    assert np.bincount(firsts) / 1000 == pytest.approx([0.6, 0.3, 0.1], abs=0.05)


def test_published_budgets_and_schedule():
    def budget(**settings):
        found = curriculum_of(MetaTrain.of(data=Path(), out=Path(), **settings), 100)
        return found.ways, found.epochs, found.stages

    assert (budget(), budget(shots=1)[0]) == ((20, 800, 2), 30)
    assert (budget(layout="pets")[0], budget(layout="pets", shots=1)[0]) == (10, 15)
    assert (budget(model="resnet12"), budget(model="resnet12", shots=1)[0]) == ((10, 1200, 3), 15)
    recipe = Episodic.__new__(Episodic)
    recipe.curriculum = Curriculum(2, 1, 1, 1200, 3, 20)
    recipe.epochs = Epochs(torch.arange(8) % 2, recipe.curriculum, 0)  # two episodes an epoch
    rates = [recipe.schedule(2 * epoch) for epoch in (0, 399, 400, 799, 800, 1199)]
    assert rates == pytest.approx([1, 1, 0.1, 0.1, 0.01, 0.01])


@pytest.mark.parametrize(
    ("kind", "options"), [(ProtoNet, {}), (DSN, {}), (DSN, {"affine": True}), (CTX, {}), (FRN, {})]
)
def test_every_weight_trains(split, kind, options):
    model, head = tiny(kind, **options)
    before = state(model, head)
    meta_train(model, head.eval(), split.train, split.val, **SMALL)
    unchanged = [key for key, value in state(model, head).items() if value.equal(before[key])]
    assert unchanged == ["1.gamma"] * bool(options)
    assert not head.training


def test_the_auxiliary_loss_is_added(split):
    class Penalised(FRN):
        def auxiliary_loss(self, support):
            return super().auxiliary_loss(support) + 3

    plain, penalised = (
        meta_train(*tiny(kind), split.train, split.val, **SMALL).losses[0]
        for kind in (FRN, Penalised)
    )
    assert penalised == pytest.approx(plain + 3)


def test_the_best_validated_weights_are_kept(split, monkeypatch):
    modules, seen, means = tiny(), [], iter([50, 70, 60])

    def validate(*_, **__):
        seen.append(state(*modules))
        return {"": Score((next(means),), None)}

    monkeypatch.setattr(episodic, "evaluate_head", validate)
    options = SMALL | {"epochs": 5, "validate_every": 2}
    training = meta_train(*modules, split.train, split.val, **options)
    assert training.findings == {"validation": 70, "best_epoch": 4}
    assert len(seen) == 3
    assert_close(state(*modules), seen[1], rtol=0, atol=0)


@pytest.mark.parametrize("pretrained", [False, True])
def test_a_stopped_training_resumes_to_the_same_bits(split, tmp_path, pretrained):
    options = SMALL | {"validate_every": 1, "pretrained": pretrained}
    whole = tiny()
    expected = meta_train(*whole, split.train, split.val, **options)
    assert (whole[0][1].num_batches_tracked == 0) == pretrained
    taken = []

    def stopping(step, loss):
        taken.append(step)
        if step == 6:
            signal.raise_signal(signal.SIGINT)

    options |= {"checkpoint": tmp_path / "checkpoint", "on_step": stopping}
    with pytest.raises(KeyboardInterrupt):
        meta_train(*tiny(), split.train, split.val, **options)
    resumed = tiny()
    assert meta_train(*resumed, split.train, split.val, **options) == expected
    assert taken == list(range(1, expected.steps + 1))
    assert_close(state(*resumed), state(*whole), rtol=0, atol=0)
    with pytest.raises(InputError, match="a run with head"):
        meta_train(*tiny(DSN), split.train, split.val, **options)


@pytest.mark.parametrize("pretrained", [False, True])
def test_divergence_leaves_the_weights_as_they_were(split, pretrained):
    modules, options = tiny(ProtoNet), SMALL | {"pretrained": pretrained}
    before = state(*modules)
    with pytest.raises(DncError, match="try a lower learning rate"):
        meta_train(*modules, split.train, split.val, learning_rate=1e20, **options)
    assert_close(state(*modules), before, rtol=0, atol=0)


def test_a_bad_precision_is_refused_before_any_image_is_decoded(data):
    train, val, _ = split_classes(data, (2, 2, 2))
    progress = Mock()
    with pytest.raises(InputError, match="precision must be"):
        meta_train(*tiny(), train, val, precision="half", progress=progress, **SMALL)
    progress.assert_not_called()


def test_maps_pool_to_the_features_within_a_limit(split, monkeypatch):
    model, _ = tiny()
    maps = embed_maps(model, split.test, size=8)
    assert_close(maps.mean((2, 3)), embed(model, split.test, size=8))
    assert_close(embed_maps(nn.Identity(), split.test, size=8, mirror=True).flip(-1),
                 embed_maps(nn.Identity(), split.test, size=8))  # fmt: skip
    monkeypatch.setattr("dnc_ext.inference.feature_rows.MAX_FEATURE_BYTES", 4 * maps.numel() - 1)
    with pytest.raises(InputError, match="maps of 42 images"):
        embed_maps(model, split.test, size=8)


@pytest.mark.parametrize(
    ("head", "method"), [("dsn-affine+tdm", None), ("frn+tdm", "atoms"), ("ctx+tdm", "frozen")]
)
def test_the_saved_file_reloads_to_the_same_accuracy(dnc, data, pretrained, tmp_path, head, method):
    source = ("--model", pretrained) if method else ()
    flags = *FLAGS, *source, *(("--method", method) if method else ()), "--size", 16
    assert "Gain, paired" in dnc("meta-train", data, "--out", tmp_path, "--head", head, *flags).out
    assert {path.name for path in tmp_path.iterdir()} == {"model.safetensors", "result.json"}
    saved, result = (
        tmp_path / "model.safetensors",
        json.loads((tmp_path / "result.json").read_text()),
    )
    flags = "--head", saved, *source, "--ways", 2, "--episodes", 10
    again = json.loads(dnc("eval", data, *flags, "--json").out)
    assert again["accuracy"] == result["accuracy"]["trained"]
    assert again["images"]["classes"] == result["classes"]["test"]
    assert "too few for 5 ways" in dnc("eval", data, "--head", saved, status=1).err
    assert "of 6 classes" in dnc("eval", data, *flags, "--all-classes").err
    assert "already exists" in dnc("meta-train", data, "--out", tmp_path, status=1).err
    if method:
        before = embed(load_backbone(pretrained), load_images(data), size=16)
        after = embed(load_adapter(load_backbone(pretrained), saved), load_images(data))
        assert after.equal(before) == (method == "frozen")
        assert not load_head(saved).head.tdm.query.reduce.weight.eq(0).all()
    if method == "atoms":
        printed = dnc("explain", data, *flags[:-2], "--out", tmp_path / "episode.png", "--json")
        drawn = json.loads(printed.out)
        assert len(drawn["weights"]) == len(drawn["guesses"]) == len(set(drawn["classes"]))
        assert np.asarray(Image.open(tmp_path / "episode.png").convert("L")).std() > 20


def test_eval_scores_an_adapter_with_a_classifier_or_an_untrained_head(
    dnc, data, pretrained, tmp_path
):
    model = load_backbone(pretrained)
    prepare(model, "norm")
    save_adapter(model, tmp_path / "adapter.safetensors")
    flags = "eval", data, "--model", pretrained, "--size", 16, "--episodes", 5, "--queries", 4

    def accuracy(*more):
        return json.loads(dnc(*flags, *more, "--json").out)["accuracy"]

    assert accuracy("--adapter", tmp_path / "adapter.safetensors") == accuracy()
    assert list(accuracy("--head", "frn", "--shots", 3)) == ["3-shot"]
    assert accuracy("--head", "protonet")["5-shot"]["mean"] > 40
    assert "is untrained" in dnc(*flags, "--head", "ctx").err
    assert "holds no head" in dnc(*flags, "--head", pretrained, status=1).err
    assert "not both" in dnc(*flags, "--head", "frn", "--classifier", "probe", status=1).err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--head", "frn+x"), "unknown head 'frn+x'"),
        (("--ways", 3), "3-way episodes need 3 classes"),
        (("--queries", 17), "has 21 labeled images"),
        (("--epochs", 0), "epochs must be a whole number from 1"),
        (("--size", 8), "cannot take images of size 8"),
        (("--learning-rate", -1), "must be a positive number"),
        (("--model", "conv4", "--method", "atoms"), "takes no --method"),
        (("--split", "3/2/2"), "cannot split 6 classes"),
        (("--head", "dsn-affine", "--shots", 1), "shots must be a whole number from 2"),
    ],
)
def test_refusals_come_before_any_work(dnc, data, tmp_path, flags, message):
    printed = dnc("meta-train", data, "--out", tmp_path / "run", *FLAGS, *flags, status=1).err
    assert message in printed
    assert printed.count("\n") == 1
    assert not (tmp_path / "run").exists()


def test_eval_knows_every_layout_in_any_case(dnc, data):
    assert "test classes of the split" in dnc("eval", data, "--layout", "CUB", status=1).err
    assert "miniimagenet, pets" in dnc("eval", data, "--layout", "pet", status=1).err


def test_torchrun_is_refused(dnc, data, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "without torchrun" in dnc("meta-train", data, "--out", tmp_path, *FLAGS, status=1).err


def test_a_bad_training_image_is_named_before_any_score(dnc, tmp_path, monkeypatch):
    data = class_folders(tmp_path / "data", classes=6, images=21)
    bad = data / split_classes(data, (2, 2, 2)).train.names[0]
    bad.write_text("not an image")
    monkeypatch.delattr("dnc_ext.experiments.meta_train.evaluate_head")
    assert bad.name in dnc("meta-train", data, "--out", tmp_path / "run", *FLAGS, status=1).err


def test_a_picture_replaces_no_file(dnc, data, tmp_path):
    (out := tmp_path / "mine.png").write_text("mine")
    assert "already exists" in dnc("explain", data, "--head", "frn+tdm", "--out", out, status=1).err
    assert out.read_text() == "mine"


def test_head_files_of_format_1_load_and_others_are_refused(tmp_path):
    stored = Path(__file__).with_name("head1.safetensors")
    head, seen, in_adapter = load_head(stored)
    assert (type(head), head.options["tdm"], seen, in_adapter) == (FRN, True, ["a", "é"], True)
    assert head.log_gain.item() == 0.5
    with safe_open(stored, "pt") as file:
        metadata = file.metadata()
    for change, message in (({"format": 2}, "newer head format"), ({"kind": "ctx"}, "is damaged")):
        manifest = json.dumps(json.loads(metadata["dnc_ext.head"]) | change)
        tensors = safetensors.torch.load_file(stored)
        safetensors.torch.save_file(tensors, tmp_path / "file", {"dnc_ext.head": manifest})
        with pytest.raises(InputError, match=message):
            load_head(tmp_path / "file")
    (tmp_path / "file").write_bytes(stored.read_bytes()[:-9])
    with pytest.raises(InputError, match="cut off"):
        load_head(tmp_path / "file")


def test_the_picture_shows_each_class_with_its_own_weights():
    head, maps = build_head("protonet+tdm", 6).eval(), torch.rand(3, 2, 6, 4, 5)
    found, weights = explain(head, maps), head.channel_weights(maps[:, :1], maps[:, 1])
    assert_close(found.weights[2], weights[2, 2])
    assert_close(found.plain[2, 1], maps[2, 1].norm(dim=0))
    assert_close(found.weighted[2, 1], (maps[2, 1] * weights[2, 2, :, None, None]).norm(dim=0))


def test_the_shipped_grid_reaches_each_published_figure_once():
    cells = read_grid(GRIDS["tdm"].read_text())
    figures = {
        (cell.dataset, cell.training.head, shots): figure
        for cell in cells
        for shots, figure in cell.published(None).items()
    }
    assert sum(len(cell.published(None)) for cell in cells) == len(figures) == 48
    assert figures["dogs", "ctx+tdm", "5-shot"] == 75.77
    gains = [
        round(figures[data, "frn+tdm", shots] - figures[data, "frn", shots], 2)
        for data in ("cars", "dogs", "pets")
        for shots in ("1-shot", "5-shot")
    ]
    assert gains == [5.03, 2.87, 2.15, 0.49, 4.45, 1.27]  # the last six that `dnc compare` tests


def test_a_grid_of_heads_gives_paired_gains(dnc, tmp_path):
    class_folders(tmp_path / "leaves", classes=12, images=21)
    settings = "size = 16\nepochs = 1\nepisodes = 4\n"
    text = f'format = 1\nkind = "meta-train"\ndataset = "leaves"\nhead = "dsn+tdm"\n{settings}'
    (tmp_path / "grid.toml").write_text(text)
    out = dnc(
        "benchmark", tmp_path / "grid.toml", "--data", tmp_path, "--out", tmp_path / "out"
    ).out
    assert out.count("finished") == 2
    assert "5-shot_gain_ci95" in (tmp_path / "out/grid.csv").read_text()
    assert not any((tmp_path / "out").rglob("*.checkpoint"))
