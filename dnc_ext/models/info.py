"""What this library notes on a user's model, and what the model's own library says of it."""

from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from dnc_ext.errors import InputError, first_line, warn
from dnc_ext.models.backbone import backbone_of
from dnc_ext.models.calling import evaluating, unwrapped
from dnc_ext.models.hub import cache_first, is_known_to_lack
from dnc_ext.models.input_spec import IMAGENET, InputSpec
from dnc_ext.models.places import portable_folder, portable_path
from dnc_ext.models.read_out import ReadOut
from dnc_ext.old_pickles import drop_old_notes, old_notes

ATTRIBUTE = "_dnc_info"


@dataclass(frozen=True)
class ClosedForm:
    """Coefficients that follow from the source kernel as soft(K·atomsᵀ, l1)."""

    atoms: Tensor | None  # (m, kh·kw) on the CPU, before any training; None for the identity
    l1: float
    digest: str  # of the coefficients, to notice if they change; never written to a file


@dataclass
class Origin:
    """What a prepared model started from, for its adapter file."""

    method: str | None  # None after `divide` alone
    fingerprint: dict[str, str]  # each source parameter's digest, by name
    layers: dict[str, ClosedForm | None] = field(default_factory=dict)  # the divided ones
    stem: str | None = None  # its name, if it was given more bands
    labeled: tuple[str, ...] = ()  # digests of the images whose labels trained it


@dataclass(frozen=True)
class ModelInfo:
    """Lies on the model as a dict, so that copies and pickles carry it along, and so that the
    pickle of a merged model needs no class of ours.
    """

    name: str | None = None  # if the model's own library would give another, or none
    weights: str | None = None  # the absolute path of a local file
    timm_options: dict[str, Any] = field(default_factory=dict)
    input_spec: InputSpec | None = None
    origin: Origin | None = None
    read_out: ReadOut | None = None
    read_out_scales: Tensor | None = None  # `_scales_of` the model that the read-out is for


def info_of(model: nn.Module) -> ModelInfo:
    noted = _noted(unwrapped(model))
    spec, tensors = noted.pop("input_spec", None), noted.pop("read_out", None)
    read_out = tensors and ReadOut(**tensors)
    return ModelInfo(**noted, input_spec=spec and InputSpec.from_json(spec), read_out=read_out)


def read_out_of(model: nn.Module) -> ReadOut | None:
    """A read-out holds for its own weights only, so it is dropped if they have changed since."""
    if (info := info_of(model)).read_out and (then := info.read_out_scales) is not None:
        now = _scales_of(model)
        # The tolerance is that of a cast to 16 bits.
        if now.shape != then.shape or not torch.allclose(now, then, rtol=2**-7, atol=1e-4):
            warn(
                "the model has changed since its read-out was fitted, so that is dropped; "
                "conform(model, images, steps=0) fits another"
            )
            record_read_out(model, None)
            return None
    return info.read_out


def _scales_of(model: nn.Module) -> Tensor:
    """The values of its scales and biases, which every method trains and no merging changes."""
    vectors = [each.detach().float().cpu() for each in model.parameters() if each.ndim == 1]
    return torch.cat([*vectors, torch.zeros(1)]).sort().values


def record_read_out(model: nn.Module, read_out: ReadOut | None) -> None:
    """With None, `embed` and all that builds on it take the model's plain output again.

    Example:
        >>> record_read_out(model, None)
    """
    note(model, read_out=read_out)


def origin_of(model: nn.Module) -> Origin | None:
    return info_of(model).origin


def note(model: nn.Module, **changes: Any) -> None:
    """Sets fields of the model's `ModelInfo`."""
    if spec := changes.get("input_spec"):
        changes["input_spec"] = dict(vars(spec))
    if read_out := changes.get("read_out"):
        changes |= {"read_out": read_out.tensors(), "read_out_scales": _scales_of(model)}
    model = unwrapped(model)
    vars(model)[ATTRIBUTE] = _noted(model) | changes
    drop_old_notes(vars(model))


def _noted(model: nn.Module) -> dict[str, Any]:
    return dict(own[ATTRIBUTE]) if ATTRIBUTE in (own := vars(model)) else old_notes(own)


def name_of(model: nn.Module) -> str | None:
    """The name by which `load_backbone` gives this model's source again, if it has one."""
    weights = info_of(model).weights
    return f"{_own_name(model)}={weights}" if weights else _own_name(model)


def stored_name_of(model: nn.Module) -> str | None:
    """`name_of` for a file that may be passed on: it holds no absolute path."""
    name, weights = architecture_of(model), info_of(model).weights
    return f"{name}={portable_path(Path(weights))}" if weights else name


def architecture_of(model: nn.Module) -> str | None:
    """`stored_name_of`, without the file of any local weights."""
    return (name := _own_name(model)) and portable_folder(name)


def _own_name(model: nn.Module) -> str | None:
    config = getattr(model := unwrapped(model), "pretrained_cfg", None) or {}
    timm_name = ".".join(filter(None, (config.get("architecture"), config.get("tag"))))
    return info_of(model).name or timm_name or getattr(model, "name_or_path", None) or None


def input_spec_of(model: nn.Module, size: int | None = None) -> InputSpec:
    """What is recorded on the model, else what its library says, else ImageNet's at 224.

    A `size` is rounded to one that the model can take.
    """
    backbone = backbone_of(model)
    if not (spec := info_of(model).input_spec):
        spec = _published_spec(backbone.model)
        spec = replace(spec, size=backbone.working_size(spec.size))
    if size is None:
        return spec
    spec = replace(spec, size=size)  # which refuses a bad one
    return replace(spec, size=backbone.nearest_size(size))


def record_input_spec(model: nn.Module, spec: InputSpec) -> None:
    """Notes `spec` as the model's input, so that later calls and its adapter have it.

    A transformer that is built for one size is rebuilt for this one.

    Example:
        >>> record_input_spec(model, InputSpec(96, mean=(0.5,) * 3, std=(0.25,) * 3))
    """
    backbone = backbone_of(model)
    backbone.take_size(size := backbone.nearest_size(spec.size))
    note(model, input_spec=replace(spec, size=size))


def _published_spec(model: nn.Module) -> InputSpec:
    if config := getattr(model, "pretrained_cfg", None):
        size = config.get("input_size", [IMAGENET.size])[-1]
        known = {key: config[key] for key in ("mean", "std") if key in config}
        spec = InputSpec.from_json(IMAGENET.as_json() | known | {"size": size})
    else:
        name = getattr(model, "name_or_path", None)
        spec = _of_image_processor(name) if name else IMAGENET
    if (channels := _channels(model, spec)) == spec.channels:
        return spec
    return InputSpec(spec.size, (fmean(spec.mean),) * channels, (fmean(spec.std),) * channels)


@torch.no_grad()
def _channels(model: nn.Module, spec: InputSpec) -> int:
    """timm's `in_chans` leaves the configuration at three, so the convolutions are asked."""
    convs = (module for module in model.modules() if hasattr(module, "kernel_size"))
    counts = [count for conv in convs if isinstance(count := getattr(conv, "in_channels", ""), int)]
    if not counts or spec.channels in counts:
        return spec.channels
    try:  # it may rearrange its input first, as TResNet does
        with evaluating(model):
            model(torch.zeros(1, spec.channels, spec.size, spec.size).to(next(model.parameters())))
    except (RuntimeError, AssertionError, ValueError) as error:
        return counts[0] if "channel" in str(error) else spec.channels
    return spec.channels


@cache
def _of_image_processor(name: str) -> InputSpec:
    """Measured on plain colours, since each of transformers' processors has options of its own."""
    from transformers import AutoImageProcessor

    load = partial(AutoImageProcessor.from_pretrained, name, trust_remote_code=False)
    try:
        settled = Path(name).is_dir() or is_known_to_lack(name, "preprocessor_config.json")
        processor = load(local_files_only=True) if settled else cache_first(name, load)
    except InputError as error:  # the hub may well have one, so nothing is assumed
        raise InputError(f"cannot load the image processor of '{name}': {error}") from error
    except (OSError, ValueError) as error:
        if Path(name, "preprocessor_config.json").exists():
            raise InputError(
                f"cannot read the image processor of '{name}': {first_line(error)}"
            ) from error
        warn(f"assuming ImageNet's normalisation for '{name}': {first_line(error)}")
        return IMAGENET
    images = [Image.new("RGB", (256, 256), colour) for colour in ("black", "white", "red")]
    pixels = processor(images, return_tensors="pt")["pixel_values"]
    black, white, red = pixels.double().flatten(2).median(2).values
    if red[0] - black[0] < red[-1] - black[-1]:
        raise InputError(f"'{name}' takes BGR images, but dnc_ext feeds a model RGB")
    scale = 1 / (white - black)
    mean, std = (tuple(values.round(decimals=5).tolist()) for values in (-black * scale, scale))
    return InputSpec(pixels.shape[-1], mean, std)
