"""The main job on the GPU's default path, beside the composed float32 one. Fails if they differ.

python -m bench.gpu_job [--images CLASS_FOLDERS] [--weights RESNET18]
"""

import argparse
import copy
import sys
import time
from collections.abc import Sequence

import torch

from dnc_ext import conform, evaluate, load_images, prepare
from dnc_ext.data.loading import load_digits
from dnc_ext.errors import InputError
from dnc_ext.models import build, load_backbone

POINTS = 2  # two trainings that round differently end about a point apart
PATHS = {
    "default": ({}, {}),
    "composed float32": ({"algorithm": "composed"}, {"precision": "float32", "capture": False}),
}


def source_model(name: str, weights: str | None) -> torch.nn.Module:
    try:
        return load_backbone(name, weights)
    except InputError:
        if weights:
            raise
    print(f"{name} is not in the model cache: its weights are random here")
    torch.manual_seed(0)
    return build(name, pretrained=False).eval()


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", help="default: scikit-learn's digits")
    parser.add_argument("--model", default="resnet18.a1_in1k")
    parser.add_argument("--weights")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args(arguments)
    images = load_images(options.images) if options.images else load_digits()
    unlabeled, labeled = images.split(0.5)
    source = source_model(options.model, options.weights).to(options.device)

    def accuracy(model: torch.nn.Module) -> float:
        return evaluate(model, labeled, shots=5, size=options.size).mean

    print(f"un-adapted: {accuracy(source):.1f}% in five-shot episodes")
    scores = []
    for name, (preparing, training) in PATHS.items():
        model, start = copy.deepcopy(source), time.perf_counter()
        prepare(model, **preparing)
        done = conform(model, unlabeled, size=options.size, steps=options.steps, **training)
        seconds = time.perf_counter() - start
        scores.append(accuracy(model))
        print(
            f"{name}: {scores[-1]:.1f}% after {len(done.losses)} steps on {done.images} images in "
            f"{seconds:.1f} s; {done.precision}, {done.kernels}, captured: {done.captured}"
        )
    if abs(scores[0] - scores[1]) > POINTS:
        sys.exit(f"the two paths differ by more than {POINTS} points")


if __name__ == "__main__":
    main()
