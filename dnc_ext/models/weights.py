"""Local weights files. Nothing in them is ever run: torch's are read with `weights_only`."""

import json
import os
import pickle
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor, nn

from dnc_ext.errors import InputError, first_line
from dnc_ext.files import write_atomically
from dnc_ext.models.preprocessing import Preprocessing, preprocessing_of, record_preprocessing

FORMAT = 1
MANIFEST_KEY = "dnc_ext.weights"
ADAPTER_KEY = "dnc_ext.adapter"


def save_weights(model: nn.Module, name: str, path: str | os.PathLike[str]) -> None:
    """Writes a safetensors file that also says its architecture `name`, and its preprocessing."""
    manifest = {"format": FORMAT, "preprocessing": asdict(preprocessing_of(model))}
    tensors = {
        key: value.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for key, value in model.state_dict().items()
    }
    write_atomically(path, save(tensors, {"model": name, MANIFEST_KEY: json.dumps(manifest)}))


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
    try:
        if name := _metadata(path).get("model"):
            return name, {}
        config = json.loads(beside.read_bytes()) if beside.is_file() else {}
        if "architecture" in config:
            inputs = config.get("pretrained_cfg", config)
            overlay = {
                key: inputs[key] for key in ("input_size", "mean", "std", "tag") if key in inputs
            }
            options = {**config.get("model_args", {}), "pretrained_cfg_overlay": overlay}
            return config["architecture"], options
    except Exception as error:
        raise InputError(
            f"cannot read {path} or the config.json beside it: {first_line(error)}"
        ) from error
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
    wanted = model.state_dict()
    found = {
        key: value
        for key, value in _read(path).items()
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
    if manifest := _metadata(path).get(MANIFEST_KEY):
        record_preprocessing(model, _preprocessing(manifest, path))
    model.load_state_dict(found, strict=False)


def _metadata(path: Path) -> dict[str, str]:
    if path.suffix != ".safetensors":
        return {}
    with safe_open(path, "pt") as file:
        return file.metadata() or {}


def _preprocessing(text: str, path: Path) -> Preprocessing:
    try:
        manifest = json.loads(text)
        if manifest["format"] <= FORMAT:
            size, mean, std = (manifest["preprocessing"][key] for key in ("size", "mean", "std"))
            return Preprocessing(size, tuple(map(float, mean)), tuple(map(float, std)))
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} has a damaged manifest ({error!r})") from error
    raise InputError(f"{path} has the newer weights format {manifest['format']}; upgrade dnc_ext")


def _read(path: Path) -> dict[str, Tensor]:
    from timm.models import clean_state_dict

    _require_weights(path)
    try:
        if path.suffix == ".safetensors":
            return clean_state_dict(load_file(path))
        content = torch.load(path, map_location="cpu", weights_only=True)
        state = clean_state_dict(content.get("state_dict", content.get("model", content)))
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is not a plain file of tensors; save the model's state_dict() instead"
        ) from error
    except Exception as error:  # a damaged file fails in many ways
        raise InputError(f"cannot read the weights in {path}: {first_line(error)}") from error
    return {key: value for key, value in state.items() if isinstance(value, Tensor)}


def _require_weights(path: Path) -> None:
    if not path.is_file():
        raise InputError(f"there is no weights file {path}")
    with suppress(OSError, SafetensorError):  # reading it will say what is wrong
        if ADAPTER_KEY in _metadata(path):
            raise InputError(
                f"{path} is an adapter, not a model's weights; give it with --adapter, "
                "or merge it into its model with dnc export"
            )
