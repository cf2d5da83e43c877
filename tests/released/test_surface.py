"""A program or a script that was written for the latest release still runs."""

import json
from itertools import takewhile
from pathlib import Path

import pytest

from tests.released import surface

RELEASE = Path(__file__).with_name("c1ecd0c")
NAMES = json.loads((RELEASE / "names.json").read_bytes())
COMMANDS = json.loads((RELEASE / "commands.json").read_bytes())


def breaks(old, new):
    """What keeps a call with the parameters `old` from meaning the same with `new`."""

    def name(parameter):
        return parameter.partition("=")[0]

    def positional(parameters):
        return [name(each) for each in takewhile(lambda each: each[0] != "*", parameters)]

    # A required parameter may gain a default.
    lost = [p for p in old if p != "*" and p not in new and p not in map(name, new)]
    needed = [p for p in new if "=" not in p and p[0] not in "*/" and p not in old]
    moved = positional(new)[: len(positional(old))] != positional(old)
    return lost + needed + ["the order"] * moved


@pytest.mark.parametrize(
    ("new", "found"),
    [
        ("a=0 b=1 d=3 * c=2 e=4", []),
        ("a b=2 * c=2", ["b=1"]),
        ("a b=1 * c=2 d", ["d"]),
        ("a * b=1 c=2", ["the order"]),
    ],
)
def test_what_counts_as_a_break(new, found):
    assert breaks(["a", "b=1", "*", "c=2"], new.split()) == found


@pytest.mark.parametrize("name", NAMES)
def test_a_name_imports_and_takes_its_calls(name):
    today = surface.described(surface.imported(name))
    assert not NAMES[name].keys() - today.keys()
    called = {member: old for member, old in NAMES[name].items() if old}
    assert not {m: found for m, old in called.items() if (found := breaks(old, today[m]))}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_keeps_its_flags_and_their_defaults(name):
    today, old = surface.commands()[name], COMMANDS[name]
    assert not old.keys() - today.keys()
    # None leaves the value to the job. test_files.py compares those, in result.json.
    assert not [f for f in old if old[f] != today[f] and "None" not in (old[f], today[f])]
    assert "required" not in {today[flag] for flag in today.keys() - old.keys()}
