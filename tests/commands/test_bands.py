"""Deep and many-band images, from adaptation to both exports."""

import json
import re

import numpy as np
import onnxruntime
import pytest
import tifffile
import timm
import torch
from PIL import Image

from dnc_ext import (
    Adapters,
    conform,
    embed,
    load_adapter,
    load_images,
    load_model,
    map_scene,
    models,
    predict,
    prepare,
    save_adapter,
)
from dnc_ext.adapt import adapter_info
from dnc_ext.archive import peek
from dnc_ext.cli import main
from dnc_ext.errors import DncError, InputError
from tests.pictures import noise

SIZE, ALL = 16, {"bands": "all", "rgb": "4,3,2"}


def tile(label, index):
    """The classes differ in the level of the bands that no eye sees."""
    values = 400 + noise(SIZE, SIZE, 7, seed=[label, index]).astype(np.uint16) * 4
    values[..., 4:] += np.uint16(900 * label)
    return values


@pytest.fixture(scope="module")
def tiles(tmp_path_factory):
    root = tmp_path_factory.mktemp("tiles")
    for label, index in np.ndindex(3, 8):
        (root / f"c{label}").mkdir(exist_ok=True)
        layout = {"photometric": "minisblack", "planarconfig": "contig"}
        tifffile.imwrite(root / f"c{label}" / f"{index}.tif", tile(label, index), **layout)
    return root


@pytest.fixture(scope="module")
def wide(tmp_path_factory, tiles, weights):
    out = tmp_path_factory.mktemp("wide") / "a.safetensors"
    flags = f"--bands all --rgb 4,3,2 --size {SIZE} --steps 12 --learning-rate 0.3 --out {out}"
    with pytest.raises(SystemExit, match="0"):
        main(["adapt", str(tiles), "--model", str(weights), *flags.split()])
    return out


def predicted(dnc, folder, adapter):
    printed = dnc("predict", folder, "--support", folder, "--adapter", adapter, "--json").out
    rows = json.loads(printed)["predictions"]
    return [row["class"] for row in rows], [row["confidence"] for row in rows]


def assert_exports_agree(dnc, folder, adapter, raw, out):
    models.record_read_out(plain := load_model(adapter), None)  # which a timm folder cannot hold
    save_adapter(plain, out / "plain.safetensors")
    expected = [predicted(dnc, folder, each) for each in (adapter, out / "plain.safetensors")]
    for path in out / "m.onnx", out / "timm":
        assert dnc("export", "--adapter", adapter, "--support", folder, "--out", path).status == 0
    session = onnxruntime.InferenceSession(out / "m.onnx", providers=["CPUExecutionProvider"])
    model = timm.create_model(f"local-dir:{out / 'timm'}", pretrained=True).eval()
    config = model.pretrained_cfg
    spans = torch.tensor(json.loads((out / "timm/config.json").read_text())["dnc_ext.range"])
    low, high, mean, std = (
        torch.as_tensor(each)[:, None, None] for each in (*spans.T, config["mean"], config["std"])
    )
    logits = model((torch.from_numpy(raw).clamp(low, high) - mean) / std).detach()
    found = session.run(None, {"images": raw})[0], logits.softmax(1).numpy()
    for probabilities, (classes, confidences) in zip(found, expected, strict=True):
        assert [config["label_names"][best] for best in probabilities.argmax(1)] == classes
        np.testing.assert_allclose(probabilities.max(1), confidences, atol=5e-3)
    return classes


def test_the_new_bands_train_and_the_visible_ones_stay(wide, weights):
    source, model = (models.load_backbone(weights) for _ in range(2))
    old, new = source.conv1[0].weight, load_adapter(model, wide).conv1[0].weight
    assert torch.equal(new[:, [3, 2, 1]], old)
    assert new[:, [0, 4, 5, 6]].abs().amax((0, 2, 3)).all()
    assert peek(wide, "adapter")[0]["format"] == 3  # whose units an older reader would ignore


def test_each_training_counts_the_added_weights_alike(dnc, tiles, wide, weights, tmp_path):
    def count(command, name, *flags):
        out = tmp_path / f"{name}.safetensors"
        log = dnc(command, tiles, *flags, "--size", SIZE, "--steps", 1, "--out", out).log
        return int(re.search(r"([\d,]+) values", "".join(log))[1].replace(",", ""))

    flags = "--model", weights, "--bands", "all", "--rgb", "4,3,2"
    plain = prepare(model := models.load_backbone(weights)).trainable
    expected = plain + 4 * model.conv1[0].weight[:, 0].numel()
    assert count("adapt", "a", *flags, "--recipe", "simclr") == expected
    assert count("finetune", "b", *flags) == count("finetune", "c", "--adapter", wide) == expected
    others = sum(w.numel() for w in models.load_backbone(weights).parameters())
    others -= model.conv1[0].weight.numel()  # the visible bands' stay
    assert count("adapt", "d", *flags, "--method", "full") == others + expected - plain


@pytest.mark.parametrize(("saved", "channels"), [(False, 7), (True, 3)])
def test_the_new_bands_stay_as_long_as_the_training(tiles, weights, tmp_path, saved, channels):
    def interrupt(step, loss):
        if step == 3:
            raise KeyboardInterrupt

    prepare(model := models.load_backbone(weights))
    options = {"size": SIZE, "checkpoint": tmp_path / "saved" if saved else None}
    with pytest.raises(KeyboardInterrupt):
        conform(model, load_images(tiles, **ALL), steps=9, on_step=interrupt, **options)
    assert model.conv1[0].in_channels == models.input_spec_of(model).channels == channels


def test_exports_take_raw_bands(dnc, tiles, wide, tmp_path):
    raw = np.stack([tile(*at) for at in np.ndindex(3, 8)]).transpose(0, 3, 1, 2)
    assert len(set(assert_exports_agree(dnc, tiles, wide, raw.astype(np.float32), tmp_path))) == 3


def test_exports_take_twelve_bit_grey(dnc, weights, tmp_path):
    greys = np.stack([tile(label, index)[..., 6] for label, index in np.ndindex(2, 4)])
    for number, grey in enumerate(greys):
        (folder := tmp_path / "png" / f"c{number // 4}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(grey).save(folder / f"{number}.png")
    adapter, flags = tmp_path / "a.safetensors", ("--size", SIZE, "--steps", 2, "--model", weights)
    assert dnc("adapt", tmp_path / "png", *flags, "--out", adapter).status == 0
    raw = greys[:, None].repeat(3, 1).astype(np.float32)
    classes = assert_exports_agree(dnc, tmp_path / "png", adapter, raw, tmp_path)
    assert classes == ["c0"] * 4 + ["c1"] * 4


def test_eval_shows_the_source_the_visible_bands(dnc, tiles, wide, weights):
    episodes = "--ways", 3, "--shots", 2, "--queries", 3, "--episodes", 5, "--json"
    both = json.loads(dnc("eval", tiles, "--adapter", wide, *episodes).out)
    alone = dnc("eval", tiles, "--model", weights, "--size", SIZE, "--bands", "4,3,2", *episodes)
    assert both["source"] == json.loads(alone.out)["accuracy"]


def test_switching_changes_the_bands(tiles, wide, adapter, weights, data):
    adapters = Adapters(models.load_backbone(weights), {"wide": wide, "plain": adapter})
    for name, path, folder in [("wide", wide, tiles), ("plain", adapter, data)] * 2:
        images = load_images(folder).subset([0, 9])
        expected = embed(load_adapter(models.load_backbone(weights), path), images)
        torch.testing.assert_close(embed(adapters.use(name), images), expected)
    assert adapter_info(wide).preprocessing.bands == tuple(range(1, 8))


@pytest.mark.parametrize(("recipe", "method"), [("simclr", "lora-3"), ("byol", "full")])
def test_other_recipes_and_methods_take_bands(tiles, weights, recipe, method):
    prepare(model := models.load_backbone(weights), method)
    conform(model, load_images(tiles, **ALL), recipe, steps=2, size=SIZE, batch_size=4)
    assert model.conv1[0].weight[:, 4:].any()


def test_a_failed_training_leaves_three_bands(tiles, weights):
    prepare(model := models.load_backbone(weights))
    stem, images = model.conv1[0], load_images(tiles, **ALL)
    with pytest.raises(DncError, match="left as it was"):
        conform(model, images, "simclr", steps=9, size=SIZE, learning_rate=1e30)
    assert (model.conv1[0], models.input_spec_of(model).channels) == (stem, 3)
    with pytest.raises(InputError, match="a source takes three bands"):
        conform(model, images, "startup", source=[(torch.rand(3, 8, 8), i) for i in range(2)])


@pytest.mark.parametrize(("channels", "bands"), [(7, None), (1, "7")])
def test_a_model_may_already_take_the_bands(tiles, channels, bands):
    prepare(model := timm.create_model("test_resnet", in_chans=channels).eval())
    conform(model, images := load_images(tiles, bands=bands), steps=2, size=SIZE, far=1)
    found = predict(model, images, load_images(tiles))
    assert found.classes == [name[:2] for name in found.names]


@pytest.mark.filterwarnings("ignore:Dataset has no geotransform")
def test_the_map_command(dnc, tiles, wide, tmp_path):
    rasterio = pytest.importorskip("rasterio")
    scene = np.hstack([tile(label, 0) for label in (2, 0, 1, 1)])
    tifffile.imwrite(tmp_path / "$^.tif", scene, photometric="minisblack", planarconfig="contig")
    call = "map", tmp_path / "$^.tif", "--support", tiles, "--adapter", wide, "--json"
    result = json.loads(dnc(*call, "--out", out := tmp_path / "cover.tif").out)
    classes = predicted(dnc, tiles, wide)[0]
    expected = [classes[8 * label] for label in (2, 0, 1, 1)]
    assert result["shares"] == {name: expected.count(name) / 4 for name in ("c0", "c1", "c2")}
    with rasterio.open(out) as file:
        assert [f"c{label}" for label in file.read(1)[0, ::SIZE]] == expected
        colours = {file.colormap(1)[int(name[1])] for name in expected}
    with Image.open(tmp_path / "cover.png") as picture:
        assert colours <= {colour for count, colour in picture.getcolors(2**24) if count > 9999}
    assert "cover.png already exists" in dnc(*call, "--out", tmp_path / "cover.tiff").refusal


def test_pictures_for_people_show_the_visible_bands_on_the_models_range(tiles, wide):
    spec = adapter_info(wide).preprocessing
    low, high = np.array(spec.rgb().range).T
    expected = 255 * ((tile(0, 0)[..., [3, 2, 1]] - low) / (high - low)).clip(0, 1)
    np.testing.assert_allclose(load_images(tiles).read_as(spec).read(0, SIZE), expected, atol=0.6)
    assert spec.described().startswith("7 bands, with bands 4,3,2 as red, green and blue, and the")


def test_rgb_alone_keeps_the_adapters_bands(dnc, tiles, wide):
    call = "predict", tiles, "--support", tiles, "--adapter", wide
    assert dnc(*call, "--rgb", "4,3,2").out == dnc(*call).out != ""


def test_bands_name_the_new_images_where_the_support_has_another_count(
    dnc, tiles, weights, tmp_path
):
    pytest.importorskip("rasterio")
    flags = "--model", weights, "--size", SIZE, "--steps", 2, "--bands", "7,6,5"
    dnc("adapt", tiles, *flags, "--out", adapter := tmp_path / "a.safetensors")
    layout = {"photometric": "minisblack", "planarconfig": "contig"}
    found = []
    for bands, given in (range(7), ()), ([4, 5, 6], ("--bands", "3,2,1")):
        scene = np.hstack([tile(label, 0) for label in (2, 0, 1, 1)])[..., bands]
        tifffile.imwrite(path := tmp_path / f"{len(bands)}.tif", scene, **layout)
        call = path, "--support", tiles, "--adapter", adapter, *given, "--json"
        mapped = dnc("map", *call, "--out", tmp_path / f"cover{len(bands)}.tif").out
        (row,) = json.loads(dnc("predict", *call).out)["predictions"]
        found.append((json.loads(mapped)["shares"], row["class"], row["confidence"]))
        assert json.loads(dnc("suggest", *call, "--count", 1).out)["suggestions"] == [path.name]
    assert found[0] == found[1]
    call = tmp_path / "7.tif", "--support", tiles, "--adapter", adapter, "--bands", "1,2,3"
    for ending in dnc("predict", *call), dnc("map", *call, "--out", tmp_path / "other.tif"):
        assert sum("adapted on bands 7,6,5; reading 1,2,3" in line for line in ending.log) == 1
    with pytest.raises(InputError, match="would replace its scene"):
        map_scene(models.load_backbone(weights), load_images(tiles), path, path)
