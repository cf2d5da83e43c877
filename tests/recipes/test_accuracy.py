"""What a user adapts for: with the real model, the default recipe raises few-shot accuracy."""

from dnc_ext import conform, evaluate, prepare
from dnc_ext.data import load_digits
from dnc_ext.models import load_backbone


def test_adapting_to_the_digits_raises_accuracy():
    model = load_backbone("resnet18.a1_in1k")
    unlabeled, others = load_digits().split(200)
    test = others.at_most(20)

    def score():
        return evaluate(model, test, 1, classifier="centroid", episodes=100, size=32)

    before = score()
    prepare(model)
    conform(model, unlabeled, size=32, steps=15, flip=False)
    gain = score().gain_over(before)
    assert gain.mean - gain.ci95 > 5
