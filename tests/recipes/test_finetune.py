import copy
import signal

import pytest
import torch
from sklearn.metrics import balanced_accuracy_score
from torch.utils.data import TensorDataset

from dnc_ext import check, evaluate, finetune, load_adapter, merge, predict, prepare, save_adapter
from dnc_ext.data import as_image_set, load_digits
from dnc_ext.errors import DncWarning, InputError
from tests.recipes.test_conform import SIZE, changed, small_model, state


@pytest.fixture(scope="module")
def digits():
    return load_digits().at_most(20)


def tune(model, images, **options):
    defaults = {"size": SIZE, "steps": 4, "batch_size": 32, "flip": False, "min_crop": 1.0}
    return finetune(model, images, progress=False, precision="float32", **defaults | options)


def dataset(pixels, labels):
    return as_image_set(TensorDataset(pixels.permute(0, 3, 1, 2), torch.as_tensor(labels)))


def test_the_figures_are_those_of_predict(digits):
    result = tune(model := small_model(), digits, steps=30)
    held = [name in result.held_out for name in digits.names]
    test, rest = (digits.subset([i for i in range(200) if held[i] == side]) for side in (1, 0))
    assert test.labels.bincount().tolist() == [4] * 10
    for figure, network in (result.before, small_model()), (result.after, model):
        found = predict(network, rest, test, size=SIZE).classes
        truth = [digits.classes[label] for label in test.labels]
        assert figure == pytest.approx(100 * balanced_accuracy_score(truth, found))
    assert result.kept
    assert sum(result.training.losses[-5:]) < 0.8 * sum(result.training.losses[:5])


def test_held_out_images_never_train(digits):
    held = [digits.names.index(name) for name in tune(small_model(), digits).held_out]
    pixels = digits.pixels(SIZE).clone()
    expected = tune(small_model(), dataset(pixels, digits.labels)).training.losses
    pixels[held] = 255 - pixels[held]
    assert tune(small_model(), dataset(pixels, digits.labels)).training.losses == expected


def test_images_train_turned_only_if_they_have_no_up(digits):
    pixels = digits.pixels(SIZE)
    anyhow = torch.stack([image.rot90(number) for number, image in enumerate(pixels)])
    results = [
        tune(small_model(), dataset(each, digits.labels), steps=1, flip=flip)
        for each, flip in [(pixels, True), (anyhow, True), (anyhow, False)]
    ]
    assert [result.training.rotate for result in results] == [False, True, False]


def test_worse_weights_are_not_kept(digits):
    tune(model := small_model(), digits, steps=10)
    before = state(model)
    result = tune(model, digits, learning_rate=100)
    assert (result.kept, result.after < result.before, changed(model, before)) == (
        False,
        True,
        set(),
    )
    assert "earlier weights" in result.training.notes[0]


def test_an_interrupted_training_resumes(digits, tmp_path):
    expected, path = tune(whole := small_model(), digits), tmp_path / "checkpoint"
    with pytest.raises(SystemExit):
        tune(small_model(), digits, checkpoint=path, on_step=lambda *_: signal.raise_signal(15))
    assert tune(resumed := small_model(), digits, checkpoint=path) == expected
    assert not changed(resumed, state(whole))


def test_copies_are_not_held_out_and_rare_classes_do_no_harm(digits):
    rows = [*range(12), 0, 1]
    images = dataset(digits.pixels(SIZE)[rows], [0] * 9 + [1, 1, 2] + [0, 1])
    with pytest.warns(DncWarning) as caught:
        result = tune(small_model(), images)
    assert ["different classes" in str(w.message) for w in caught] == [True, False]
    assert (result.training.findings["duplicates"], result.training.images) == (2, 9)
    assert len(result.held_out) == 3


@pytest.mark.parametrize(
    ("labels", "options", "cause"),
    [
        ([0] * 4, {}, "two classes or more"),
        ([0, 0, 1, 2], {}, "two classes of two images"),
        ([0, 0, 1, 1], {"held_out": 0.9}, "held_out must be"),
    ],
)
def test_what_cannot_be_judged_is_refused(digits, labels, options, cause):
    with pytest.raises(InputError, match=cause):
        tune(small_model(), dataset(digits.pixels(SIZE)[:4], labels), **options)


def test_labels_that_trained_never_test(digits, tmp_path):
    source = merge(small_model())
    prepare(model := copy.deepcopy(source))
    first = tune(model, digits, steps=30)
    assert first.kept
    save_adapter(model, tmp_path / "tuned.safetensors")
    model = load_adapter(source, tmp_path / "tuned.safetensors")
    assert check(model, digits).tested == len(first.held_out)
    trained = digits.subset(
        [i for i, name in enumerate(digits.names) if name not in first.held_out]
    )
    with pytest.raises(InputError, match="all trained the adapter"):
        check(model, trained)
    with pytest.warns(DncWarning, match="left out 160 of these labeled images"):
        score = evaluate(model, digits, shots=1, queries=1, episodes=2)
    assert len(score.episodes.labels) == len(first.held_out)
    reordered = digits.subset(range(199, -1, -1))
    assert set(tune(model, reordered).held_out) == set(first.held_out)
