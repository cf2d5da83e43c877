"""Local weights files. Nothing in them is ever run: torch's are read with `weights_only`."""

import json
import logging
import pickle
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from dnc_ext import archive
from dnc_ext.errors import InputError, failing_as, first_line
from dnc_ext.files import StrPath
from dnc_ext.models.info import input_spec_of, note, unwrapped
from dnc_ext.models.input_spec import InputSpec
from dnc_ext.models.places import portable_folder

FORMAT = 3


def save_weights(model: nn.Module, name: str, path: StrPath, *beside: archive.Part) -> None:
    """Writes a safetensors file that also says its architecture `name`, and the model's input."""
    spec = input_spec_of(model)
    manifest = {"format": spec.manifest_format, "preprocessing": spec.as_json()}
    weights = archive.Part("weights", manifest, unwrapped(model).state_dict())
    archive.write(path, weights, *beside, model=portable_folder(name))


def timm_weights_in(folder: Path) -> Path | None:
    """The weights of a folder as timm and `dnc export` write it. transformers' has other keys."""
    with suppress(OSError, ValueError, TypeError):
        if "architecture" in json.loads((folder / "config.json").read_bytes()):
            return folder / "model.safetensors"
    return None


def described_model(path: Path) -> tuple[str, dict[str, Any]]:
    """The timm name and options of the model in `path`, from its metadata or its config.json."""
    _require_weights(path)
    beside = path.with_name("config.json")
    with failing_as(f"cannot read {path} or the config.json beside it", Exception):
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                if name := (file.metadata() or {}).get("model"):
                    return name, {}
        config = json.loads(beside.read_bytes()) if beside.is_file() else {}
        if "architecture" in config:
            inputs = config.get("pretrained_cfg", config)
            overlay = {
                key: inputs[key] for key in ("input_size", "mean", "std", "tag") if key in inputs
            }
            options = {**config.get("model_args", {}), "pretrained_cfg_overlay": overlay}
            return config["architecture"], options
    if "model_type" in config:
        raise InputError(f"{path} belongs to a transformers model; give its folder instead")
    raise InputError(
        f"{path} does not say which architecture it is for; name both, "
        f"as in --model resnet18 --weights {path}"
    )


def load_weights(model: nn.Module, path: Path, name: str) -> None:
    """Loads the file into `model`, leaving out its classifier. Anything else must match."""
    classifier = getattr(model, "pretrained_cfg", {}).get("classifier") or ()
    heads = tuple(
        f"{head}." for head in ([classifier] if isinstance(classifier, str) else classifier)
    )
    wanted, (tensors, spec) = model.state_dict(), _read(path)
    if prefix := _prefix(tensors, wanted, path):
        logging.getLogger(__name__).info(f"Using the weights under '{prefix}' in {path}")
        tensors = {k.removeprefix(prefix): t for k, t in tensors.items() if k.startswith(prefix)}
    found = {
        key: value
        for key, value in tensors.items()
        if key in wanted or not key.startswith((*heads, "head/"))  # or a few-shot head
    }
    problems = {
        "missing": [
            key for key in wanted if key not in found and not key.endswith("num_batches_tracked")
        ],
        "unexpected": [key for key in found if key not in wanted],
        "of another shape": [
            key for key in wanted if key in found and found[key].shape != wanted[key].shape
        ],
    }
    if any(problems.values()):
        listed = (
            f"{len(keys)} {kind} (first {keys[0]})" for kind, keys in problems.items() if keys
        )
        raise InputError(f"the tensors of {path} do not fit {name}: {', '.join(listed)}")
    model.load_state_dict(found, strict=False)
    if spec:
        note(model, input_spec=spec)


def _prefix(tensors: dict[str, Tensor], wanted: dict[str, Tensor], path: Path) -> str:
    """Under which all wanted tensors lie, as "backbone." does in a checkpoint of Lightning's."""
    shapes = {k: t.shape for k, t in wanted.items() if not k.endswith("num_batches_tracked")}
    first = next(iter(shapes), "")
    fitting = [
        prefix
        for prefix in (key.removesuffix(first) for key in tensors if key.endswith(first))
        if all(prefix + k in tensors and tensors[prefix + k].shape == shapes[k] for k in shapes)
    ]
    if "" in fitting or not fitting:
        return ""
    chosen, *others = fitting
    # A module that is registered twice is saved twice.
    if any(not tensors[chosen + k].equal(tensors[other + k]) for other in others for k in shapes):
        raise InputError(
            f"{path} holds this model {len(fitting)} times, under "
            f"{' and '.join(map(repr, fitting))}; save the state_dict() of the one that you mean"
        )
    return chosen


def _read(path: Path) -> tuple[dict[str, Tensor], InputSpec | None]:
    from timm.models import clean_state_dict

    _require_weights(path)
    if archive.peek(path, "weights"):
        with archive.reading(path, "weights", FORMAT) as part:
            return dict(part.tensors), InputSpec.from_json(part.manifest["preprocessing"])
    try:
        if path.suffix == ".safetensors":
            return clean_state_dict(load_file(path)), None
        content = torch.load(path, map_location="cpu", weights_only=True)
        state = clean_state_dict(content.get("state_dict", content.get("model", content)))
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is not a plain file of tensors; save the model's state_dict() instead"
        ) from error
    except Exception as error:  # a damaged file fails in many ways
        raise InputError(f"cannot read the weights in {path}: {first_line(error)}") from error
    return {key: value for key, value in state.items() if isinstance(value, Tensor)}, None


def _require_weights(path: Path) -> None:
    if not path.is_file():
        raise InputError(f"there is no weights file {path}")
    if archive.peek(path, "adapter"):
        raise InputError(
            f"{path} is an adapter, not a model's weights; give it with --adapter, "
            "or merge it into its model with dnc export"
        )
