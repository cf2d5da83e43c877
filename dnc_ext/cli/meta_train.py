"""`dnc meta-train`: a few-shot head and its backbone, trained on episodes."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from dnc_ext.cli.options import Device, Json, Size, Weights, job_from
from dnc_ext.cli.printing import print_accuracies, print_json, say
from dnc_ext.errors import InputError
from dnc_ext.experiments.meta_job import MetaFiles, MetaJob


def meta_train(
    data: Annotated[
        Path, Argument(help="A folder of class folders, or of train, val and test with those.")
    ],
    out: Annotated[
        Path, Option(metavar="DIR", help="Where to write model.safetensors and result.json.")
    ],
    head: Annotated[
        str, Option(help="protonet, dsn, dsn-affine, ctx or frn. Add +tdm for TDM.")
    ] = MetaJob.head,
    model: Annotated[
        str | None,
        Option(help="conv4 (the default) or resnet12, from scratch; or any pretrained model."),
    ] = None,
    weights: Weights = None,
    adapter: Annotated[
        Path | None, Option(metavar="FILE", help="Start from this adapted model.")
    ] = None,
    method: Annotated[
        str | None,
        Option(help="What of a pretrained model trains: atoms or another method, or frozen."),
    ] = None,
    layout: Annotated[
        str | None, Option(help="DATA is pets, dogs, cars, cub or cub-cropped, as published.")
    ] = None,
    split: Annotated[
        str | None, Option(metavar="A/B/C", help="How many classes train, validate and test.")
    ] = None,
    split_seed: Annotated[int, Option(help="Seeds the draw of those classes.")] = 0,
    ways: Annotated[int | None, Option(help="Classes in a training episode.")] = None,
    shots: Annotated[int, Option(help="Support images of each class.")] = MetaJob.shots,
    queries: Annotated[int, Option(help="Query images of each class.")] = MetaJob.queries,
    epochs: Annotated[
        int | None, Option(help="Default: 800 for conv4, 1200 for resnet12, 20 if pretrained.")
    ] = None,
    learning_rate: Annotated[
        float | None, Option(help="Default: 0.1 from scratch, 0.001 if pretrained.")
    ] = None,
    size: Size = None,
    episodes: Annotated[int, Option(help="Test episodes.")] = MetaJob.episodes,
    seed: Annotated[int, Option(help="Seeds the weights and the training.")] = MetaJob.seed,
    device: Device = MetaJob.device,
    as_json: Json = False,
) -> None:
    """Train a few-shot head on some classes, and score it on others. Run it again to resume.

    Example: dnc meta-train leaves --out run --head frn+tdm --method atoms --size 64
    """
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise InputError(
            "meta-train runs on one device; start it without torchrun, "
            "or share out several trainings with dnc benchmark"
        )
    arguments = dict(locals())
    del arguments["out"]
    job = job_from(MetaJob, arguments, split=None if split is None else _counts(split))
    job.check()
    files = MetaFiles.inside(out)
    from dnc_ext.experiments.meta_training import run_meta_job

    result = run_meta_job(job, files, say)
    say(f"Wrote {files.model} and {files.result}")
    if as_json:
        print_json(result)
        return
    rows = {title.capitalize(): scores for title, scores in result["accuracy"].items()}
    print_accuracies(result["evaluation"], rows, result["gain"])


def _counts(text: str) -> tuple[int, ...]:
    parts = text.split("/")
    if len(parts) != 3 or not all(map(str.isdecimal, parts)):
        raise BadParameter(f"'{text}' is not three counts, such as 12/5/5", param_hint="'--split'")
    return tuple(map(int, parts))
