"""What is installed, what has been built, and which kernels would run on this machine."""

import platform

import torch

from dnc_ext import __version__
from dnc_ext.errors import BuildError
from dnc_ext.ops import build, native
from dnc_ext.ops.build import targets
from dnc_ext.ops.conv import card, timings, tuner
from dnc_ext.ops.conv.kernel import ConvShape
from dnc_ext.ops.conv.table import COMPOSED, choose
from dnc_ext.ops.packed.form import DIRECT, WINOGRAD

_EXAMPLES = {  # channels in and out, size, kernel, stride, groups
    "3x3, 64 channels": (64, 64, 56, 3, 1, 1),
    "3x3, 512 channels": (512, 512, 7, 3, 1, 1),
    "3x3, stride 2": (128, 256, 28, 3, 2, 1),
    "7x7 depthwise": (96, 96, 56, 7, 1, 96),
}


def status(build_now: bool = False) -> dict[str, dict[str, str]]:
    """With `build_now`, builds each backend that has a device, and raises if one fails."""
    versions = {
        "dnc_ext": __version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "cache": str(build.cache_folder()),
    }
    cpu = f"{targets.cpu_isa()}, {torch.get_num_threads()} threads"
    report = {"setup": versions, "cpu": {"device": cpu, **_backend("cpu", build_now)}}
    if torch.cuda.is_available():
        report["cuda"] = {"device": torch.cuda.get_device_name(), **_backend("cuda", build_now)}
        report["cuda against cuDNN"] = tuned(torch.device("cuda", torch.cuda.current_device()))
    else:
        report["cuda"] = {"device": "none that torch can use"}
    return report


def tuned(device: torch.device) -> dict[str, str]:
    """Which convolution kernels won on this kind of card, and which are disabled."""
    known = timings.known(card.card_of(device))
    disabled = {f"{name} (disabled)": f"it {fault}" for name, fault in known.disabled.items()}
    measured = known.measured_on or "never; `dnc tune` does it"
    return {"timed": measured, **disabled, **tuner.winners(known)}


def _backend(name: str, build_now: bool) -> dict[str, str]:
    if build_now:
        native.library(name)
    try:
        library, usable = _library(name), True
    except BuildError as error:
        library, usable = f"unavailable: {error}", False
    device = torch.device("cuda:0" if name == "cuda" else name)
    precision = "float32" if targets.cpu_isa() == "portable" else "int16"
    dtype = torch.bfloat16 if name == "cuda" else getattr(torch, precision)  # as conform trains
    entries = {"library": library}
    for title, (c, n, size, k, stride, groups) in _EXAMPLES.items():
        pairs = (stride, stride), (k // 2, k // 2), (1, 1)
        shape = ConvShape(128, c, n, (size, size), (k, k), k * k, *pairs, groups, dtype)
        plan = choose(shape, device) if usable else COMPOSED
        if plan.forward in (DIRECT, WINOGRAD):  # a job keeps a packed layer for both passes
            plan = plan._replace(backward=plan.forward)
        entries[title] = f"{plan.forward} forward, {plan.backward} backward"
    return entries


def _library(name: str) -> str:
    if (prebuilt := native.prebuilt_path(name)).exists():
        native.library(name)
        return f"built ahead of time: {prebuilt}"
    target = native.target(name)
    if target.path.exists():
        native.library(name)
        return f"built: {target.path}"
    return f"not built yet; {target.compile[0]} will build it on first use"
