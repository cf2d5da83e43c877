"""`dnc pretrain`: supervised training of a source model."""

from pathlib import Path
from typing import Annotated

from typer import Option

from dnc_ext.cli.options import Data, Device, Json, Size, job_from
from dnc_ext.cli.printing import print_json, print_text, say
from dnc_ext.experiments.pretrain_job import PretrainJob


def pretrain(
    data: Data,
    out: Annotated[Path, Option(metavar="FILE", help="The .safetensors file to write.")],
    layout: Annotated[
        str | None,
        Option(metavar="NAME", help="Read DATA as this benchmark set, such as miniimagenet."),
    ] = None,
    model: Annotated[str, Option(help="The architecture.")] = PretrainJob.model,
    size: Size = None,
    epochs: Annotated[int, Option(help="Passes over the images.")] = PretrainJob.epochs,
    batch_size: Annotated[int, Option(help="Images in a step.")] = PretrainJob.batch_size,
    learning_rate: Annotated[
        float, Option(help="Falls tenfold after 40%, 60% and 80% of the steps.")
    ] = PretrainJob.learning_rate,
    min_crop: Annotated[
        float, Option(help="The smallest share of an image's area in a view.")
    ] = PretrainJob.min_crop,
    held_out: Annotated[
        float, Option(help="The fraction of the images to score on, and not train on.")
    ] = PretrainJob.held_out,
    seed: Annotated[int, Option(help="Seeds the weights and the training.")] = PretrainJob.seed,
    device: Device = PretrainJob.device,
    as_json: Json = False,
) -> None:
    """Train a source model on labeled images, for dnc run --model FILE.

    The same command resumes after an interruption.

    Example: dnc pretrain miniImageNet --out resnet10.safetensors
    """
    job = job_from(PretrainJob, locals())
    job.check()
    from dnc_ext.experiments.pretraining import run_pretraining

    if (result := run_pretraining(job, say)) is None:
        return
    say(f"Wrote {job.out}")
    if as_json:
        print_json(result)
        return
    print_text(f"Loss in the last epoch: {result['loss']:.3f}")
    if held := result["held_out"]:
        print_text(
            f"Accuracy on {held['images']:,} held-out images: {held['accuracy']:.1f}%; "
            f"chance is {1 / len(result['classes']):.1%}"
        )
