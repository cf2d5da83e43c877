"""The adapter that `dnc label` keeps beside its table."""

from pathlib import Path

from torch import nn

from dnc_ext.adapt import adapter_info
from dnc_ext.adapt.adapter import is_source_of
from dnc_ext.commands.shared.stages import load_source, ready_model
from dnc_ext.settings.groups import Network


def with_kept(network: Network, kept: Path) -> nn.Module | None:
    """None if the flags ask for another model, or another size than that of its read-out."""
    if network.size not in (None, adapter_info(kept).preprocessing.size):
        return None
    source = load_source(network) if network.model or network.weights else None
    if source is not None and not is_source_of(source, kept):
        return None
    return ready_model(network.changed(adapter=kept), source)
