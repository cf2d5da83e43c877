"""The two files that timm.create_model("local-dir:FOLDER", pretrained=True) loads."""

import json
from typing import Any

import timm
import torch
import torch.nn.functional as F
from safetensors.torch import save
from torch import nn

from dnc_ext import models
from dnc_ext.errors import InputError, first_line
from dnc_ext.inference.prediction import Classifier
from dnc_ext.models.libraries import timm_arguments

FORMAT = 1
TOLERANCE = 1e-3  # of the greatest output


def timm_folder(model: nn.Module, classifier: Classifier | None) -> dict[str, bytes]:
    """Of a merged model on the CPU, by file name. docs/formats.md specifies them."""
    try:
        architecture, arguments = timm_arguments(model)
        rebuilt = _rebuilt(model, classifier, architecture, arguments)
    except (InputError, RuntimeError) as error:
        raise InputError(
            f"timm cannot rebuild {models.architecture_of(model)}: {first_line(error)}; "
            "export it to ONNX instead, with --out FILE.onnx"
        ) from error
    inputs = models.preprocessing_of(model)
    layers = {key: rebuilt.pretrained_cfg.get(key) for key in ("first_conv", "classifier")}
    config = {
        "dnc_ext.format": FORMAT,
        "architecture": architecture,
        "model_args": arguments,
        "num_classes": rebuilt.num_classes,
        **({"label_names": classifier.classes} if classifier else {}),
        "pretrained_cfg": {
            "input_size": (3, inputs.size, inputs.size),
            "fixed_input_size": rebuilt.pretrained_cfg.get("fixed_input_size", False),
            "interpolation": "bilinear",
            "crop_mode": "squash",
            "crop_pct": 1.0,
            "mean": inputs.mean,
            "std": inputs.std,
            **layers,
        },
    }
    tensors = {
        name: tensor.clone(memory_format=torch.contiguous_format)
        for name, tensor in rebuilt.state_dict().items()
    }
    return {
        "config.json": f"{json.dumps(config, indent=2)}\n".encode(),
        "model.safetensors": save(tensors),
    }


@torch.no_grad()
def _rebuilt(
    model: nn.Module, classifier: Classifier | None, architecture: str, arguments: dict[str, Any]
) -> Any:
    """The model as timm will build it, once that is seen to compute the same."""
    classes = len(classifier.classes) if classifier else 0
    rebuilt: Any = timm.create_model(architecture, **{**arguments, "num_classes": classes}).eval()
    size = models.preprocessing_of(model).size
    probe = torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(0))
    expected = models.features(model, probe)
    unexpected = rebuilt.load_state_dict(model.state_dict(), strict=False).unexpected_keys
    if classifier:
        head = rebuilt.get_classifier()
        if not isinstance(head, nn.Linear | nn.Conv2d) or head.bias is None:
            raise InputError("its classifier there is not one linear layer")
        head.weight.copy_(classifier.weight.view_as(head.weight))
        head.bias.copy_(classifier.bias)
        expected = F.linear(expected, classifier.weight, classifier.bias)
    if (
        unexpected
        or not (rebuilt(probe) - expected).abs().max() <= TOLERANCE * expected.abs().max()
    ):
        raise InputError(f"its own {architecture} computes something else")
    return rebuilt
