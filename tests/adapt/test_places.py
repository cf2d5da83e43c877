"""An adapter holds no absolute path, and still finds its local source."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from dnc_ext import archive, prepare, save_adapter
from dnc_ext.adapt import adapter_info
from dnc_ext.adapt.adapter_file import read_adapter
from dnc_ext.commands.shared.stages import load_source
from dnc_ext.errors import InputError
from dnc_ext.models import build, load_backbone, save_weights
from dnc_ext.settings.groups import Network


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DNC_EXT_CACHE", str(tmp_path / "cache"))
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "cache"


def weights_at(path):
    save_weights(build("conv4", pretrained=False), "conv4", path)
    return path


def adapt(source, adapter):
    """The source's first weight."""
    first = next((model := load_backbone(source)).parameters()).detach().clone()
    prepare(model, "norm")
    save_adapter(model, adapter)
    return first


def found(adapter):
    return next(load_source(Network(adapter=adapter)).parameters())


def test_weights_elsewhere_are_remembered_and_told_from_namesakes(tmp_path, cache):
    first = adapt(weights_at(tmp_path / "alice/w.safetensors"), adapter := Path("a.safetensors"))
    assert b"alice" not in adapter.read_bytes()
    assert next(load_backbone(adapter_info(adapter).model).parameters()).equal(first)
    adapt(weights_at(Path("w.safetensors")), "b.safetensors")
    assert found(adapter).equal(first)
    shutil.rmtree(cache), Path("w.safetensors").unlink()
    with pytest.raises(InputError, match="give the source weights"):
        found(adapter)


def test_a_project_can_move_to_another_machine(tmp_path, cache, monkeypatch):
    first = adapt(weights_at(Path("models/w.safetensors")), "runs/1/a.safetensors")
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(cache, ignore_errors=True), Path("project").rename("moved")
    assert found(Path("moved/runs/1/a.safetensors")).equal(first)


def test_an_absolute_path_of_an_earlier_release_still_serves(tmp_path):
    first = adapt(weights := weights_at(tmp_path / "far/w.safetensors"), path := Path("a.st"))
    new = read_adapter(path)
    archive.write(path, replace(new, info=replace(new.info, model=f"conv4={weights}")).as_part())
    assert found(path).equal(first)
    weights.rename("w.safetensors")
    assert found(path).equal(first)


@pytest.mark.filterwarnings("ignore:assuming ImageNet")
def test_a_folder_of_transformers(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    transformers.ResNetModel(config).save_pretrained(folder := tmp_path / "alice/tiny")
    first = adapt(folder, adapter := Path("a.safetensors"))
    assert b"alice" not in adapter.read_bytes()
    assert torch.equal(found(adapter), first)
