"""What `dnc export` writes, run by plain timm and by onnxruntime."""

import json
import re
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import tifffile
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from dnc_ext import embed, export, load_adapter, load_images, models, predict
from dnc_ext.errors import DncError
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
    probabilities, features, _ = session.run(None, {"images": batch})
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
    assert found["int8"].bytes == out.stat().st_size < found["float32"].bytes / 2.5
    stored = onnx.load(out)
    assert stored.ir_version == 8
    assert {"size", "classes", "quantized"} < {entry.key for entry in stored.metadata_props}
    kinds = {(tensor.data_type, tuple(tensor.dims)) for tensor in stored.graph.initializer}
    assert {(onnx.TensorProto.INT8, (64, 32, 3, 3)), (onnx.TensorProto.FLOAT, (3, 64))} <= kinds
    session = onnxruntime.InferenceSession(out, providers=["CPUExecutionProvider"])
    probabilities, features, _ = session.run(None, {"images": batch_of(photos, 8)})
    theirs = [support.classes[best] for best in probabilities.argmax(1)]
    same = np.equal(theirs, predict(model, support, images).classes)
    cosine = torch.cosine_similarity(torch.from_numpy(features), embed(model, images)).mean().item()
    assert 0.99 < found["int8"].cosine == pytest.approx(cosine, abs=1e-6)
    assert found["int8"].cosine < found["float32"].cosine
    assert found["int8"].agreement == pytest.approx(100 * same.mean())


def with_spec(model, size=8):
    models.record_input_spec(model, models.InputSpec(size, (0.5,) * 3, (0.25,) * 3))
    return model.eval()


def assert_features_agree(out, model, photos):
    session = onnxruntime.InferenceSession(out, providers=["CPUExecutionProvider"])
    batch = batch_of(photos, models.input_spec_of(model).size)
    with torch.no_grad():
        wanted = models.features(model, (torch.from_numpy(batch) - 0.5) / 0.25).numpy()
    error = np.square(session.run(["features"], {"images": batch})[0] - wanted)
    assert error.mean() < 0.01 * wanted.var(0, ddof=1).mean()


def types_of(out, *shapes):
    found = {tuple(tensor.dims): tensor.data_type for tensor in onnx.load(out).graph.initializer}
    return [onnx.TensorProto.DataType.Name(found[shape]) for shape in shapes]


def test_only_the_harmed_layers_stay_in_float(dnc, photos, tmp_path, monkeypatch):
    """One channel dwarfs the others, which would all round to 0, as in MobileNetV3. And a dead
    channel's weights dwarf those beside them.
    """
    layers = [torch.nn.Conv2d(*shape) for shape in ((3, 8, 3), (8, 16, 3), (16, 24, 1), (24, 9, 1))]
    layers[0].bias.data[0], layers[1].weight.data[:, 0] = 1e3, 0
    layers[1].bias.data[0], layers[1].weight.data[0], layers[2].weight.data[:, 0] = 0, 0, 1e3
    model = with_spec(torch.nn.Sequential(*layers))
    monkeypatch.setattr(models, "load_backbone", lambda *_: model)
    ending = dnc("export", "--int8", "--verify", photos, "--out", out := tmp_path / "model.onnx")
    assert_features_agree(out, model, photos)
    assert types_of(out, *(tuple(each.weight.shape) for each in layers)) == [
        "INT8", "INT8", "FLOAT", "INT8",
    ]  # fmt: skip
    assert any(re.match("Of 4 layers, .* 1 stay in float", line) for line in ending.log)
    assert re.search(r"float32 .* 0\.00% *\n *int8 .* 0\.\d+%", ending.out)


def test_int8_is_verified_unasked_and_refused_if_it_disagrees(support, tmp_path):
    """In its only layer, a dead channel's weights dwarf the others."""
    layer = torch.nn.Conv2d(3, 4, 1)
    layer.weight.data[:, 0] = 1e3
    model = with_spec(torch.nn.Sequential(torch.nn.Identity(), layer))
    model[0].register_forward_hook(lambda _, __, x: x * torch.tensor([0.0, 1, 1])[:, None, None])
    with pytest.raises(DncError, match=r"does not bear 8 bits: .* another class than predict"):
        export(model, tmp_path / "model.onnx", load_images(support), int8=True)
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("test_vit", {"img_size": 16, "patch_size": 4, "depth": 1, "embed_dim": 128}),
        ("convnext_tiny", {"depths": (1,) * 4, "dims": (16, 16, 32, 128), "ls_init_value": 0.1}),
    ],
)
def test_matrix_products_shrink(photos, support, tmp_path, name, options):
    model = timm.create_model(name, num_classes=0, **options)
    model = with_spec(model, options.get("img_size", 32))
    found = export(model, out := tmp_path / "model.onnx", int8=True, verify=load_images(photos))
    assert out.stat().st_size < 0.45 * found["float32"].bytes
    assert_features_agree(out, model, photos)


@pytest.fixture
def thirteen(tmp_path):
    for label, index in np.ndindex(2, 2):
        (folder := tmp_path / "bands" / str(label)).mkdir(parents=True, exist_ok=True)
        values = noise(13, 8, 8, seed=[label, index]).astype(np.uint16) * 9
        tifffile.imwrite(folder / f"{index}.tif", values, planarconfig="separate", photometric=1)
    model = models.build("test_resnet", pretrained=False, in_chans=13)
    models.record_input_spec(model, models.InputSpec(16, (0.5,) * 13, (0.25,) * 13))
    return model, tmp_path / "bands"


@pytest.mark.filterwarnings("ignore:timm's transforms")
def test_timm_is_not_told_to_convert_a_first_layer_of_13_bands(thirteen, tmp_path):
    """timm up to 1.0.30 would leave it random."""
    model, folder = thirteen
    export(model, tmp_path / "m", load_images(folder))
    theirs = timm.create_model(f"local-dir:{tmp_path / 'm'}", pretrained=True)
    assert not theirs.pretrained_cfg.get("first_conv")
    assert theirs.conv1[0].weight.equal(model.conv1[0].weight)


@pytest.mark.filterwarnings("ignore:timm's transforms")
def test_exports_name_their_units_and_frames(thirteen, tmp_path):
    model, folder = thirteen
    export(model, tmp_path / "m", support := load_images(folder, frames="max"))
    config = json.loads((tmp_path / "m/config.json").read_bytes())
    assert (config["dnc_ext.units"], config["dnc_ext.frames"]) == ("physical", "max")
    models.record_input_spec(small := torch.nn.Conv2d(13, 2, 1), models.input_spec_of(model))
    export(small, tmp_path / "m.onnx", support)
    metadata = {each.key: each.value for each in onnx.load(tmp_path / "m.onnx").metadata_props}
    assert (metadata["units"], metadata["frames"]) == ("physical", "max")
    assert re.search("greatest over them.* apply a TIFF's scale and offset", metadata["resize"])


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
