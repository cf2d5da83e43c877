"""What a version offers to programs and scripts, as JSON values."""

import inspect
from importlib import import_module

import typer

from dnc_ext.cli import app

# Of these, every exported name counts. Of any other module, what the manual imports.
PACKAGES = ["", ".adapt", ".backbones", ".conform", ".data", ".fewshot", ".layers"]
NAMED = {
    "errors": ["BuildError", "DncError", "DncWarning", "InputError"],
    "distributed": ["joined", "leads", "rank", "ranks"],
}


def public_names():
    for module in (import_module(f"dnc_ext{name}") for name in PACKAGES):
        yield from (f"{module.__name__}.{name}" for name in module.__all__)
    for module, names in NAMED.items():
        yield from (f"dnc_ext.{module}.{name}" for name in names)


def imported(name):
    module, _, attribute = name.rpartition(".")
    exec(f"from {module} import {attribute} as found", scope := {})
    return scope["found"]


def parameters(call):
    """Such as ["model", "size=None", "*", "progress=True"]."""
    found = []
    for each in inspect.signature(call).parameters.values():
        if each.kind == each.KEYWORD_ONLY and "*" not in found:
            found.append("*")
        found.append(str(each.replace(annotation=each.empty)))
    return found


def described(thing):
    """A function's parameters. For a class also those of each method, and its other members."""
    if not inspect.isclass(thing):
        return {"()": parameters(thing)} if callable(thing) else {}
    ours = [base for base in thing.__mro__ if base.__module__.startswith("dnc_ext")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    members = {name: getattr(thing, name, None) for name in sorted(names) if name[0] != "_"}
    return {
        "()": [] if issubclass(thing, BaseException) else parameters(thing),
        **{k: parameters(v) if callable(v) else None for k, v in members.items()},
    }


def commands():
    """Each command's arguments, by position, and flags: the default, or "required"."""
    found = {}
    for name, command in typer.main.get_command(app).commands.items():
        found[name] = own = {}
        for each in command.params:
            default = list(each.default) if isinstance(each.default, tuple) else each.default
            default = "required" if each.required else str(default if default != [] else None)
            if each.param_type_name == "argument":
                own[f"argument {sum(key.startswith('argument') for key in own) + 1}"] = default
            else:
                own |= dict.fromkeys(each.opts + each.secondary_opts, default)
    return found
