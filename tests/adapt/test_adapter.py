import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from dnc_ext import divide, load_adapter, prepare, save_adapter
from dnc_ext.adapt import AdapterInfo, adapter_info
from dnc_ext.errors import DncError, InputError
from dnc_ext.models import InputSpec, input_spec_of, record_input_spec
from tests.adapt.models import output, small_model, snapshot, train

# Written by version 0.1.0 for small_model(), and never to be written again. Layer 3 has rebuilt
# coefficients, and layer 6 stored ones.
STORED = Path(__file__).with_name("format1.safetensors")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "adapter.safetensors"


def rewrite(path, edit):
    """Copies the stored adapter to `path`, after `edit(manifest, tensors)`."""
    with safe_open(STORED, "pt") as file:
        manifest = json.loads(file.metadata()["dnc_ext.adapter"])
    tensors = load_file(STORED)
    edit(manifest, tensors)
    save_file(tensors, path, {"dnc_ext.adapter": json.dumps(manifest)})


def assert_refused(path, message):
    model = small_model()
    before = snapshot(model)
    with pytest.raises(InputError, match=message) as caught:
        load_adapter(model, path)
    assert "\n" not in str(caught.value)
    assert snapshot(model) == before


def test_a_file_of_format_1_still_loads():
    model = load_adapter(small_model(), STORED)
    expected = torch.tensor([-0.039786, -0.004374, 0.263552, 0.502163, 0.263543, -0.229596])
    torch.testing.assert_close(output(model)[0], expected, atol=1e-5, rtol=0)
    preprocessing = InputSpec(8, (0.5, 0.25, 0.75), (0.5, 1.0, 2.0))
    assert adapter_info(STORED) == AdapterInfo(None, "dc-9", preprocessing)
    assert input_spec_of(model) == preprocessing


def test_resnet18_needs_under_150_kb_and_is_named(pretrained, resnet18, path):
    prepare(resnet18)
    record_input_spec(resnet18, input_spec_of(resnet18, size=64))
    save_adapter(resnet18, path)
    assert path.stat().st_size < 150_000
    assert adapter_info(path) == AdapterInfo(
        "resnet18.a1_in1k", "atoms", input_spec_of(pretrained, size=64)
    )
    loaded = load_adapter(copy.deepcopy(pretrained), path)
    torch.testing.assert_close(loaded.state_dict(), resnet18.state_dict(), atol=0, rtol=0)
    assert_refused(path, r"other weights \(resnet18.a1_in1k\): this model's 'conv1.weight' is miss")


def test_a_fresh_process_with_other_threads_gives_equal_outputs(path):
    model = small_model()
    prepare(model, algorithm="composed")
    train(model)
    save_adapter(model, path)
    script = (
        "import sys, dnc_ext; from tests.adapt.models import output, small_model;"
        "model = dnc_ext.load_adapter(small_model(), sys.argv[1], algorithm='composed');"
        "print(output(model).tolist())"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", script, path],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "OMP_NUM_THREADS": "3"},
    )
    torch.testing.assert_close(torch.tensor(json.loads(printed)), output(model), atol=1e-6, rtol=0)


def test_loads_on_any_device_in_any_layout_whatever_the_statistics(device):
    model = small_model().to(device, memory_format=torch.channels_last)
    model[1].running_mean += 1
    torch.testing.assert_close(
        load_adapter(model, STORED).cpu().state_dict(),
        load_adapter(small_model(), STORED).state_dict(),
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_after_divide_alone_in_any_dtype(path, dtype):
    model = small_model().to(dtype)
    divide(model)
    save_adapter(model, path)
    assert adapter_info(path).method is None
    assert "model/3.coefficients" not in load_file(path)
    loaded = load_adapter(small_model().to(dtype), path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_what_changed_is_saved_even_if_it_is_frozen(path):
    model = small_model()
    prepare(model)
    model[0].weight.data += 1
    model[3].coefficients.data *= 2
    model[6].atoms.data *= 2
    save_adapter(model.requires_grad_(False), path)
    loaded = load_adapter(small_model(), path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_a_partly_merged_model_is_saved_as_it_is(path):
    model = small_model()
    prepare(model)
    train(model)
    model[3] = model[3].to_conv()
    save_adapter(model, path)
    loaded = load_adapter(small_model(), path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_shared_layers_are_saved_once(path):
    def source():
        model = small_model()
        return model.extend([model[3], model[1]])

    model = source()
    prepare(model)
    save_adapter(model, path)
    assert not any(key.startswith(("model/9", "model/10")) for key in load_file(path))
    loaded = load_adapter(source(), path)
    assert loaded[9] is loaded[3]
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_a_classifier_that_is_not_in_the_adapter_is_left_alone(path):
    model = small_model().append(nn.Linear(6, 2))
    prepare(model)
    del model[-1]
    save_adapter(model, path)
    loaded = load_adapter(small_model().append(nn.Linear(6, 3)), path)
    assert torch.equal(output(loaded[:-1]), output(model))


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    path.write_bytes(b"old")
    model = small_model()
    prepare(model)
    with pytest.raises(InputError, match="pass its '0'"):
        save_adapter(nn.Sequential(model), path)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(DncError, match="No space left"):
        save_adapter(model, path)
    model[3].atoms.data[0] = torch.nan
    with pytest.raises(InputError, match=r"'3.atoms' holds NaN"):
        save_adapter(model, path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]


def test_loading_twice_is_refused():
    with pytest.raises(InputError, match="already divided, prepared or adapted"):
        load_adapter(load_adapter(small_model(), STORED), STORED)


@pytest.mark.parametrize("length", [0, 5, 100, -1])
def test_a_cut_off_file_is_refused(path, length):
    path.write_bytes(STORED.read_bytes()[:length])
    assert_refused(path, "cut off")


def test_foreign_files_are_refused(path):
    assert_refused(path, "no adapter file")
    assert_refused(path.parent, "no adapter file")
    torch.save(small_model().state_dict(), path)
    assert_refused(path, "not a safetensors file")
    save_file(small_model().state_dict(), path)
    assert_refused(path, "not a dnc_ext adapter")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m, t: m.update(format=4), "format 4.*upgrade"),
        (lambda m, t: m["layers"]["6"].update(kind="dora"), "newer kind, 'dora'; upgrade"),
        (lambda m, t: m.pop("fingerprint"), "damaged manifest"),
        (lambda m, t: m.update(layers=[]), "damaged manifest"),
        (lambda m, t: t.pop("model/6.coefficients"), r"'6.coefficients' is missing"),
        (lambda m, t: t.pop("model/1.weight"), r"'1.weight' is missing"),
        (lambda m, t: t.update({"source_atoms/3": torch.eye(4)}), "cannot rebuild '3'"),
        (lambda m, t: t.update({"model/4.bias": torch.ones(1)}), r"no '4.bias' of shape \(1,\)"),
    ],
)
def test_newer_and_damaged_files_are_refused(path, edit, message):
    rewrite(path, edit)
    assert_refused(path, message)


def test_additions_beside_the_backbone_are_ignored(path):
    rewrite(path, lambda m, t: (m.update(head={}), t.update({"head/scale": torch.ones(1)})))
    model = load_adapter(small_model(), path)
    assert torch.equal(output(model), output(load_adapter(small_model(), STORED)))
