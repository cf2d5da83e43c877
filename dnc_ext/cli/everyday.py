"""The commands that lead from a folder of images to a classifier."""

from dnc_ext.cli.printing import Show
from dnc_ext.settings.everyday import Adapt, Embed, Export, Map, Predict


def adapt(job: Adapt, show: Show) -> None:
    """Adapt a model to images without labels. The same command resumes after an interruption.

    Example: dnc adapt photos --out leaves.safetensors --size 128
    """
    from dnc_ext.pipelines.adapting import run_adapting

    if result := run_adapting(job):
        show(result, "")


def predict(job: Predict, show: Show) -> None:
    """Classify images by a few labeled ones, and write a CSV of file, class and confidence.

    Example: dnc predict photos --support labeled --adapter leaves.safetensors --out classes.csv
    """
    from dnc_ext.pipelines.applying import predictions_csv, run_predicting

    result = run_predicting(job)
    show(result, "" if job.out else predictions_csv(result))


def map_(job: Map, show: Show) -> None:
    """Classify a large scene tile by tile, and write a GeoTIFF and a picture of the classes.

    Example: dnc map scene.tif --adapter tiles.safetensors --support labeled --out cover.tif
    """
    from dnc_ext.pipelines.mapping import run_mapping

    show(run_mapping(job), "")


def embed(job: Embed, show: Show) -> None:
    """Write each image's features and file name to a file for numpy.load.

    Example: dnc embed photos --adapter leaves.safetensors --out features.npz
    """
    from dnc_ext.pipelines.applying import run_embedding

    show(run_embedding(job), "")


def export(job: Export, show: Show) -> None:
    """Write the merged model with its preprocessing, for use without dnc_ext.

    Example: dnc export --adapter leaves.safetensors --support labeled --out leaves.onnx
    """
    from dnc_ext.pipelines.exporting import run_exporting

    show(run_exporting(job), "")


COMMANDS = [adapt, predict, map_, embed, export]
