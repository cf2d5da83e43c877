import json

import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn

from dnc_ext import models
from dnc_ext.errors import InputError
from dnc_ext.models import InputSpec, input_spec_of, load_backbone

TINY = "test_resnet"


@pytest.fixture
def trained():
    return timm.create_model(TINY, num_classes=7).eval()


def assert_same_features(model, trained):
    x = torch.randn(2, 3, 32, 32)
    assert torch.equal(model(x), trained.forward_head(trained.forward_features(x), pre_logits=True))


def test_default_model_downloads_without_its_classifier():
    model = load_backbone("resnet18.a1_in1k")
    assert model(torch.zeros(1, 3, 32, 32)).shape == (1, 512)
    assert not model.training
    assert model.bn1.running_mean.any()
    assert models.name_of(model) == "resnet18.a1_in1k"


SAVERS = {
    "w.safetensors": save_file,
    "w.pth": torch.save,
    "ddp.pt": lambda state, path: torch.save(
        {"epoch": 3, "state_dict": {f"module.{key}": value for key, value in state.items()}}, path
    ),
}


@pytest.mark.parametrize("name", SAVERS)
def test_local_weights_load_and_their_classifier_is_ignored(tmp_path, trained, name):
    SAVERS[name](trained.state_dict(), tmp_path / name)
    model = load_backbone(TINY, tmp_path / name)
    assert_same_features(model, trained)
    assert models.architecture_of(model) == TINY


def test_a_file_can_name_its_own_architecture(tmp_path, trained):
    path = tmp_path / "model.safetensors"
    save_file(trained.state_dict(), path, {"model": TINY})
    assert_same_features(load_backbone(path), trained)

    save_file(trained.state_dict(), path)
    with pytest.raises(InputError, match="--model resnet18 --weights"):
        load_backbone(path)
    inputs = {"input_size": [3, 48, 48], "mean": [0.1] * 3, "std": [0.2] * 3}
    config = {"architecture": TINY, "pretrained_cfg": inputs}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = load_backbone(path)
    assert_same_features(model, trained)
    assert input_spec_of(model) == InputSpec(48, (0.1,) * 3, (0.2,) * 3)


def test_mismatches_are_named(tmp_path, trained):
    state = trained.state_dict() | {"extra": torch.zeros(1), "bn1.bias": torch.zeros(1)}
    del state["bn1.weight"]
    torch.save(state, tmp_path / "w.pt")
    with pytest.raises(
        InputError, match=r"missing.*bn1.weight.*unexpected.*extra.*shape.*bn1.bias"
    ):
        load_backbone(TINY, tmp_path / "w.pt")


def test_pickled_code_is_refused(tmp_path, trained):
    torch.save(trained, tmp_path / "whole.pt")
    with pytest.raises(InputError, match="state_dict"):
        load_backbone(TINY, tmp_path / "whole.pt")


@pytest.mark.parametrize("name", SAVERS)
def test_missing_or_cut_off_file_is_one_line(tmp_path, trained, name):
    path = tmp_path / name
    with pytest.raises(InputError, match="no weights file"):
        load_backbone(path)
    SAVERS[name](trained.state_dict(), path)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(InputError, match=f"^cannot read the weights in {path}: .*$"):
        load_backbone(TINY, path)


@pytest.mark.parametrize("name", ["resnet18.a1_in1", "resnett18"])
def test_unknown_model_gets_a_suggestion(name):
    with pytest.raises(InputError, match=f"unknown model '{name}'; did you mean resnet18"):
        load_backbone(name)


def test_failed_download_is_one_line(monkeypatch):
    def offline(*args, **options):
        raise ConnectionError("no network\nand a page of advice")

    monkeypatch.setattr(timm, "create_model", offline)
    monkeypatch.setattr("dnc_ext.models.hub._fault", lambda address: None)
    with pytest.raises(
        InputError, match=r"^cannot load model 'resnet50': no network; .*--weights$"
    ):
        load_backbone("resnet50")


def test_preprocessing_is_the_recorded_one_else_the_models_else_imagenets(trained):
    assert input_spec_of(nn.Identity()).mean == (0.485, 0.456, 0.406)
    assert input_spec_of(trained) == InputSpec(160, (0.5,) * 3, (0.5,) * 3)
    models.record_input_spec(trained, input_spec_of(trained, 24))
    assert (input_spec_of(trained).size, input_spec_of(trained, 40).size) == (24, 40)
    with pytest.raises(InputError, match="size must be"):
        input_spec_of(trained, 0)


def test_features_are_pooled_or_refused():
    x = torch.rand(2, 3, 4, 4)
    assert torch.equal(models.features(nn.Identity(), x), x.mean((2, 3)))
    with pytest.raises(InputError, match=r"not \(2, 3, 16\)"):
        models.features(nn.Flatten(2), x)
