"""The study of bench/ adapts, scores and resumes."""

import timm
import torch
from safetensors.torch import save_file

from bench.study import running, scoring, sets
from bench.study.__main__ import main
from dnc_ext import conform, embed, prepare
from dnc_ext.models import load_backbone


def test_the_study_resumes_and_its_cached_read_out_is_the_products(tmp_path, capsys, monkeypatch):
    model, path = timm.create_model("test_resnet", zero_init_last=False), tmp_path / "m.safetensors"
    save_file(model.state_dict(), path, {"model": "test_resnet"})
    monkeypatch.setattr(sets, "TESTED", 200)
    monkeypatch.setattr(sets, "POOL", 200)
    monkeypatch.setattr(scoring, "DRAWS", {4: 1, 20: 1})
    words = f"{tmp_path} {tmp_path}/runs --models {path} --sets digits:8 --pools 40 --splits 0"
    words += " --variants steps=0 steps=2,skew=3"
    main(words.split())
    printed = capsys.readouterr().out
    assert "| 40 | steps=2,skew=3 | digits | 8 | 1 | " in printed
    monkeypatch.delattr(running, "measure")
    main(words.split())
    assert capsys.readouterr().out == printed

    images, pool = sets.images_of(tmp_path, "digits"), torch.arange(60)
    prepare(model := load_backbone(path))
    conform(model, images.subset(pool.tolist()), steps=0, size=8)
    both = [sets.description_of(tmp_path, tmp_path, "digits", str(path), size) for size in (8, 16)]
    cached = running.read_out(pool, *both)(both[0])
    distances = torch.stack([torch.pdist(rows[60:]) for rows in (cached, embed(model, images))])
    assert distances.corrcoef()[0, 1] > 0.99


def test_a_skewed_pool_keeps_apart_from_the_test():
    labels = torch.arange(2000) % 10
    split = sets.split_of(labels, 0, 40, common=3)
    assert ((labels[split.pool] == 3).sum(), len(split.pool)) == (32, 40)
    assert not torch.isin(split.labeled, split.test).any()
    assert torch.isin(split.pool, split.labeled).all()
