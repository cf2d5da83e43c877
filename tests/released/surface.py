"""What a version offers to programs and scripts, as JSON values."""

import inspect
import re

import typer

from dnc_ext.cli import app

# The manual names these without their module. It only gets the results, and never builds one.
MENTIONED = {"dnc_ext.distributed.joined", "dnc_ext.fewshot.load_head"}
RESULTS = {"dnc_ext.data.ImageSet", "dnc_ext.fewshot.Predictions", "dnc_ext.fewshot.Score"}
# Since a program imports no result's class, that may move.
MOVED_RESULTS = {"dnc_ext.fewshot.Predictions": "dnc_ext.inference.Predictions"}


def manual_names(root):
    """What the manual in `root` lists or imports, `described` by the members that it mentions."""
    pages = [root / "README.md", *sorted(root.glob("docs/**/*.md"))]
    text = "\n".join(page.read_text(encoding="utf-8") for page in pages)
    names = set(re.findall(r"\b(dnc_ext\.[\w.]+)\(", text))
    for module, imports in re.findall(r"^from (dnc_ext\S*) import (.*)", text, re.MULTILINE):
        names |= {f"{module}.{name}" for name in imports.split(", ")}
    for module, table in re.findall(r"^\| From `(.*?)`(.*?)\n\n", text, re.MULTILINE | re.DOTALL):
        names |= {f"{module}.{name}" for name in re.findall(r"^\| `(\w+)\(", table, re.MULTILINE)}
    code = " ".join(re.findall(r"```.*?```|`.*?`", text, re.DOTALL))

    def is_shown(name, member, row):
        if member == "()":
            return name not in RESULTS
        return re.search(rf"\b{member}\b" if row is None else rf"\.{member}\b|`{member}\(", code)

    return {
        name: {m: row for m, row in described(imported(name)).items() if is_shown(name, m, row)}
        for name in sorted(names | MENTIONED | RESULTS)
    }


def imported(name):
    module, _, attribute = MOVED_RESULTS.get(name, name).rpartition(".")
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
