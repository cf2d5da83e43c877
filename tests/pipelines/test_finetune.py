"""`dnc finetune`."""

import json

import pytest

from dnc_ext import finetune, load_adapter, load_images, models, save_adapter
from dnc_ext.adapt import adapter_info


def test_it_goes_on_from_an_adapter_as_the_function_does(dnc, data, weights, adapter, tmp_path):
    out = tmp_path / "tuned.safetensors"
    ending = dnc("finetune", data, "--adapter", adapter, "--out", out, "--steps", 2, "--json")
    assert list(tmp_path.iterdir()) == [out]
    model = load_adapter(models.load_backbone(weights), adapter)
    expected, result = finetune(model, load_images(data), steps=2), json.loads(ending.out)
    assert [result[key] for key in ("before", "after")] == [expected.before, expected.after]
    assert result["training"]["losses"] == expected.training.losses
    save_adapter(model, tmp_path / "expected")
    assert out.read_bytes() == (tmp_path / "expected").read_bytes()


@pytest.mark.parametrize("method", ["lora-2", "full"])
def test_any_method_without_an_adapter(dnc, support, weights, tmp_path, method):
    out, flags = tmp_path / "tuned.safetensors", ("--size", 16, "--steps", 1, "--method", method)
    ending = dnc("finetune", support, "--model", weights, "--out", out, *flags)
    assert ending.out.startswith("Balanced accuracy on 3 held-out images: ")
    assert adapter_info(out).method == method


def test_an_adapter_keeps_its_method(dnc, data, adapter, tmp_path):
    flags = "--adapter", adapter, "--method", "full", "--out", tmp_path / "tuned.safetensors"
    assert "trains by the method atoms" in dnc("finetune", data, *flags).refusal
