"""`dnc finetune`."""

import hashlib
import json
from pathlib import Path
from unittest.mock import patch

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


def test_a_tuned_adapter_has_each_labeled_file_hashed_once(dnc, data, adapter, tmp_path):
    def hashed(*arguments):
        with patch("hashlib.file_digest", wraps=hashlib.file_digest) as spy:
            assert dnc(*arguments).status == 0
        files = [Path(call.args[0].name) for call in spy.call_args_list]
        return sorted(file for file in files if file.is_relative_to(data))

    first, second = (tmp_path / f"{number}.safetensors" for number in (1, 2))
    still = "--steps", 1, "--learning-rate", 1e-12  # so that the new weights are kept
    assert hashed("finetune", data, "--adapter", adapter, "--out", first, *still)
    files = sorted(load_images(data).paths)
    assert hashed("check", data, "--adapter", first) == files
    assert hashed("finetune", data, "--adapter", first, "--out", second, *still) == files
