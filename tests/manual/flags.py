"""Writes the commands and their flags into docs/commands.md: python -m tests.manual.flags"""

import re
from collections import Counter
from itertools import chain
from pathlib import Path

import typer

from dnc_ext.cli import app
from tests.manual.pages import ROOT

PAGE = ROOT / "docs/commands.md"
MARK = "<!-- Generated from here on: python -m tests.manual.flags -->\n"


def row(parameter):
    """A flag's or an argument's name, and its help with any default."""
    if parameter.param_type_name == "argument":
        name = (parameter.metavar or parameter.name).upper()
    else:
        name = "/".join(parameter.opts + parameter.secondary_opts)
    text = re.sub(r"--[\w-]+", r"`\g<0>`", parameter.help).replace("|", r"\|")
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
    rows = {name: list(map(row, command.params)) for name, command in commands.items()}
    # A flag's most common meaning stands once, if several commands share it.
    shared = {}
    for (flag, text), count in Counter(chain(*rows.values())).most_common():
        if count > 1 and flag.startswith("--"):
            shared.setdefault(flag, text)
    parts = ["## Shared flags", table(shared.items())]
    for name, command in commands.items():
        summary, _, example = " ".join(command.help.split()).partition(" Example: ")
        parts += [f"## `dnc {name}`", summary + (f" Example: `{example}`" if example else "")]
        if own := [each for each in rows[name] if each not in shared.items()]:
            parts.append(table(sorted(own, key=lambda each: each[0].startswith("--"))))
        if flags := [f"`{flag}`" for flag, text in rows[name] if shared.get(flag) == text]:
            parts.append(f"[Shared](#shared-flags): {', '.join(flags)}.")
    return "\n" + "\n\n".join(parts) + "\n"


def current_page():
    return PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + generated()


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
