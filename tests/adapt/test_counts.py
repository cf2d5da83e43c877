"""The paper's counts of trainable values, from the layers' shapes alone."""

import pytest
import timm
import torch

from dnc_ext import AtomConv2d, prepare
from dnc_ext.adapt import Report, methods
from dnc_ext.adapt.division import spatial_convolutions
from dnc_ext.adapt.report import LayerReport
from dnc_ext.adapt.surgery import replace_modules
from dnc_ext.models import resnet10
from dnc_ext.models.info import Origin, note

# In thousands, as the tables print them.
PAPER = {
    "resnet10": {
        "full": 4905.79,
        "dc-9": 187.85,
        "dc-12": 188.06,
        "lodc-9": 27.91,
        "lodc-12": 32.16,
        "dc-9+loco": 324.36,
        "dc-12+loco": 423.07,
        "lodc-9+loco": 164.42,
        "lodc-12+loco": 267.17,
    },
    "resnet18": {
        "full": 11176.51,
        "dc-6": 191.90,
        "dc-9": 192.34,
        "dc-12": 192.77,
        "dc-15": 193.20,
        "lodc-9": 32.40,
        "lodc-12": 36.86,
        "dc-9+loco": 501.65,
        "dc-12+loco": 727.30,
        "lodc-9+loco": 341.71,
        "lodc-12+loco": 571.39,
        "dc-9-coeff": 11176.51,
        "dc-12-coeff": 14838.34,
        "lora-2": 149.03,
        "lora-3": 218.75,
        "lora-9": 637.03,
        "lora-12": 846.18,
    },
    "resnet50": {
        "full": 23508.03,
        "dc-9": 12192.08,
        "dc-12": 12192.51,
        "lodc-9": 437.07,
        "lodc-12": 561.92,
        "lora-3": 391.29,
        "lora-4": 504.01,
        "lora-5": 616.74,
    },
    "convnext_tiny": {"full": 27820.13, "lora-3": 1838.26, "dc-9": 1823.68, "dc-12": 1826.33},
}


def divide_shapes(model, num_atoms, **options):
    """Converts the layers that `divide` would, but finds no values for them."""
    layers = {
        conv: AtomConv2d.from_conv(
            conv,
            atoms=conv.weight.new_empty(num_atoms, *conv.kernel_size),
            coefficients=conv.weight.new_empty(*conv.weight.shape[:2], num_atoms),
        )
        for conv in spatial_convolutions(model)
    }
    replace_modules(model, layers)
    note(model, origin=Origin(None, {}))
    return Report.of(model, (LayerReport("", ()),))


def count(name, method, monkeypatch):
    monkeypatch.setattr(methods, "divide", divide_shapes)
    monkeypatch.setattr(methods, "source_fingerprint", lambda model: {})
    with torch.device("meta"):
        model = resnet10() if name == "resnet10" else timm.create_model(name, num_classes=0)
    return prepare(model, method).trainable


@pytest.mark.parametrize(("name", "method"), [(n, m) for n, rows in PAPER.items() for m in rows])
def test_as_many_values_train_as_in_the_paper(name, method, monkeypatch):
    assert abs(count(name, method, monkeypatch) - round(1000 * PAPER[name][method])) <= 5


@pytest.mark.parametrize(("method", "expected"), [("loha-3", 225_138), ("lokr-32", 66_400)])
def test_loha_and_lokr_train_as_many_values_as_pefts(method, expected, monkeypatch):
    assert count("resnet18", method, monkeypatch) == expected
