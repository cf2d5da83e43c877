"""What a classifier adds to its model's time, and how soon it follows a new label."""

import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from dnc_ext import Classifier, load_images, load_model, predict
from dnc_ext.data import Labels
from dnc_ext.inference.checking import check_features, few_rows
from dnc_ext.inference.examples import Examples
from dnc_ext.inference.linear_layer import fit_layer
from dnc_ext.inference.suggestion import Chooser
from dnc_ext.layers.fast_path import FastPath
from tests.pictures import noise, save

CLASSES, LABELED, IMAGES, SIDE = 10, 40, 200, 64


def dnc(*arguments):
    command = [sys.executable, "-m", "dnc_ext", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, check=True).stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A pile of JPEG tiles, and a table that labels some."""
    root = tmp_path_factory.mktemp("classifier")
    for number in range(IMAGES):
        coarse = noise(4, 4, 3, seed=number % CLASSES) // 2 + noise(4, 4, 3, seed=[number, 1]) // 4
        pixels = np.array(Image.fromarray(coarse).resize((SIDE, SIDE)))
        save(root / "pile" / f"{number}.jpg", pixels + noise(SIDE, SIDE, 3, seed=[number, 2]) // 8)
    rows = "".join(f"{number}.jpg,{number % CLASSES}\n" for number in range(LABELED))
    (root / "labels.csv").write_text(f"file,class\n{rows}")
    return root


@pytest.fixture(scope="module")
def files(folder):
    labeled = folder / "pile", "--labels", folder / "labels.csv", "--device", "cpu"
    small = "--model", "resnet18.a1_in1k", "--size", SIDE
    for name, flags in ("ResNet-18", small), ("DINOv2", ()):
        dnc(
            "fit", *labeled, "--preset", "balanced", *flags, "--out", folder / f"{name}.safetensors"
        )
    return {name: folder / f"{name}.safetensors" for name in ("ResNet-18", "DINOv2")}


@pytest.mark.parametrize("name", ["ResNet-18", "DINOv2"])
@torch.no_grad()
def test_one_image(race, folder, files, name):
    classifier, model = Classifier.load(files[name]), load_model(files[name])
    path, spec = folder / "pile" / "77.jpg", classifier.encoder.spec
    support = load_images(folder / "pile", labels=folder / "labels.csv")
    expected = predict(model, support, [path], progress=False)
    picture = Image.open(path).convert("RGB")
    given = {"a path": path, "a PIL image": picture, "an array": np.array(picture)}
    for each in given.values():
        found = classifier.predict(each)
        assert found.classes == expected.classes
        torch.testing.assert_close(found.confidences, expected.confidences, atol=1e-3, rtol=0)
    x = spec.normalize(load_images([path]).pixels(spec, progress=False))
    runners = {kind: partial(classifier.predict, each) for kind, each in given.items()}
    # The classifier needs the read-out too. The fast path without it is shown for scale.
    passes = {"model(x)": model, "fast, with the read-out": classifier.encoder.features}
    runners["fast, without it"] = partial(FastPath(model, "float32", fixed=True), x)
    race(
        "Classifier.predict of one image, against the model's own pass",
        f"{name} at {spec.size}",
        runners | {kind: partial(network, x) for kind, network in passes.items()},
        ours=list(given),
        peer=list(passes),
        each=1 / 1.5,
        rounds=40,
    )


@pytest.mark.parametrize("flag", ["--classifier", "--adapter"])
def test_cached_predict(race, folder, files, flag):
    labels = ("--labels", folder / "labels.csv") if flag == "--adapter" else ()
    run = partial(dnc, "predict", folder / "pile", flag, files["DINOv2"], *labels)
    assert run() == run()  # the first builds the model, and fills the cache
    importing = partial(subprocess.run, [sys.executable, "-c", "import torch"], check=True)
    race(
        "dnc predict with all features cached, against importing torch",
        f"{IMAGES} images, {flag}",
        {"dnc predict": run, "import torch": importing},
        ours="dnc predict",
        peer="import torch",
        each=1 / 2,
        rounds=3,
    )


@pytest.mark.parametrize("labeled", [40, 400])
def test_following_a_label(race, labeled):
    """Features whose spectrum falls as real ones' does, since that sets the number of steps."""
    torch.manual_seed(0)
    truth, spectrum = torch.arange(10_000) % CLASSES, torch.arange(1, 741) ** -0.6
    features = (
        torch.randn(CLASSES, 740)[truth] * spectrum**1.3 + torch.randn(10_000, 740) * spectrum
    )
    features, known = F.normalize(features), list(range(labeled))
    chooser, labels = Chooser(features), Labels.named(map(str, truth[known].tolist()))

    def follow():
        layer, others = fit_layer(features[known], labels), features[few_rows(len(features))]
        chooser.choose(24, chooser.images.take(known), layer.doubt(features))
        found = check_features(Examples.bare(features[known], labels), unlabeled=others)
        return layer.best(features)[1], found

    guesses, found = follow()
    assert found.accuracy.low < 100 * (guesses == truth).float().mean() < found.accuracy.high
    race(
        "a refit, the guesses, the next images and the check, among 10,000 images",
        f"{labeled} labels",
        {"follow": follow},
        ours="follow",
        limit=0.2,
    )
