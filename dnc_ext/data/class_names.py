"""Class names as people type them: which are one class, and which look like slips."""

import re
import unicodedata
from collections.abc import Hashable, Iterable
from decimal import Decimal

from dnc_ext.errors import warn

NO_CLASS = {"na", "n/a", "#n/a", "nan", "null", "<na>", "?", "-"}
WHOLE_FLOAT = re.compile(r"(-?\d+)\.0+")  # pandas writes 1 so, in a column that has a gap
NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")
LISTING, JOINING = re.compile(r"[|;,]"), re.compile(r"[|;,/+&]| and ")
LIST_MARKS = " [](){}'\""


def merged(names: Iterable[str], where: str) -> dict[str, str]:
    """Each name's class. Warns of `names` that may not be meant as classes of their own."""
    given, firsts = sorted(set(names)), dict[str, str]()
    classes = {name: firsts.setdefault(composed(name), name) for name in reversed(given)}
    twice = sorted({classes[name] for name in given if classes[name] != name})
    remarks = [f"two Unicode forms of '{name}' in {where} count as one class" for name in twice]
    floats = {n: m[1] for n in given if (m := WHOLE_FLOAT.fullmatch(n)) and m[1] in classes}
    remarks += [f"'{whole}' and '{n}' in {where} count as one class" for n, whole in floats.items()]
    classes |= floats
    seen: dict[Hashable, str] = {}
    for name in (distinct := sorted(set(classes.values()))):
        if (other := seen.setdefault(_spelling(name), name)) != name:
            remarks.append(f"'{other}' and '{name}' in {where} count as two classes")
        elif name.casefold() in NO_CLASS:
            remarks.append(f"'{name}' in {where} counts as a class; for none, leave it out")
    for name in distinct:
        spaced = name.split()
        if any(_spelling(part) in seen for part in _parts(name, JOINING)) or (
            len(spaced) > 1 and all(_spelling(word) in seen for word in spaced)
        ):
            remarks.append(f"'{name}' in {where} counts as a class of its own: an image has one")
    for remark in remarks:
        warn(remark)
    return classes


def lists_among(names: Iterable[str]) -> set[str]:
    """The names that list several of the others, as "cat|dog" and "['cat', 'dog']" do."""
    parts = {name: _parts(name, LISTING) for name in set(names)}
    single = {_spelling(name) for name in parts if not parts[name]}
    return {name for name in parts if parts[name] and single >= set(map(_spelling, parts[name]))}


def composed(name: str) -> str:
    """In the Unicode form that keyboards give. macOS may name a folder in the other."""
    return unicodedata.normalize("NFC", name)


def _parts(name: str, separator: re.Pattern[str]) -> list[str]:
    """Two or more, or none."""
    parts = [part for part in separator.split(name) if part.strip(LIST_MARKS)]
    return parts if len(parts) > 1 and not re.fullmatch(r"\d+,0+", name) else []


def _spelling(name: str) -> Hashable:
    """The same for names that differ in case, width, spacing, stray marks or a number's form."""
    text = unicodedata.normalize("NFKC", name).casefold().strip(LIST_MARKS + "|;,").rstrip(".")
    if NUMBER.fullmatch(text):
        return Decimal(text.replace(",", "."))
    letters = "".join(char for char in text if unicodedata.category(char) != "Cf")
    return re.sub(r"(?<=\w)[\s_-]+(?=[^\W\d])", "", letters)
