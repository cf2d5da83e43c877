"""`dnc eval`: the few-shot accuracy of a model, an adapter or a head."""

from typing import Annotated, Any

from typer import Option

from dnc_ext.cli import options
from dnc_ext.cli.options import job_from
from dnc_ext.cli.printing import print_accuracies, print_json, say
from dnc_ext.pipelines.scoring_job import ScoringJob


@options.taking(options.OfModel)
def evaluate(
    data: options.Data,
    labels: options.Labels = None,
    head: Annotated[
        str | None,
        Option(help="A file from meta-train; or protonet, dsn, ctx or frn, untrained."),
    ] = None,
    classifier: Annotated[
        str | None, Option(help="Without a head: probe (the default), or another, as in run.")
    ] = None,
    layout: options.Layout = None,
    all_classes: options.AllClasses = False,
    ways: Annotated[int, Option(help="Classes in an episode.")] = ScoringJob.ways,
    shots: Annotated[
        list[int] | None, Option(help="Support images a class. May be repeated. Default: 1 and 5.")
    ] = None,
    queries: Annotated[
        int | None, Option(help="Query images a class. Default: 15; with a head, 16.")
    ] = None,
    episodes: Annotated[int | None, Option(help="Default: 600; with a head, 10,000.")] = None,
    seed: options.Seed = ScoringJob.seed,
    as_json: options.Json = False,
    **shared: Any,
) -> None:
    """Score a model, an adapter or a head on few-shot episodes of labeled images.

    Example: dnc eval leaves --adapter leaves.safetensors --ways 3
    """
    job = job_from(ScoringJob, locals(), shots=tuple(shots or ScoringJob.shots))
    job.check()
    from dnc_ext.pipelines.scoring import run_scoring

    result = run_scoring(job, say)
    if as_json:
        print_json(result)
    elif job.adapter:
        rows = {"Source model": result["source"], "Adapted": result["accuracy"]}
        print_accuracies(result["evaluation"], rows, result["gain"])
    else:
        print_accuracies(result["evaluation"], {"Accuracy": result["accuracy"]})
