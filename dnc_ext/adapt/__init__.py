"""Turns a pretrained model into one that adapts, and keeps what it learned."""

from dnc_ext.adapt.adapter import load_adapter, save_adapter
from dnc_ext.adapt.adapter_file import AdapterInfo, adapter_info
from dnc_ext.adapt.division import divide
from dnc_ext.adapt.methods import check_method, prepare
from dnc_ext.adapt.report import LayerReport, Report
from dnc_ext.adapt.source_model import load_model
from dnc_ext.adapt.surgery import merge
from dnc_ext.adapt.switching import Adapters

__all__ = [
    "AdapterInfo",
    "Adapters",
    "LayerReport",
    "Report",
    "adapter_info",
    "check_method",
    "divide",
    "load_adapter",
    "load_model",
    "merge",
    "prepare",
    "save_adapter",
]
