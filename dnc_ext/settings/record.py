"""Records of settings. A record's field is one setting, or a group of them that others share.

Outside the program, a setting goes by its own name alone, whichever group holds it: as a flag, as
a key of a grid file, and as a line of result.json.
"""

import copy
from collections.abc import Callable, Collection
from dataclasses import MISSING, Field, dataclass, field, fields
from pathlib import Path
from typing import Any, ClassVar, Self, dataclass_transform

from dnc_ext.errors import InputError
from dnc_ext.settings import ANY, RESULT_FORMAT, Rule


def flag(
    default: Any,
    help: str,
    rule: Rule = ANY,
    *,
    recorded: Callable[[Any], Any] | None = None,
    **shown: Any,
) -> Any:
    """Declares a setting. `shown` may give typer a `metavar`, or a `parser` for the flag's text.

    `recorded` turns the value into what a result holds, where those differ.
    """
    metadata = {"help": help, "rule": rule, "recorded": recorded, "shown": shown}
    return field(default=default, metadata=metadata)


def required(help: str, metavar: str) -> Any:
    return flag(MISSING, help, metavar=metavar)


def argument(help: str, default: Any = MISSING, **shown: Any) -> Any:
    """A setting that the command takes by its position."""
    return field(default=default, metadata={"help": help, "argument": True, "shown": shown})


def flag_of(kind: type["Record"], name: str) -> Any:
    """Declares one of a group's settings by itself."""
    return kind.settings()[name]


def group(kind: type["Record"], without: Collection[str] = (), **redeclared: Field[Any]) -> Any:
    """Declares a field that holds a group.

    The record does not offer the settings `without`, which keep their defaults. A setting that is
    `redeclared` with `flag` has another default or help in this record.
    """
    offered = kind.settings()
    for name in without:
        del offered[name]
    for name, setting in redeclared.items():
        setting.name, setting.type = name, offered[name].type
    defaults = {name: setting.default for name, setting in redeclared.items()}
    return field(default=kind.of(**defaults), metadata={"group": offered | redeclared})


@dataclass_transform(kw_only_default=True, frozen_default=True)
@dataclass(frozen=True)
class Record:
    """Each subclass is a frozen dataclass, which refuses a bad value as it is built."""

    def __init_subclass__(cls) -> None:
        for name, value in list(vars(cls).items()):
            if isinstance(value, Field):  # `dataclass` writes into it, and records may share it
                setattr(cls, name, copy.copy(value))
        dataclass(frozen=True, kw_only=True)(cls)

    def __post_init__(self) -> None:
        for each in fields(self):
            name = f"--{each.name.replace('_', '-')}"
            each.metadata.get("rule", ANY).check(name, getattr(self, each.name))
        self.validate()

    def validate(self) -> None:
        """Refuses settings that do not go together."""

    @classmethod
    def settings(cls) -> dict[str, Field[Any]]:
        """The declaration of each setting, with those of the groups."""
        found: dict[str, Field[Any]] = {}
        for each in fields(cls):
            own = each.metadata.get("group", {each.name: each})
            if twice := own.keys() & found.keys():
                raise TypeError(f"{cls.__name__} has two settings named {min(twice)}")
            found |= own
        return found

    @classmethod
    def of(cls, **values: Any) -> Self:
        """Builds the record from its settings, and hands each to the group that holds it."""
        for each in fields(cls):
            if offered := each.metadata.get("group"):
                default: Any = each.default
                own = {name: values.pop(name) for name in offered if name in values}
                values[each.name] = default.changed(**own)
        return cls(**values)

    def flat(self) -> dict[str, Any]:
        """Each setting's value. The inverse of `of`."""
        found: dict[str, Any] = {}
        for each in fields(self):
            value = getattr(self, each.name)
            if offered := each.metadata.get("group"):
                found |= {name: inner for name, inner in value.flat().items() if name in offered}
            else:
                found[each.name] = value
        return found

    def given(self) -> dict[str, Any]:
        """As keyword arguments: a setting that is None is left to the function."""
        return {name: value for name, value in self.flat().items() if value is not None}

    def changed(self, **values: Any) -> Self:
        return self.of(**self.flat() | values)

    def filled(self, **values: Any) -> Self:
        """With these values for the settings that are None."""
        return self.of(**self.flat() | values | self.given())


class Job(Record):
    """The record of a command."""

    suffixes: ClassVar[tuple[str, ...]] = ()  # that `out` may have

    def __post_init__(self) -> None:
        out = getattr(self, "out", None)
        if self.suffixes and out and out.suffix.lower() not in self.suffixes:
            raise InputError(f"--out must name a {' or '.join(self.suffixes)} file, not {out}")
        super().__post_init__()

    @property
    def files(self) -> tuple[Path, ...]:
        """What the job writes. None of them may exist."""
        return (out,) if (out := getattr(self, "out", None)) else ()

    @property
    def checkpoint(self) -> Path | None:
        """What an interrupted job resumes from."""
        return None

    def result(self, **resolved: Any) -> dict[str, Any]:
        """How every job's result begins: with its settings, and the values that it chose."""
        values = self.flat()
        for name, setting in self.settings().items():
            if recorded := setting.metadata.get("recorded"):
                values[name] = recorded(values[name])
        return {"format": RESULT_FORMAT, "settings": values | resolved}
