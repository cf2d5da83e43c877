"""What `dnc export` writes, run by plain timm and by onnxruntime."""

import json
import re
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from dnc_ext import embed, export, load_adapter, load_images, models, predict
from tests.pictures import noise, save


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Not square, and both larger and smaller than the model's input."""
    root = tmp_path_factory.mktemp("photos")
    for index in range(12):
        texture = noise(8, 8, 3, seed=index % 3) // 4 + noise(8, 8, 3, seed=[index, 2]) // 2
        save(root / f"{index}.png", texture.repeat(1 + index % 4, 0).repeat(1 + index % 5, 1))
    return root


def opened(photos):
    return [Image.open(path) for path in sorted(photos.iterdir())]


def batch_of(photos, size):
    resized = [np.asarray(image.resize((size, size), Image.BILINEAR)) for image in opened(photos)]
    return np.stack(resized).transpose(0, 3, 1, 2).astype(np.float32) / 255


@pytest.fixture
def agrees(dnc, photos, support, adapter):
    def check(probabilities, classes):
        printed = dnc("predict", photos, "--support", support, "--adapter", adapter, "--json").out
        expected = json.loads(printed)["predictions"]
        assert len({row["class"] for row in expected}) > 1
        assert [classes[best] for best in probabilities.argmax(1)] == [r["class"] for r in expected]
        confidences = [row["confidence"] for row in expected]
        np.testing.assert_allclose(probabilities.max(1), confidences, atol=2e-3)

    return check


@torch.no_grad()
def run_timm(folder, photos):
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return model, model(torch.stack(list(map(transform, opened(photos)))))


def test_timm_gives_our_features(dnc, photos, weights, adapter, tmp_path):
    assert dnc("export", "--adapter", adapter, "--out", tmp_path / "plain")[:2] == (0, "")
    assert [path.name for path in tmp_path.iterdir()] == ["plain"]
    expected = embed(load_adapter(models.load_backbone(weights), adapter), load_images(photos))
    torch.testing.assert_close(run_timm(tmp_path / "plain", photos)[1], expected, atol=1e-4, rtol=0)


def test_timm_gives_our_classes(dnc, photos, support, adapter, agrees, tmp_path):
    assert (
        dnc("export", "--adapter", adapter, "--support", support, "--out", tmp_path / "m")[0] == 0
    )
    model, logits = run_timm(tmp_path / "m", photos)
    agrees(logits.softmax(1).numpy(), model.pretrained_cfg["label_names"])


def test_onnxruntime_gives_our_classes(dnc, photos, support, adapter, agrees, tmp_path):
    flags = "--out", (out := tmp_path / "model.onnx"), "--verify", support, "--json"
    ending = dnc("export", "--adapter", adapter, "--support", support, *flags)
    result = json.loads(ending.out)
    assert (result["kind"], result["verified"]["float32"]["agreement"]) == ("onnx", 100)
    onnx.checker.check_model(out, full_check=True)
    assert onnx.load(out).ir_version == 8  # that of opset 18
    assert not [line for line in ending.log if line.startswith("warning")]
    assert b"site-packages" not in out.read_bytes()
    session = onnxruntime.InferenceSession(out, providers=["CPUExecutionProvider"])
    metadata = session.get_modelmeta().custom_metadata_map
    batch = batch_of(photos, int(metadata["size"]))
    probabilities, features = session.run(None, {"images": batch})
    agrees(probabilities, json.loads(metadata["classes"]))
    (alone,) = session.run(["features"], {"images": batch[:1]})
    np.testing.assert_allclose(alone, features[:1], atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*size of a scene")
def test_int8_is_as_its_verification_says(photos, support, tmp_path):
    layers = torch.nn.Conv2d(3, 32, 3), torch.nn.ReLU(), torch.nn.Conv2d(32, 64, 3)
    model, out = torch.nn.Sequential(*layers), tmp_path / "model.onnx"
    models.record_input_spec(model, models.InputSpec(8, (0.5,) * 3, (0.25,) * 3))
    support, images = load_images(support), load_images(photos)
    found = export(model, out, support, int8=True, verify=images)
    assert found["int8"].bytes == out.stat().st_size < found["float32"].bytes / 3
    stored = onnx.load(out)
    assert stored.ir_version == 8
    assert {"size", "classes", "quantized"} < {entry.key for entry in stored.metadata_props}
    kinds = {(tensor.data_type, tuple(tensor.dims)) for tensor in stored.graph.initializer}
    assert {(onnx.TensorProto.INT8, (64, 32, 3, 3)), (onnx.TensorProto.FLOAT, (3, 64))} <= kinds
    session = onnxruntime.InferenceSession(out, providers=["CPUExecutionProvider"])
    probabilities, features = session.run(None, {"images": batch_of(photos, 8)})
    theirs = [support.classes[best] for best in probabilities.argmax(1)]
    same = np.equal(theirs, predict(model, support, images).classes)
    cosine = torch.cosine_similarity(torch.from_numpy(features), embed(model, images)).mean().item()
    assert 0.99 < found["int8"].cosine == pytest.approx(cosine, abs=1e-6)
    assert found["int8"].cosine < found["float32"].cosine
    assert found["int8"].agreement == pytest.approx(100 * same.mean())


def test_a_file_that_strays_is_shown_with_a_warning(dnc, photos, tmp_path, monkeypatch):
    """One channel dwarfs the others, which then all round to 0."""
    layers = torch.nn.Conv2d(3, 8, 3), torch.nn.Conv2d(8, 16, 3, bias=False)
    layers[0].bias.data[0], layers[1].weight.data[:, 0] = 1e4, 0
    model = torch.nn.Sequential(*layers)
    models.record_input_spec(model, models.InputSpec(8, (0.5,) * 3, (0.25,) * 3))
    monkeypatch.setattr(models, "load_backbone", lambda *_: model)
    ending = dnc("export", "--int8", "--verify", photos, "--out", tmp_path / "model.onnx")
    assert any("without --int8 it is exact" in line for line in ending.log)
    assert re.search(r"float32 .* 1\.0000 *\n *int8 .* -?0\.\d+", ending.out)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--out", "m.onnx", "--int8"), "give --support or --verify"),
        (("--out", "m", "--verify", "."), "a .onnx file"),
        (("--out", "m.onnx", "--verify", "."), "pip install 'dnc_ext[int8]'"),
    ],
)
def test_what_int8_and_verify_need(dnc, weights, flags, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(save(tmp_path / "0.png").parent)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert cause in dnc("export", "--model", weights, *flags).refusal


@pytest.mark.parametrize("name", ["resnet10", "test_convnext", "test_efficientnet"])
def test_other_architectures_with_a_classifier(dnc, photos, support, tmp_path, name):
    models.save_weights(models.build(name, pretrained=False), name, tmp_path / "w.safetensors")
    flags = "--model", tmp_path / "w.safetensors", "--size", 32
    assert dnc("export", *flags, "--support", support, "--out", tmp_path / "m").status == 0
    assert run_timm(tmp_path / "m", photos)[1].shape == (12, 3)


def test_a_model_that_timm_lacks_is_sent_to_onnx(dnc, tmp_path):
    state = models.build("conv4", pretrained=False).state_dict()
    save_file(state, tmp_path / "w.safetensors", {"model": "conv4"})
    line = dnc("export", "--model", tmp_path / "w.safetensors", "--out", tmp_path / "m").refusal
    assert "timm cannot rebuild conv4" in line
    assert "FILE.onnx" in line
    assert not (tmp_path / "m").exists()


def test_a_model_that_timm_builds_otherwise_is_refused(dnc, weights, tmp_path, monkeypatch):
    model = models.load_backbone(weights)
    model.act1 = torch.nn.Tanh()
    monkeypatch.setattr(models, "load_backbone", lambda *_: model)
    assert "computes something else" in dnc("export", "--out", tmp_path / "m").refusal
