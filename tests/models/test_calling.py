from functools import partial

import pytest
import torch
from torch import nn

from dnc_ext import conform, embed, prepare
from dnc_ext.data import load_digits
from dnc_ext.errors import InputError


def on_digits(function):
    return partial(function, images=load_digits().split(16)[0], size=8, progress=False)


def exported():
    return torch.export.export(nn.Conv2d(3, 4, 3), (torch.zeros(1, 3, 8, 8),))


@pytest.mark.parametrize(
    ("make", "name"),
    [(exported, "ExportedProgram"), (lambda: "resnet18", "str"), (dict, "dict")],
)
def test_what_is_no_module_is_named(make, name):
    model = make()
    for call in prepare, on_digits(embed), on_digits(conform):
        with pytest.raises(InputError, match=f"must be a torch.nn.Module, not {name}"):
            call(model)


@pytest.mark.parametrize("function", [embed, conform])
def test_an_exported_module_is_refused_with_the_remedy(function):
    with pytest.raises(InputError, match="pass the module it was made from"):
        on_digits(function)(exported().module())
