"""Metric heads on feature maps, each with or without TDM. docs/heads.md has the formulas."""

from collections.abc import Callable
from functools import partial

import torch

from dnc_ext.errors import InputError
from dnc_ext.fewshot.heads.ctx import CTX
from dnc_ext.fewshot.heads.dsn import DSN
from dnc_ext.fewshot.heads.frn import FRN
from dnc_ext.fewshot.heads.head import Head
from dnc_ext.fewshot.heads.protonet import ProtoNet

HEADS: dict[str, Callable[..., Head]] = {"protonet": ProtoNet, "dsn": DSN, "ctx": CTX, "frn": FRN}
# The commands' names: "frn", "frn+tdm", "dsn-affine+tdm-query".
VARIANTS = HEADS | {"dsn-affine": partial(DSN, affine=True)}
SUFFIXES = {"": False, "+tdm": True, "+tdm-support": "support", "+tdm-query": "query"}
NAMES = {
    variant + suffix: partial(kind, tdm=tdm)
    for variant, kind in VARIANTS.items()
    for suffix, tdm in SUFFIXES.items()
}


def check_head(name: str) -> None:
    if name not in NAMES:
        raise InputError(
            f"unknown head {name!r}; choose from {', '.join(VARIANTS)}, "
            f"alone or followed by {', '.join(filter(None, SUFFIXES))}"
        )


def build_head(name: str, channels: int, seed: int = 0) -> Head:
    """An untrained head, such as "frn+tdm". With or without TDM, the rest starts the same."""
    check_head(name)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        return NAMES[name](channels)


__all__ = ["CTX", "DSN", "FRN", "HEADS", "Head", "ProtoNet", "build_head", "check_head"]
