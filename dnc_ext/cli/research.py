"""The commands that score and compare."""

from dataclasses import asdict
from pathlib import Path
from statistics import fmean

from dnc_ext.cli.printing import Show, accuracy_table
from dnc_ext.errors import InputError, failing_as
from dnc_ext.settings import research
from dnc_ext.settings.research import GRIDS


def run(job: research.Run, show: Show) -> None:
    """Adapt a model on some of the images, without their labels, and score it on the rest.

    Example: dnc run eurosat --out run --unlabeled 1350 --size 64 --steps 150
    """
    from dnc_ext.commands.run import execute

    if result := execute(job):
        before, after = result["accuracy"].values()
        rows, read_out = {"Source model": before}, result.get("read_out", {})
        if trained := read_out and result["training"]["steps"]:
            rows["Its read-out"] = read_out["accuracy"]
        text = accuracy_table(result, rows | {"Adapted": after})
        if trained:
            gave, added = (
                " / ".join(f"{gain['mean']:+.2f}" for gain in read_out[key].values())
                for key in ("gain", "added_by_training")
            )
            text += f"The read-out gave {gave} points, and the training added {added}.\n"
        if groups := result["evaluation"].get("groups"):
            text += f"The intervals count the images' {groups:,} groups.\n"
        show(result, text + (f"{result['worse']}\n" if result["worse"] else ""))


def eval(job: research.Eval, show: Show) -> None:
    """Score a model, an adapter or a head on few-shot episodes of labeled images.

    Example: dnc eval leaves --adapter leaves.safetensors --ways 3
    """
    from dnc_ext.commands.eval import execute

    result = execute(job)
    rows = {"Source model": result["source"]} if job.network.adapter else {}
    rows["Adapted" if job.network.adapter else "Accuracy"] = result["accuracy"]
    show(result, accuracy_table(result, rows))


def benchmark(job: research.Benchmark, show: Show) -> None:
    """Run a grid of experiments, and write its tables. Run it again to resume.

    Example: dnc benchmark quick --data data --out runs/quick
    """
    if not (path := Path(job.grid) if Path(job.grid).is_file() else GRIDS.get(job.grid)):
        raise InputError(f"there is no grid file {job.grid}; built in are: {', '.join(GRIDS)}")
    with failing_as(f"cannot read {job.grid} as UTF-8 text", OSError, UnicodeError):
        text = path.read_text(encoding="utf-8-sig")
    if job.show:
        return show({"grid": text}, text)
    from dnc_ext.experiments.benchmark import execute

    return execute(job, text, show)


def meta_train(job: research.MetaTrain, show: Show) -> None:
    """Train a few-shot head on some classes, and score it on others. Run it again to resume.

    Example: dnc meta-train leaves --out run --head frn+tdm --method atoms --size 64
    """
    from dnc_ext.experiments.meta_train import execute

    result = execute(job)
    rows = {title.capitalize(): scores for title, scores in result["accuracy"].items()}
    show(result, accuracy_table(result, rows))


def pretrain(job: research.Pretrain, show: Show) -> None:
    """Train a source model on labeled images, for dnc run --model FILE. Run it again to resume.

    Example: dnc pretrain miniImageNet --out resnet10.safetensors
    """
    from dnc_ext.experiments.pretrain import execute

    if result := execute(job):
        text = f"Loss in the last epoch: {result['loss']:.3f}\n"
        if held := result["held_out"]:
            text += f"Accuracy on {held['images']:,} held-out images: {held['accuracy']:.1f}%; "
            text += f"chance is {1 / len(result['classes']):.1%}\n"
        show(result, text)


def explain(job: research.Explain, show: Show) -> None:
    """Draw an episode's channel weights, and where in each image the weighted channels respond.

    Example: dnc explain leaves --head run/model.safetensors --out episode.png
    """
    from dnc_ext.experiments.explain import execute

    show(execute(job), "")


def compare(job: research.Compare, show: Show) -> None:
    """Test paired results: the exact Wilcoxon signed-rank test, with a Bonferroni threshold.

    Example: dnc compare results.csv --baseline frn --candidate frn+tdm --tests 4
    """
    from dnc_ext.experiments.pairs import read_differences
    from dnc_ext.fewshot import wilcoxon

    changes = read_differences(job.table, job.baseline, job.candidate)
    found = wilcoxon(changes, tests=job.tests, alpha=job.alpha)
    verdict = "Significant" if found.significant else "Not significant"
    show(
        asdict(found) | {"significant": found.significant},
        f"{found.pairs} pairs, {found.ties} of them equal; mean difference {fmean(changes):+.4g}\n"
        f"W+ = {found.positive:g}, W- = {found.negative:g}\n"
        f"p = {f'{found.p:.4g}'.replace('e-0', 'e-')} (exact, one-sided)\n"
        f"{verdict} at the Bonferroni threshold of {found.threshold:.4g}\n",
    )


COMMANDS = [run, eval, benchmark, meta_train, pretrain, explain, compare]
