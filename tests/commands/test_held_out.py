"""Near copies and groups never test each other, in `check`, `predict`, `finetune` and `run`."""

import json

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch import nn

from dnc_ext import check, load_images, predict
from dnc_ext.commands import run as running
from dnc_ext.data import load_digits
from dnc_ext.errors import InputError
from dnc_ext.inference import checking
from dnc_ext.inference import episode_classifiers as classifiers
from tests.pictures import class_folders, noise, save

MODEL = nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten())


def scene(seed):
    """Broad colours, which the model sees, under a texture. Neither tells the class."""
    layers = (Image.fromarray(noise(n, n, 3, seed=[seed, n])).resize((96, 96)) for n in (4, 40))
    return Image.blend(*layers, 0.4)


def frame(seed, x=0, y=0):
    return scene(seed).crop((x, y, x + 80, y + 80))


def bursts(root, seeds=range(12), frames=4):
    for seed in seeds:
        for n in range(frames):
            save(root / "ab"[seed % 2] / f"{seed}-{n}.png", np.array(frame(seed, n % 3, n // 3)))
    return root


def burst_of(name):
    return name.rpartition("-")[0]


def table_with_groups(folder, path, group_of):
    rows = (f"{n},{n.partition('/')[0]},{group_of(n)}" for n in load_images(folder).names)
    path.write_text("\n".join(["file,class,patient", *rows]))
    return path


def number_of(name):
    return int(name.partition("/")[2].partition(".")[0])


def test_bursts_are_held_out_whole(tmp_path):
    found = check(MODEL, load_images(bursts(tmp_path)), size=32)
    assert found.accuracy.low < 50 < found.accuracy.high  # the labels are arbitrary
    assert found.accuracy.high - found.accuracy.low > 45  # of 12 draws, not 48
    assert (found.tested, found.groups) == (48, 12)
    named = [[*map(burst_of, each.labeled)] for each in found.duplicates]
    assert sorted(named) == sorted([f"{'ab'[n % 2]}/{n}"] * 4 for n in range(12))


def test_a_long_burst_is_one(tmp_path):
    bursts(tmp_path, range(2, 6), frames=1)
    for n in range(30):  # three positions, each with ten frames that are nearer to each other
        pixels = np.array(frame(0, 3 * (n % 3))) // 2 + noise(80, 80, 3, seed=n) // 64
        save(tmp_path / "a" / f"0-{n}.png", pixels)
    assert check(MODEL, load_images(tmp_path), size=32).groups == 5


def test_near_copies_in_the_test_are_left_out_and_named(tmp_path, dnc, weights):
    support = bursts(tmp_path / "support", range(6), frames=1)
    test = bursts(tmp_path / "test", range(6, 10), frames=1)
    save(test / "a" / "saved.jpg", np.array(frame(0)), quality=60)
    save(test / "b" / "small.png", np.array(frame(1).resize((56, 56))))
    save(test / "a" / "mirrored.png", np.array(ImageOps.mirror(frame(2, 2, 1))))
    save(test / "b" / "turned.png", np.rot90(frame(3)))
    save(test / "a" / "overlap.png", np.array(frame(4, 15, 10)))
    command = "check", support, "--test", test, "--model", weights, "--size", 32
    found = json.loads(dnc(*command, "--json")[1])
    assert found["tested"] == 4
    assert {each["labeled"][0]: each["test"] for each in found["duplicates"]} == {
        "a/0-0.png": ["a/saved.jpg"],
        "b/1-0.png": ["b/small.png"],
        "a/2-0.png": ["a/mirrored.png"],
        "b/3-0.png": ["b/turned.png"],
        "a/4-0.png": ["a/overlap.png"],
    }
    assert "a/saved.jpg (test)" in dnc(*command, "--out", tmp_path / "page.html")[1]
    page = (tmp_path / "page.html").read_text()
    assert "<bdi>a/0-0.png</bdi>, <bdi>a/saved.jpg</bdi> (test)" in page
    assert str(tmp_path) not in page


def test_images_that_only_resemble_each_other_stay_apart(tmp_path):
    assert check(nn.Flatten(), load_digits().at_most(15), size=8).groups == 150
    for n in range(12):  # a fixed camera
        pixels = np.array(frame(0))
        pixels[28:52, 28:52] = np.array(frame(n + 1))[:24, :24]
        save(tmp_path / "ab"[n % 2] / f"{n}.png", pixels)
    assert check(MODEL, load_images(tmp_path), size=32).groups == 12


def test_bursts_make_predict_neither_sure_nor_suspicious(tmp_path):
    new = load_images(bursts(tmp_path / "new", range(20, 60), frames=1))
    once, often = (
        predict(MODEL, load_images(bursts(tmp_path / str(n), frames=n)), new, size=32)
        for n in (1, 5)
    )
    assert (often.unfamiliar > 0.5).float().mean() < 0.25
    assert often.confidences.mean() < once.confidences.mean() + 0.08


def test_check_holds_groups_out(tmp_path):
    for n in range(48):  # the model sees only the patient's colour
        pixels = noise(3, seed=n // 4) // 2 + noise(8, 8, 3, seed=[n, 1]) // 32
        save(tmp_path / "images" / "ab"[n // 4 % 2] / f"{n}.png", pixels)
    model = nn.AdaptiveAvgPool2d(1)
    table = table_with_groups(tmp_path / "images", tmp_path / "t.csv", lambda n: number_of(n) // 4)
    images = load_images(tmp_path / "images", labels=table, group_column="patient")
    found = check(model, images, size=8)
    one_each = images.subset([k for k, n in enumerate(images.names) if number_of(n) % 4 == 0])
    single = check(model, one_each, size=8)
    assert (found.tested, found.groups, found.duplicates) == (48, 12, [])
    assert found.accuracy.low == pytest.approx(single.accuracy.low, abs=10)
    with pytest.raises(InputError, match="its group there"):
        check(model, images.subset(range(0, 48, 2)), images.subset(range(1, 48, 2)), size=8)


def test_finetune_holds_out_whole_bursts_and_groups(tmp_path, dnc, weights):
    folder = bursts(tmp_path / "images", range(20), frames=3)

    def pair_of(name):
        return int(burst_of(name)[2:]) // 2

    table = table_with_groups(folder, tmp_path / "t.csv", pair_of)
    grouped = "--labels", table, "--group-column", "patient"
    for flags, unit_of in ((), burst_of), (grouped, pair_of):
        quick = "--model", weights, "--size", 16, "--steps", 1, "--json"
        out = tmp_path / f"{len(flags)}.safetensors"
        held = json.loads(dnc("finetune", folder, "--out", out, *quick, *flags)[1])["held_out"]
        trained = set(load_images(folder).names).difference(held)
        assert len(held) == 12
        assert not {*map(unit_of, held)} & {*map(unit_of, trained)}


def test_run_keeps_groups_apart_and_owns_up_to_a_loss(tmp_path, dnc, weights, monkeypatch):
    folder, seen = class_folders(tmp_path / "images", classes=2, images=40), {}
    table = table_with_groups(folder, tmp_path / "t.csv", lambda name: number_of(name) // 4)
    adapt, score = running.adapt_as_asked, running.score

    def adapting(job, model, unlabeled, *others, needed_later):
        seen.update(unlabeled=unlabeled, labeled=needed_later)
        return adapt(job, model, unlabeled, *others, needed_later=needed_later)

    def scoring(features, episodes, classifier):  # perfect features first, then useless ones
        features = torch.eye(2)[seen["labeled"].labels] * ("episodes" not in seen)
        seen["episodes"] = episodes
        return score(features, episodes, "centroid")

    monkeypatch.setattr(running, "adapt_as_asked", adapting)
    monkeypatch.setattr(running, "score", scoring)
    monkeypatch.setattr(classifiers, "EPOCHS", 1)
    flags = "--model", weights, "--unlabeled", 14, "--steps", 1, "--size", 16, "--device", "cpu"
    grouped = "--labels", table, "--group-column", "patient"
    status, text, _ = dnc("run", folder, "--out", tmp_path / "run", *flags, *grouped)
    assert status == 0
    assert (len(seen["unlabeled"]), seen["unlabeled"].labels) == (16, None)
    groups = np.array(seen["labeled"].labeling.groups)
    every = load_images(folder, labels=table, group_column="patient")
    aside = every.labeling.take([*map(every.names.index, seen["unlabeled"].names)])
    assert not {*aside.groups} & {*groups}
    for drawn in seen["episodes"].values():
        for support, query in zip(drawn.support.numpy(), drawn.query.numpy(), strict=True):
            assert not {*groups[support].flat} & {*groups[query].flat}
    result = json.loads((tmp_path / "run" / "result.json").read_text())
    page = (tmp_path / "run" / "report.html").read_text()
    assert result["evaluation"]["groups"] == result["check"]["adapted"]["groups"] == 8
    for shown in text, page, result["worse"]:
        assert "The adapter is worse than the source model: -50.00 points 1-shot" in shown
    assert str(tmp_path.parent) not in page


def test_only_a_loss_is_called_worse():
    def said(*means):
        return running.worse({str(k): {"mean": m, "ci95_images": 1} for k, m in enumerate(means)})

    assert said(0.5, -0.2) is None
    assert "within the intervals" in said(-0.5, 0.2)
    assert "is worse" in said(3, -2)


def test_too_many_classes_are_refused_before_a_model_is_loaded(dnc, data, monkeypatch):
    monkeypatch.setattr(checking, "MAX_CLASSES", 4)
    status, _, log = dnc("check", data, "--model", "missing.safetensors")
    assert status
    assert "5 classes are past the limit of 4" in log[-1]
    with pytest.raises(InputError, match="past the limit of 4"):
        check(None, load_images(data))


def test_a_large_set_is_searched_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr("dnc_ext.inference.near_copies.LEAF", 16)
    assert check(MODEL, load_images(bursts(tmp_path, range(20), frames=3)), size=32).groups == 20
