"""The commands that lead from a folder of images to a classifier."""

from dnc_ext.cli.checked import check_text, map_text, verdict_text
from dnc_ext.cli.printing import Show, verification_table
from dnc_ext.settings.everyday import (
    Adapt,
    Check,
    Embed,
    Export,
    Finetune,
    Fit,
    Label,
    Map,
    Predict,
    Suggest,
    Unusual,
)


def label(job: Label, show: Show) -> None:
    """Label images in a page in your browser. Its guesses improve with each label.

    Without --adapter it adapts first, and keeps the adapter beside the table. Ctrl-C ends it.

    Example: dnc label photos --out labels.csv
    """
    from dnc_ext.commands.label import execute

    show(execute(job), "")


def fit(job: Fit, show: Show) -> None:
    """Make one classifier file from images and their labels. Without an adapter, it adapts first.

    Example: dnc fit photos --labels labels.csv --out leaves.safetensors
    """
    from dnc_ext.commands.fit import execute

    result = execute(job)
    show(result, verdict_text(result["check"]) if result["check"] else "")


def adapt(job: Adapt, show: Show) -> None:
    """Adapt a model to images without labels. The same command resumes after an interruption.

    Example: dnc adapt photos --out leaves.safetensors --preset balanced
    """
    from dnc_ext.commands.adapt import execute

    if result := execute(job):
        show(result, "")


def suggest(job: Suggest, show: Show) -> None:
    """Choose what to label. First come images that cover the set; with labels, doubtful ones.

    Example: dnc suggest photos --adapter leaves.safetensors --labels first.csv --out second.csv
    """
    from dnc_ext.commands.suggest import execute, suggestions_csv

    result = execute(job)
    show(result, "" if job.out else suggestions_csv(result))


def check(job: Check, show: Show) -> None:
    """Say how good the classifier of some labels is, class by class, and what would improve it.

    Example: dnc check labeled --adapter leaves.safetensors --out check.html
    """
    from dnc_ext.commands.check import execute

    result = execute(job)
    show(result, check_text(result))


def predict(job: Predict, show: Show) -> None:
    """Classify images by a few labeled ones, and write a CSV of each one's class and scores.

    Example: dnc predict photos --support labeled --adapter leaves.safetensors --out classes.csv
    """
    from dnc_ext.commands.predict import execute, predictions_csv

    result = execute(job)
    show(result, "" if job.out else predictions_csv(result))


def finetune(job: Finetune, show: Show) -> None:
    """Train an adapter on some hundreds of labels. It keeps the earlier weights if they are better.

    Example: dnc finetune labeled --adapter leaves.safetensors --out tuned.safetensors
    """
    from dnc_ext.commands.finetune import execute

    if result := execute(job):
        measure = "Mean average precision" if job.tables.multi_label else "Balanced accuracy"
        show(
            result,
            f"{measure} on {len(result['held_out']):,} held-out images: "
            f"{result['before']:.1f}% before, {result['after']:.1f}% after. "
            f"The adapter has the {'new' if result['kept'] else 'earlier'} weights.\n",
        )


def map_(job: Map, show: Show) -> None:
    """Classify each pixel or tile of a scene, and write a GeoTIFF and a picture of the classes.

    Example: dnc map scene.tif --labels points.geojson --out cover.tif
    """
    from dnc_ext.commands.map import execute

    result = execute(job)
    show(result, map_text(result) if "pixels" in result else "")


def unusual(job: Unusual, show: Show) -> None:
    """Rank images by how far they lie from good ones, or from each other, and show where.

    Example: dnc unusual parts --good passed --out odd.csv
    """
    from dnc_ext.commands.unusual import execute, ranking_csv

    result = execute(job)
    show(result, "" if job.out else ranking_csv(result))


def embed(job: Embed, show: Show) -> None:
    """Write each image's features and file name to a file for numpy.load.

    Example: dnc embed photos --adapter leaves.safetensors --out features.npz
    """
    from dnc_ext.commands.embed import execute

    show(execute(job), "")


def export(job: Export, show: Show) -> None:
    """Write the merged model with its preprocessing, for use without dnc_ext.

    Example: dnc export --adapter leaves.safetensors --support labeled --out leaves.onnx
    """
    from dnc_ext.commands.export import execute

    result = execute(job)
    show(result, verification_table(result["verified"]) if result["verified"] else "")


COMMANDS = [label, fit, adapt, suggest, check, predict, finetune, map_, unusual, embed, export]
