"""What fine-tuning, and then int8, make of ResNet-18's accuracy.

    python -m bench.finetuning DATA RUNS eurosat blood

DATA holds the sets' class folders. RUNS keeps their adapters.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import onnxruntime
from sklearn.metrics import balanced_accuracy_score
from torch import nn

from dnc_ext import (
    conform,
    export,
    finetune,
    load_adapter,
    load_images,
    predict,
    prepare,
    save_adapter,
)
from dnc_ext.data import ImageSet
from dnc_ext.inference.export.onnx_file import input_of
from dnc_ext.models import input_spec_of, load_backbone
from dnc_ext.training import reusing_memory

MODEL, SIZE, POOL, TESTED = "resnet18.a1_in1k", 64, 1350, 300


def accuracy(model: nn.Module, pool: ImageSet, test: ImageSet) -> float:
    found = predict(model, pool, test, size=SIZE, progress=False).classes
    return 100 * balanced_accuracy_score(test.labels, list(map(test.classes.index, found)))


def int8_figures(model: nn.Module, pool: ImageSet, test: ImageSet) -> tuple[float, float | None]:
    """The accuracy, and the agreement with `predict`."""
    with TemporaryDirectory() as folder:
        found = export(model, path := Path(folder, "model.onnx"), pool, int8=True, verify=test)
        session, spec = onnxruntime.InferenceSession(path), input_spec_of(model)
    batches = ({"images": input_of(pixels, spec).numpy()} for pixels in test.batches(spec, 32))
    guesses = [guess for batch in batches for guess in session.run(None, batch)[0].argmax(1)]
    print(found, file=sys.stderr)
    return 100 * balanced_accuracy_score(test.labels, guesses), found["int8"].agreement


def main(data: Path, runs: Path, names: list[str]) -> None:
    print("| Set | Un-adapted | Adapted | Fine-tuned | In int8 | Same class |\n" + "|---" * 6 + "|")
    for name in names:
        images, model = load_images(data / name), load_backbone(MODEL)
        unlabeled, rest = images.split(POOL)
        positions = {name: position for position, name in enumerate(images.names)}
        pool, test = images.subset([positions[n] for n in unlabeled.names]), rest.at_most(TESTED)
        figures = [accuracy(model, pool, test)]
        if not (adapter := runs / f"{name}-r18-{SIZE}.safetensors").exists():
            prepare(model)
            conform(model, unlabeled, size=SIZE)
            save_adapter(model, adapter)
        figures.append(accuracy(model := load_adapter(load_backbone(MODEL), adapter), pool, test))
        finetune(model, pool)
        save_adapter(model, runs / f"{name}-r18-{SIZE}-tuned.safetensors")
        figures += [accuracy(model, pool, test), *int8_figures(model, pool, test)]
        print(f"| {name} | {' | '.join(f'{figure:.1f}' for figure in figures)} |", flush=True)


if __name__ == "__main__":
    with reusing_memory():
        main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
