"""Building an architecture, without its classifier, by the library that its name points to."""

import difflib
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dnc_ext.errors import InputError, failing_as
from dnc_ext.models.backbone import backbone_of
from dnc_ext.models.few_shot import FEW_SHOT
from dnc_ext.models.hub import cache_first, impatient
from dnc_ext.models.info import info_of, input_spec_of, note
from dnc_ext.models.places import located_folder
from dnc_ext.models.resizing import can_resize

RESNET10_LAYERS = (1, 1, 1, 1)

# Each library takes seconds to import, which users with a model of their own need not wait.


def build(name: str, *, pretrained: bool, **options: Any) -> nn.Module:
    """The architecture `name`, as `load_backbone` takes it, without its classifier.

    Args:
        pretrained: With its published weights, or else freshly initialised.
        options: For `timm.create_model`.

    Raises:
        InputError: The name is unknown, or the download fails.

    Example:
        >>> model = build("conv4", pretrained=False)
    """
    remedy = "without a network, give a local file with --weights" if pretrained else ""
    # The hub's client alone raises a dozen unrelated types.
    with failing_as(f"cannot load model '{name}'", Exception, remedy=remedy):
        name = located_folder(name)
        if name in UNPUBLISHED:
            if pretrained:
                job = "pretrain" if name == "resnet10" else "meta-train"
                raise InputError(
                    f"{name} has no published weights; give the file that `dnc {job}` wrote"
                )
            note(model := UNPUBLISHED[name](), name=name)
            return model
        if name.startswith("torchvision:"):
            return _from_torchvision(name, pretrained)
        if name.startswith("timm/"):
            return _from_timm(f"hf-hub:{name}", pretrained, options)
        if Path(name, "config.json").is_file() or ("/" in name and ":" not in name):
            load = partial(_from_transformers, name, pretrained)
            return load() if Path(name).is_dir() else cache_first(name, load)
        return _from_timm(name, pretrained, options)


def resnet10() -> nn.Module:
    """The few-shot benchmarks' ResNet-10: a ResNet-18 with one block in each stage."""
    from timm.models.resnet import BasicBlock, ResNet

    block: Any = BasicBlock  # timm annotates it as an instance
    model = ResNet(block, RESNET10_LAYERS, num_classes=0, zero_init_last=False)
    vars(model)["pretrained_cfg"] = {"architecture": "resnet10", "classifier": "fc"}
    return model


UNPUBLISHED: dict[str, Callable[[], nn.Module]] = {"resnet10": resnet10, **FEW_SHOT}


def _from_timm(name: str, pretrained: bool, options: dict[str, Any]) -> nn.Module:
    import timm

    if ":" not in name:
        _require_known(name, [*timm.list_pretrained(), *timm.list_models(), *UNPUBLISHED])
    create = partial(
        timm.create_model, name, pretrained=pretrained, **{**options, "num_classes": 0}
    )
    with impatient():  # a few of timm's weights are not on the hub
        model = create() if name.startswith("local-dir:") else cache_first(name, create)
    note(model, timm_options=options)
    return model


def timm_arguments(model: nn.Module) -> tuple[str, dict[str, Any]]:
    """The architecture and options from which timm alone builds a model of `build`."""
    import timm

    architecture = getattr(model, "pretrained_cfg", {}).get("architecture", "")
    channels = input_spec_of(model).channels
    bands = {"in_chans": channels} if channels != 3 else {}
    if architecture == "resnet10":
        return "resnet18", {"layers": RESNET10_LAYERS, **bands}
    if ":" in architecture or not timm.is_model(architecture):
        raise InputError("it is not one of timm's architectures")
    options = info_of(model).timm_options | bands
    if (backbone := backbone_of(model)).position_names() and can_resize(model):
        options["img_size"] = backbone.model.patch_embed.img_size[0]
    return architecture, {key: options[key] for key in options if key != "pretrained_cfg_overlay"}


def _from_torchvision(name: str, pretrained: bool) -> nn.Module:
    """torchvision:resnet18, or with a version of the weights, torchvision:resnet18.IMAGENET1K_V1"""
    from torchvision import models

    prefixed, _, version = name.partition(".")
    _require_known(prefixed, [f"torchvision:{known}" for known in models.list_models(models)])
    architecture = prefixed.removeprefix("torchvision:")
    versions = models.get_model_weights(architecture).__members__
    if version:
        _require_known(name, [f"{prefixed}.{known}" for known in versions])
    weights = versions[version or "DEFAULT"]
    with impatient(), redirect_stdout(sys.stderr):  # torch announces a download there
        model = models.get_model(architecture, weights=weights if pretrained else None)
    *_, classifier = (
        path for path, layer in model.named_modules() if isinstance(layer, (nn.Linear, nn.Conv2d))
    )
    model.set_submodule(classifier, nn.Identity())
    inputs = weights.transforms()
    model.pretrained_cfg = {  # in timm's form, which the rest of this package reads
        "architecture": name,
        "classifier": classifier,
        "input_size": inputs.crop_size,
        "mean": inputs.mean,
        "std": inputs.std,
    }
    return model


def _from_transformers(name: str, pretrained: bool) -> nn.Module:
    try:
        from transformers import AutoConfig, AutoModel
    except ImportError as error:
        raise InputError(f"'{name}' needs transformers; run: pip install transformers") from error

    options: dict[str, Any] = {"trust_remote_code": False, "dtype": torch.float32}
    if pretrained:
        model, loading = AutoModel.from_pretrained(name, output_loading_info=True, **options)
        # transformers would leave these at random values.
        if missing := [key for key in loading["missing_keys"] if "num_batches_tracked" not in key]:
            raise InputError(f"'{name}' lacks {len(missing)} of its tensors, such as {missing[0]}")
    else:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        model = AutoModel.from_config(config, **options)
    if model.main_input_name != "pixel_values":
        raise InputError(f"'{name}' is not an image model: it takes {model.main_input_name}")
    return model


def _require_known(name: str, known: Sequence[str]) -> None:
    if name not in known:
        close = difflib.get_close_matches(name, known, n=3)
        hint = f"did you mean {', '.join(close)}?" if close else "give a timm name or a file"
        raise InputError(f"unknown model '{name}'; {hint}")
