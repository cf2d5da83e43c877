"""With the real models: a gain on unfamiliar images, and no harm on photos."""

import numpy as np
from PIL import Image, ImageEnhance
from sklearn.datasets import load_sample_images

from dnc_ext import conform, evaluate, prepare
from dnc_ext.commands.adapt import adapted_model
from dnc_ext.data import as_image_set, load_digits
from dnc_ext.fewshot.episodes import sample_episodes
from dnc_ext.fewshot.evaluation import classify
from dnc_ext.inference.encoder import Encoder
from dnc_ext.models import load_backbone, record_read_out
from dnc_ext.settings.groups import Network


def gain_of_the_default(unlabeled, test):
    """At one shot, over DINOv2's own output at the same size."""
    model = adapted_model(unlabeled, Network(device="cpu"), progress=False)
    episodes = sample_episodes(test.labels, test.classes, 1, queries=7, episodes=300)
    both = Encoder(model, precision="auto").plain_and_read_out(test)
    plain, read_out = (classify(features, episodes, "centroid") for features in both)
    assert plain.mean < 95  # or no harm could show
    return read_out.gain_over(plain)


def test_the_default_gains_on_the_digits():
    unlabeled, others = load_digits().split(150)
    gain = gain_of_the_default(unlabeled, others.at_most(8))
    assert gain.mean - gain.ci95 > 5


def test_the_default_does_no_harm_on_photos():
    """A class is one place in a photo, seen from many distances, angles and lights."""
    rng, photos = np.random.default_rng(0), map(Image.fromarray, load_sample_images().images)
    places = [(p, x, y) for p in photos for x, y in ((150, 130), (320, 280), (490, 150))]

    def view(photo, x, y):
        half, (x, y) = rng.uniform(40, 90), rng.uniform(-35, 35, 2) + np.array([x, y])
        seen = photo.rotate(rng.uniform(-25, 25), Image.BILINEAR, center=(x, y))
        seen = seen.resize((64, 64), Image.BILINEAR, (x - half, y - half, x + half, y + half))
        for change in ImageEnhance.Color, ImageEnhance.Brightness:
            seen = change(seen).enhance(rng.uniform(0.4, 1.4))
        return seen

    def views(count):
        return as_image_set([(view(*p), k) for k, p in enumerate(places) for _ in range(count)])

    assert gain_of_the_default(views(20), views(8)).mean > -1.5


def test_training_resnet18_on_the_digits_improves_its_own_output():
    model = load_backbone("resnet18.a1_in1k")
    unlabeled, others = load_digits().split(200)
    test = others.at_most(20)

    def score():
        return evaluate(model, test, 1, classifier="centroid", episodes=100, size=32)

    before = score()
    prepare(model)
    conform(model, unlabeled, size=32, steps=15, flip=False)
    record_read_out(model, None)
    gain = score().gain_over(before)
    assert gain.mean - gain.ci95 > 5
