"""The accuracy tables of docs/results.md, in about 15 minutes of one CPU core.

    python -m bench.heads_accuracy plantvillage runs/heads

Finished runs are kept, so the same command goes on after a stop.
"""

import json
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np

from dnc_ext import conform, prepare, save_adapter
from dnc_ext.commands.eval import execute
from dnc_ext.data import split_classes
from dnc_ext.experiments.meta_train import MetaRun
from dnc_ext.fewshot import wilcoxon
from dnc_ext.fewshot.heads import HEADS
from dnc_ext.files import write_atomically
from dnc_ext.inference import embed_maps
from dnc_ext.models import load_backbone
from dnc_ext.settings.research import Eval, MetaTrain

RESNET18 = "resnet18.a1_in1k"
SHOTS = ("1-shot", "5-shot")
BOTH = [name + suffix for name in HEADS for suffix in ("", "+tdm")]


class Runs:
    def __init__(self, data, out):
        self.out, self.split = out, split_classes(data, (12, 5, 5))
        self.job = MetaTrain.of(
            data=data, out=out, split=(12, 5, 5), ways=5, queries=5, episodes=1000
        )

    def result(self, title, head, *, reload=False, **settings):
        """Each test episode's accuracy, "untrained" and "trained", by shots."""
        model, record = (self.out / f"{title}-{head}.{end}" for end in ("safetensors", "json"))
        if not record.exists():
            run = MetaRun(self.job.changed(head=head, **settings))
            run.split = self.split  # the same images, already decoded
            if run.job.training.method == "frozen" and head.endswith(
                "+tdm"
            ):  # it starts as the plain head
                found = self.result(title, head.removesuffix("+tdm"), **settings)
            else:
                found = {"untrained": accuracies(run.score())}
            training = run.train(model.with_suffix(".checkpoint"))
            run.save(model)
            found["trained"] = accuracies(scores := run.score())
            if reload:
                job = Eval(data=self.job.data, head=str(model), episodes=self.job.training.episodes)
                again = execute(job)["accuracy"]
                assert all(again[shots]["mean"] == scores[shots].mean for shots in SHOTS)
                print(f"{model.name} reloads to the same accuracy")
            found |= {"steps": training.steps, **training.findings}
            write_atomically(record, json.dumps(found).encode())
        return json.loads(record.read_bytes())

    def adapter(self):
        """Adapted on 600 images of the training classes, without their labels."""
        if not (path := self.out / "adapted.safetensors").exists():
            model = load_backbone(RESNET18)
            prepare(model)
            conform(model, self.split.train.split(600)[0], size=64, steps=150)
            save_adapter(model, path)
        return path


@contextmanager
def shared_maps():
    """While one frozen backbone serves all heads, each set's maps are computed only once."""
    kept = {}

    def once(model, images, **options):
        if images not in kept:
            kept[images] = embed_maps(model, images, **options)
        return kept[images]

    with (
        patch("dnc_ext.fewshot.evaluation.embed_maps", once),
        patch("dnc_ext.recipes.episodic.embed_maps", once),
    ):
        yield


def accuracies(scores):
    return {shots: score.accuracies for shots, score in scores.items()}


def interval(values, sign=""):
    return f"{np.mean(values):{sign}.1f} ± {1.96 * np.std(values, ddof=1) / len(values) ** 0.5:.1f}"


def show(title, results, baselines, gain):
    """Prints a table, and returns the mean paired gains over the baselines."""
    print(f"\n{title}\n\n| Head | Untrained | 1-shot | 5-shot | {gain} |\n" + "|---" * 5 + "|")
    means = []
    for head, found in results.items():
        untrained = " / ".join(f"{np.mean(found['untrained'][shots]):.1f}" for shots in SHOTS)
        trained = " | ".join(interval(found["trained"][shots]) for shots in SHOTS)
        gains = [
            np.subtract(found["trained"][shots], baselines[head]["trained"][shots])
            for shots in SHOTS
            if head in baselines
        ]
        means += map(np.mean, gains)
        paired = " / ".join(interval(each, "+") for each in gains)
        print(f"| `{head}` | {untrained} | {trained} | {paired} |", flush=True)
    return means


def main(data, out):
    runs, gains = Runs(data, out), []

    def every_head(title, **settings):
        with shared_maps() if "method" in settings else nullcontext():
            results = {head: runs.result(title, head, **settings) for head in BOTH}
        plain = {f"{name}+tdm": results[name] for name in HEADS}
        gains.extend(show(title, results, plain, "Gain from TDM"))
        return results

    every_head("conv4", model="conv4", size=32, epochs=4, learning_rate=0.01)
    pretrained = {"size": 64, "epochs": 4}
    frozen = every_head("pretrained", model=RESNET18, method="frozen", **pretrained)
    head = "protonet+tdm"
    joint = runs.result("joint", head, model=RESNET18, method="atoms", reload=True, **pretrained)
    show("joint", {head: joint}, frozen, "Gain over the frozen backbone")
    short = {"size": 16, "epochs": 1, "learning_rate": 0.01}
    deep = runs.result("resnet12", head, model="resnet12", reload=True, **short)
    show("resnet12", {head: deep}, {}, "")
    every_head("adapted", adapter=runs.adapter(), method="frozen", **pretrained)
    print(f"\nTDM's gains, with a mean of {np.mean(gains):+.2f}: {wilcoxon(gains)}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
