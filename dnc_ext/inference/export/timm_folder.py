"""The two files that timm.create_model("local-dir:FOLDER", pretrained=True) loads."""

import json
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import nn

from dnc_ext import archive, models
from dnc_ext.errors import InputError, first_line, warn
from dnc_ext.inference.export.instructions import instructions
from dnc_ext.inference.linear_layer import LinearLayer
from dnc_ext.models.libraries import timm_arguments

TOLERANCE = 1e-3  # of the greatest output


def timm_folder(model: nn.Module, classifier: LinearLayer | None) -> dict[str, bytes]:
    """Of a merged model on the CPU, by file name. docs/formats.md specifies them."""
    try:
        architecture, arguments = timm_arguments(model)
        rebuilt = _rebuilt(model, classifier, architecture, arguments)
    except (InputError, RuntimeError) as error:
        raise InputError(
            f"timm cannot rebuild {models.architecture_of(model)}: {first_line(error)}; "
            "export it to ONNX instead, with --out FILE.onnx"
        ) from error
    inputs = models.input_spec_of(model)
    mean, std, fields = inputs.mean, inputs.std, instructions(inputs)
    del fields["resize"]  # which is worded for ONNX
    if inputs.format > 1:  # in the units of the files
        warn(
            "timm's transforms cannot feed this model: clip the values to dnc_ext.range in "
            "config.json, and normalise them"
        )
        spans = list(zip(inputs.file_range, mean, std, strict=True))
        mean = tuple(low + share * (high - low) for (low, high), share, _ in spans)
        std = tuple(share * (high - low) for (low, high), _, share in spans)
    # Told the first convolution, timm up to 1.0.30 takes its weights for RGB ones. Of any other
    # count of bands, it leaves them out, and the layer stays random.
    named = ("first_conv", "classifier") if inputs.channels == 3 else ("classifier",)
    layers = {key: rebuilt.pretrained_cfg.get(key) for key in named}
    config = {
        "dnc_ext.format": inputs.format,
        **{f"dnc_ext.{key}": value for key, value in fields.items()},
        "architecture": architecture,
        "model_args": arguments,
        "num_classes": rebuilt.num_classes,
        **({"label_names": classifier.classes} if classifier else {}),
        **({"dnc_ext.multi_label": True} if classifier and classifier.multi_label else {}),
        "pretrained_cfg": {
            "input_size": (inputs.channels, inputs.size, inputs.size),
            "fixed_input_size": rebuilt.pretrained_cfg.get("fixed_input_size", False),
            "interpolation": "bilinear",
            "crop_mode": "squash",
            "crop_pct": 1.0,
            "mean": mean,
            "std": std,
            **layers,
        },
    }
    manifest = {"format": inputs.manifest_format, "preprocessing": inputs.as_json()}
    return {
        "config.json": f"{json.dumps(config, indent=2)}\n".encode(),
        "model.safetensors": archive.encode(
            archive.Part("weights", manifest, rebuilt.state_dict())
        ),
    }


@torch.no_grad()
def _rebuilt(
    model: nn.Module, classifier: LinearLayer | None, architecture: str, arguments: dict[str, Any]
) -> Any:
    """The model as timm will build it, once that is seen to compute the same."""
    classes = len(classifier.classes) if classifier else 0
    rebuilt: Any = timm.create_model(architecture, **{**arguments, "num_classes": classes}).eval()
    spec = models.input_spec_of(model)
    shape = 2, spec.channels, spec.size, spec.size
    probe = torch.randn(shape, generator=torch.Generator().manual_seed(0))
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
