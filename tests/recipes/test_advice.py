"""What the user can give `neighbors` besides the images: a teacher, labels and a survey."""

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from dnc_ext import embed
from dnc_ext.data import load_digits
from dnc_ext.errors import InputError
from dnc_ext.recipes.neighbors.describe import joined
from dnc_ext.recipes.neighbors.guard import separation
from dnc_ext.recipes.neighbors.outside import Outside
from tests.recipes.test_conform import SIZE, changed, run, small_model, state


@pytest.fixture(scope="module")
def digits():
    return load_digits().subset(range(120))


def separated(model, images, labels=None):
    features = embed(model, images, size=SIZE, progress=False)
    labels = images.labels if labels is None else labels
    return separation(F.normalize(features - features.mean(0)), labels)


def test_a_model_learns_its_teachers_view(digits):
    """One holds that there are only odd and even digits, the other only low and high ones."""
    views, found = (digits.labels % 2, digits.labels // 5), []
    for view in views:
        model, teacher = small_model(), F.one_hot(view).numpy()
        options = {"steps": 30, "batch_size": 32, "flip": False, "learning_rate": 0.2}
        assert run(model, digits, teacher=teacher, **options).notes == []
        found.append(torch.tensor([separated(model, digits, each) for each in views]))
    parity, height = found[0] - found[1]
    assert parity > max(height, 0) + 0.05


def test_features_in_another_order_are_noticed(digits):
    features = embed(small_model(), digits, size=SIZE)[torch.randperm(120)]
    assert "in their order" in run(small_model(), digits, teacher=features, steps=1).notes[0]


def test_a_model_its_features_and_their_file_teach_alike(digits, tmp_path):
    """Also once a duplicate is dropped, and a part of the images is chosen."""
    images, teacher = digits.subset([0, 0, *range(1, 40)]), small_model("norm")[:6]
    features = embed(teacher, images, size=12, precision="auto")
    order = torch.randperm(41)
    np.savez(tmp_path / "f.npz", features=features[order], names=np.array(images.names)[order])
    options = {"max_images": 39, "steps": 2}
    expected = run(small_model(), images, teacher=teacher, teacher_size=12, **options)
    for given in features, tmp_path / "f.npz":
        found = run(small_model(), images, teacher=given, **options)
        assert found.losses == pytest.approx(expected.losses, rel=1e-2)
    assert run(small_model(), images, **options).losses != pytest.approx(expected.losses, rel=1e-2)
    assert expected.images <= 39


def test_a_transformer_gives_its_last_and_its_inner_tokens_at_any_size(digits, tmp_path):
    model = timm.create_model("test_vit", num_classes=0).eval()
    save_file(model.state_dict(), path := tmp_path / "vit.safetensors", {"model": "test_vit"})
    found = Outside(path, 32, digits).features(digits.subset(range(8)), torch.device("cpu"), False)
    model.set_input_size(img_size=(32, 32))
    spec = digits.input_spec(model, 32)
    tokens = model.forward_features(spec.normalize(digits.store(spec)[:8]))
    expected = torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)
    torch.testing.assert_close(found[0], expected, atol=0.05, rtol=0.05)
    after = []
    for block in model.blocks[1:]:
        block.register_forward_hook(lambda *call: after.append(model.norm(call[2])))
    model(spec.normalize(digits.store(spec)[:8]))
    parts = [each for x in after for each in (x[:, 0], x[:, 1:].mean(1), x[:, 1:].std(1, False))]
    torch.testing.assert_close(found[1], joined(parts), atol=0.02, rtol=0)


def test_a_needless_source_is_refused_before_the_survey(digits):
    model = small_model()
    model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    with pytest.raises(InputError, match="takes no source"):
        run(model, digits, max_images=8, source=digits)


def test_a_checkpoint_refuses_another_teacher(digits, tmp_path):
    images, options = digits.subset(range(12)), {"steps": 1, "checkpoint": tmp_path / "c"}
    run(small_model(), images, teacher=torch.eye(12), **options)
    run(small_model(), images, teacher=torch.eye(12), **options)
    for other in None, torch.eye(12).flip(0):
        with pytest.raises(InputError, match="other teacher"):
            run(small_model(), images, teacher=other, **options)


def test_labels_undo_a_harmful_run_and_keep_a_good_one(digits):
    support, model = load_digits().subset(range(120, 170)), small_model()
    before, options = state(model), {"steps": 20, "flip": False, "support": support}
    harmful = run(model, digits, learning_rate=30.0, **options)
    assert (harmful.findings["kept"], changed(model, before)) == (0, set())
    found = run(model, digits, teacher=F.one_hot(digits.labels), **options).findings
    assert found["kept"] > 0
    assert found["separation"] == pytest.approx(separated(model, support), abs=1e-3)
    assert found["separation"] > found["source_separation"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"teacher": torch.ones(119, 4)}, "one row for each of 120 images"),
        ({"teacher": torch.full((120, 4), torch.nan)}, "not finite"),
        ({"teacher": np.array([["a"]] * 120)}, "a model or numbers"),
        ({"teacher": "missing.npz"}, "cannot read the arrays"),
        ({"teacher": torch.ones(120, 4), "teacher_size": 8}, "for a model"),
        ({"teacher_size": 8}, "no teacher"),
        ({"teacher": "resnet18", "recipe": "simclr"}, "only the recipe neighbors"),
        ({"max_images": 8193}, "8,192"),
        ({"support": load_digits().at_most(1)}, "two images of one"),
        ({"support": load_digits().split(9)[0]}, "no labels"),
    ],
)
def test_bad_advice(digits, options, message):
    with pytest.raises(InputError, match=message):
        run(small_model(), digits, **options)
