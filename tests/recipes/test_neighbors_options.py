"""What the user can give `neighbors` besides the images: a teacher, labels and a survey."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from dnc_ext import embed
from dnc_ext.data import load_digits
from dnc_ext.errors import InputError
from dnc_ext.inference.encoder import Encoder
from dnc_ext.recipes.neighbors.kept_share import separation
from tests.recipes.test_conform import SIZE, changed, run, small_model, state


@pytest.fixture(scope="module")
def digits():
    return load_digits().subset(range(120))


def separated(model, images, labels=None):
    features = Encoder(model, read_out=False).embed(images)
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
    images, teacher = digits.subset([0, 0, *range(1, 40)]), small_model("norm")[:3]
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
        ({"teacher": "resnet18", "recipe": "simclr"}, "takes no teacher, which is for neighbors"),
        ({"max_images": 8193}, "8,192"),
        ({"support": load_digits().at_most(1)}, "two images of one"),
        ({"support": load_digits().split(9)[0]}, "no labels"),
    ],
)
def test_bad_options(digits, options, message):
    with pytest.raises(InputError, match=message):
        run(small_model(), digits, **options)
