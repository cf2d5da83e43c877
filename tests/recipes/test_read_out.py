"""The read-out: what it computes, and that it follows a model through every call and file."""

import copy
import json
import pickle

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from sklearn.linear_model import Ridge

from dnc_ext import (
    Adapters,
    conform,
    embed,
    export,
    finetune,
    load_images,
    load_model,
    merge,
    predict,
    prepare,
    save_adapter,
)
from dnc_ext.data import load_digits
from dnc_ext.errors import DncWarning
from dnc_ext.inference.export.onnx_file import input_of
from dnc_ext.models import Description, input_spec_of, load_backbone, read_out_of, record_read_out
from dnc_ext.recipes.neighbors import regression as fitting
from dnc_ext.recipes.neighbors.components import components_of
from tests.pictures import class_folders
from tests.recipes.test_conform import changed, run, small_model, state

QUIET = {"progress": False}


@pytest.fixture(scope="module")
def digits():
    return load_digits().subset(range(100))


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("vit") / "vit.safetensors"
    save_file(timm.create_model("test_vit").state_dict(), path, {"model": "test_vit"})
    return path


@pytest.fixture(scope="module")
def adapted(vit, digits):
    prepare(model := load_backbone(vit))
    training = conform(model, digits, steps=2, size=30, batch_size=8, **QUIET)
    assert training.size == 32
    return model


def test_its_first_part_is_sklearns_ridge_regression_to_the_teacher():
    rows, teacher = torch.randn(330, 20), F.normalize(torch.randn(300, 4))
    fitted = fitting.fit_read_out(Description(rows[:300], []), [], 0, teacher)
    found = components_of([rows[:300]], [1.0], 20)
    standard = F.normalize((rows - found.mean) / found.deviation)
    ridge = Ridge(fitting.RIDGE).fit(standard[:300], teacher)
    expected = torch.from_numpy(ridge.predict(standard[300:])) - teacher.mean(0)
    estimate = fitted(Description(rows[300:], []))[:, :4]
    assert F.cosine_similarity(estimate, expected).min() > 0.995


def test_it_fades_into_the_plain_output_as_images_get_few():
    output, inner = torch.randn(1100, 16), torch.randn(1100, 64)

    def likeness(count):
        seen = Description(output[:count], [inner[:count]])
        fitted = fitting.fit_read_out(seen, [0], 1, F.normalize(torch.randn(count, 4)))
        features = fitted(Description(output[1000:], [inner[1000:]]))
        pair = torch.stack([torch.pdist(F.normalize(x)) for x in (features, output[1000:])])
        return pair.corrcoef()[0, 1]

    assert likeness(1000) < 0.5 < 0.9 < likeness(20)


def test_no_steps_give_it_alone_and_leave_the_models_own_output(digits):
    before = state(model := small_model().eval())
    plain = embed(model, digits, size=8, **QUIET)
    assert run(model, digits, steps=0).losses == []
    assert not changed(model, before)
    features = embed(model, digits, **QUIET)
    assert features.shape[1] > plain.shape[1]
    torch.testing.assert_close(features[:3], embed(model, digits.subset(range(3)), **QUIET))
    record_read_out(model, None)
    assert embed(model, digits, **QUIET).equal(plain)


def test_another_training_drops_it(digits):
    run(model := small_model(), digits, steps=0)
    run(model, digits, "simclr")
    assert read_out_of(model) is None


def test_a_users_own_training_drops_it_and_a_cast_does_not(digits):
    run(model := small_model().eval(), digits, steps=0)
    assert read_out_of(copy.deepcopy(model).bfloat16())
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-3)
    model(torch.randn(4, 3, 8, 8)).square().mean().backward()
    optimizer.step()
    with pytest.warns(DncWarning, match="has changed since its read-out"):
        assert embed(model, digits, **QUIET).shape == (100, 64)


def test_a_harmful_fine_tuning_gives_it_back(digits):
    run(model := small_model(), digits, steps=0)
    before = embed(model, digits, **QUIET)
    with pytest.warns(DncWarning, match="held out"):
        assert not finetune(model, digits, steps=3, learning_rate=50.0, **QUIET).kept
    assert embed(model, digits, **QUIET).equal(before)


def test_a_harmful_fine_tuning_on_more_bands_gives_it_back(digits):
    grey = digits.store(8)[:][..., :1].permute(0, 3, 1, 2) / 255
    bands = torch.cat([grey.expand(-1, 3, -1, -1), torch.rand(100, 2, 8, 8)], 1)
    tiles = torch.utils.data.TensorDataset(bands, digits.labeling.indices)
    three, five = (load_images(tiles, bands=each, range="0:1") for each in ("1,2,3", "1,2,3,4,5"))
    run(model := small_model(), three, steps=0)
    before = embed(model, three, **QUIET)
    with pytest.warns(DncWarning, match="held out"):
        assert not finetune(model, five, steps=3, learning_rate=50.0, **QUIET).kept
    torch.testing.assert_close(embed(model, five, **QUIET), before, atol=1e-3, rtol=0)


def test_ctrl_c_that_keeps_a_trainings_weights_drops_it(digits):
    def interrupt(*_):
        raise KeyboardInterrupt

    run(model := small_model(), digits, steps=0)
    before = state(model)
    with pytest.raises(KeyboardInterrupt):
        run(model, digits, on_step=interrupt)
    assert changed(model, before)
    assert read_out_of(model) is None


def test_a_support_without_a_training_is_said_to_be_unused(digits):
    (note,) = run(small_model(), digits, steps=0, support=digits).notes
    assert "labeled images were not used" in note


def test_it_follows_the_model_through_files_and_copies(adapted, vit, digits, tmp_path):
    few = digits.subset(range(4))
    save_adapter(adapted, path := tmp_path / "adapter.safetensors")
    merged = pickle.dumps(merge(copy.deepcopy(adapted)))
    assert b"dnc_ext." not in merged
    adapters = Adapters(load_backbone(vit), {"digits": path})
    for model in load_model(path), pickle.loads(merged), adapters.use("digits"):
        found, expected = (embed(each, few, **QUIET) for each in (model, adapted))
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    assert read_out_of(adapters.use(None)) is None


def test_the_cache_tells_read_outs_apart(digits, tmp_path):
    images, model = load_images(class_folders(tmp_path / "images", classes=2)), small_model()
    for pool in digits, digits.subset(range(50)):
        run(model, pool, steps=0)
        cached, fresh = (predict(model, images, images, cache=c) for c in (tmp_path, None))
        torch.testing.assert_close(cached.confidences, fresh.confidences)


def test_the_onnx_file_of_a_transformer_holds_it(adapted, digits, tmp_path):
    export(adapted, path := tmp_path / "vit.onnx", digits, **QUIET)
    few, spec = digits.subset(range(5)), input_spec_of(adapted)
    x = input_of(few.store(spec)[:], spec).numpy()
    (features,) = onnxruntime.InferenceSession(path).run(["features"], {"images": x})
    np.testing.assert_allclose(features, embed(adapted, few, **QUIET), atol=5e-3)


def test_a_timm_folder_classifies_the_plain_output_and_says_what_that_costs(
    adapted, digits, tmp_path
):
    with pytest.warns(DncWarning, match=r"plain output: [\d.]+% on held-out .* against [\d.]+%"):
        export(adapted, folder := tmp_path / "timm", digits, **QUIET)
    theirs = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    record_read_out(plain := copy.deepcopy(adapted), None)
    spec = input_spec_of(plain)
    found = theirs(spec.normalize(digits.store(spec)[:])).argmax(1).tolist()
    names = json.loads((folder / "config.json").read_text())["label_names"]
    assert [names[k] for k in found] == predict(plain, digits, digits, **QUIET).classes
