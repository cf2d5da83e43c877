"""docs/api.md has every public name, with the signature that the code has."""

import ast
import inspect
import re
from doctest import DocTestParser
from importlib import import_module

import pytest

import dnc_ext
from dnc_ext import errors, fewshot
from dnc_ext.fewshot.heads import HEADS
from tests.manual.pages import PAGES, ROOT

PAGE = (ROOT / "docs/api.md").read_text(encoding="utf-8")
DOCUMENTED = dict(re.findall(r"^\| `([\w.]+)\((.*?)\)` \|", PAGE, re.MULTILINE))
CLASSIFIERS_CALLS = "fit", "load", "predict", "grown", "save"  # `fit` or `load` makes one
CALLS = {
    **{name: getattr(dnc_ext, name) for name in dnc_ext.__all__ if "Classifier" not in name},
    **{f"Classifier.{name}": getattr(dnc_ext.Classifier, name) for name in CLASSIFIERS_CALLS},
    "PixelClassifier.load": dnc_ext.PixelClassifier.load,
    "PixelClassifier.save": dnc_ext.PixelClassifier.save,
    **{head.__name__: getattr(fewshot, head.__name__) for head in HEADS.values()},
    "Adapters.use": dnc_ext.Adapters.use,
}
IMPORT = re.compile(r"from (dnc_ext\S+) import (.*)")
IMPORTED = {
    name: thing
    for page in PAGES
    for module, names in IMPORT.findall((ROOT / page).read_text(encoding="utf-8"))
    for name in names.split(", ")
    if inspect.isfunction(thing := getattr(import_module(module), name))
}
ERRORS = dict(inspect.getmembers(errors, lambda each: type(each) is type))


def parameters(call):
    found = inspect.signature(call).parameters.values()
    return [(each.name, each.kind, repr(each.default)) for each in found if each.name != "self"]


def test_it_has_the_public_names_and_no_others():
    assert DOCUMENTED.keys() == CALLS.keys() | ERRORS.keys()


@pytest.mark.parametrize("name", CALLS)
def test_signatures(name):
    assert parameters(eval(f"lambda {DOCUMENTED[name]}: None")) == parameters(CALLS[name])


@pytest.mark.parametrize("name", CALLS | IMPORTED)
def test_a_docstring_has_the_options_and_an_example(name):
    call = (CALLS | IMPORTED)[name]
    text = inspect.getdoc(call)
    options = [p.name for p in inspect.signature(call).parameters.values() if p.default != p.empty]
    assert not [option for option in options if not re.search(rf"\b{option}\b", text)]
    assert "Raises:" in text or name not in CALLS
    assert ast.parse("".join(each.source for each in DocTestParser().get_examples(text))).body


@pytest.mark.parametrize("name", ERRORS)
def test_the_errors_bases(name):
    assert DOCUMENTED[name].split(", ") == [base.__name__ for base in ERRORS[name].__bases__]
