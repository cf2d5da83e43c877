"""Writes the commands and their flags into docs/commands.md: python -m tests.manual.flags"""

import re
from collections import Counter
from itertools import chain
from pathlib import Path
from statistics import mode

import typer

from dnc_ext.cli import app
from tests.manual.pages import ROOT

PAGE = ROOT / "docs/commands.md"
MARK = "<!-- Generated from here on: python -m tests.manual.flags -->\n"
GROUPS = {
    "model": "--model --weights --size --device",
    "labels": "--labels --file-column --class-column",
    "bands": "--bands --rgb --range --window --frames",
    "training": "--steps --batch-size --learning-rate --flip --rotate --min-crop --precision",
    "adapting": "--method --l1 --seed --recipe --protocol --source --source-per-class --algorithm",
    "presets": "--preset --teacher --teacher-size --max-images",
}


def row(parameter):
    """A flag's or an argument's name, and its help with any default."""
    if parameter.param_type_name == "argument":
        name = (parameter.metavar or parameter.name).upper()
    else:
        name = parameter.opts[0]
    text = re.sub(r"--[\w-]+", r"`\g<0>`", parameter.help).replace("|", r"\|")
    text += "".join(f" Or `{other}`." for other in parameter.secondary_opts)
    default = parameter.default
    if parameter.required and parameter.param_type_name == "option":
        text += " Required."
    elif default is not False and default not in (None, (), [], "") and not parameter.required:
        values = default if isinstance(default, tuple | list) else [default]
        shown = (value.as_posix() if isinstance(value, Path) else value for value in values)
        text += f" Default: {', '.join(f'`{value}`' for value in shown)}."
    return name, text


def table(rows):
    return "\n".join(["| Flag | Meaning |", "|---|---|", *(f"| `{a}` | {b} |" for a, b in rows)])


def generated():
    commands = typer.main.get_command(app).commands
    rows = {
        name: dict(row(each) for each in command.params if each.name != "as_json")
        for name, command in commands.items()
    }
    parts, also, homes = ["## Shared flags"], {name: [] for name in commands}, {}
    for title, flags in GROUPS.items():
        takers = [name for name in rows if rows[name].keys() >= set(flags.split())]
        usual = {flag: mode(rows[name][flag] for name in takers) for flag in flags.split()}
        parts += [f"### {title.capitalize()}", table(usual.items())]
        homes |= dict.fromkeys(usual.items(), title)
        for name in takers:
            rows[name] = dict(each for each in rows[name].items() if each not in usual.items())
            also[name].append(f"[{title}](#{title})")
    others = {}  # a flag's most common meaning stands once, if several commands share it
    for (flag, text), count in Counter(chain(*map(dict.items, rows.values()))).most_common():
        if count > 1 and flag.startswith("--") and (flag, text) not in homes:
            others.setdefault(flag, text)
    parts += ["### Others", table(others.items())]
    homes |= dict.fromkeys(others.items(), "others")
    for name, command in commands.items():
        parts += [f"## `dnc {name}`", " ".join(command.help.split()).partition(". ")[0] + "."]
        if own := [each for each in rows[name].items() if each not in homes]:
            parts.append(table(sorted(own, key=lambda each: each[0].startswith("--"))))
        also[name] += [f"[`{e[0]}`](#{homes[e]})" for e in rows[name].items() if e in homes]
        parts += [f"Also: {', '.join(also[name])}."] * bool(also[name])
    return "\n" + "\n\n".join(parts) + "\n"


def current_page():
    return PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + generated()


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
