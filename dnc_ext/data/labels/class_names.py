"""Class names as people type them: which are one class, and which look like slips."""

import re
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterable
from decimal import Decimal

from dnc_ext.errors import warn

NO_CLASS = re.compile(
    r"#?n[/\\_:. -]?a\.?|<na>|nan|null|\(null\)|\(blank\)|\[\]|\?+|[-–—]+|tbd|unlabell?ed|unsorted"
    r"|#(ref!|value!|name\?|div/0!|null!|num!)",  # a spreadsheet's errors
    re.IGNORECASE,
)
GENOTYPE = re.compile(r"((.)\2+)+")  # in which case matters: AaBb is not aabb
WHOLE_FLOAT = re.compile(r"(-?\d+)\.0+")  # pandas writes 1 so, in a column that has a gap
NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")
LISTING, JOINING = re.compile(r"[|;,]"), re.compile(r"[|;,/+&]| and ")
SURE_LIST = re.compile(r"^\w.*[|;]|^[\[{].*[\]}]$")
ONE_CLASS = "an image has one class, unless --multi-label is given"
LIST_MARKS = " [](){}'\""


def no_classes(names: Iterable[str]) -> set[str]:
    """Those that stand for a missing answer, as N/A does. Na is sodium, and - may oppose +."""
    given = set(names)
    meant = {"Na", *(("-", "--") if "+" in given else ())}
    return {name for name in given - meant if NO_CLASS.fullmatch(name)}


def merged(names: Iterable[str], where: str) -> dict[str, str]:
    """Each name's class. Warns of `names` that may not be meant as classes of their own."""
    counts = Counter(names)
    given, firsts = sorted(counts), dict[str, str]()
    classes = {name: firsts.setdefault(composed(name), name) for name in reversed(given)}
    twice = sorted({classes[name] for name in given if classes[name] != name})
    remarks = [f"two Unicode forms of '{name}' in {where} count as one class" for name in twice]
    same = {n: m[1] for n in given if (m := WHOLE_FLOAT.fullmatch(n)) and m[1] in classes}
    commonest: dict[str, str] = {}
    for name in sorted(set(classes.values()), key=lambda name: (-counts[name], name)):
        if (word := _word(name)) and commonest.setdefault(word, name) != name:
            same[name] = commonest[word]
    remarks += [f"'{kept}' and '{n}' in {where} count as one class" for n, kept in same.items()]
    classes = {name: same.get(own, own) for name, own in classes.items()}
    seen: dict[Hashable, str] = {}
    for name in (distinct := sorted(set(classes.values()))):
        if (other := seen.setdefault(_spelling(name), name)) != name:
            remarks.append(f"'{other}' and '{name}' in {where} count as two classes")
    for name in distinct:
        spaced = name.split()
        if any(_spelling(part) in seen for part in _parts(name, JOINING)) or (
            len(spaced) > 1 and all(_spelling(word) in seen for word in spaced)
        ):
            remarks.append(f"'{name}' in {where} counts as one class of its own")
    for remark in remarks:
        warn(remark)
    return classes


def are_one_class(first: str, second: str) -> bool:
    """Whether `merged` would make them so."""
    wholes = {m[1] if (m := WHOLE_FLOAT.fullmatch(n)) else composed(n) for n in (first, second)}
    return len(wholes) == 1 or (_word(first) is not None and _word(first) == _word(second))


def lists_among(names: Iterable[str]) -> set[str]:
    """The names that list several classes, as "cat|dog" and "['cat', 'dog']" do.

    "Crop, annual" is one class, unless both parts are classes. So is "Aves|Corvus", where every
    name is such a path down a hierarchy.
    """
    parts = {name: list(map(_spelling, _parts(name, LISTING))) for name in set(names)}
    single = {_spelling(name) for name in parts if not parts[name]}
    levels = {(part, level) for own in parts.values() for level, part in enumerate(own)}
    hierarchy = not single and len(levels) == len(dict(levels))
    return {
        name
        for name, own in parts.items()
        if own and (single >= set(own) or (SURE_LIST.search(name) and not hierarchy))
    }


def composed(name: str) -> str:
    """In the Unicode form that keyboards give. macOS may name a folder in the other."""
    return unicodedata.normalize("NFC", name)


def _parts(name: str, separator: re.Pattern[str]) -> list[str]:
    """Two or more, or none."""
    parts = [part for part in separator.split(name) if part.strip(LIST_MARKS)]
    return parts if len(parts) > 1 and not re.fullmatch(r"\d+,0+", name) else []


def _word(name: str) -> str | None:
    """The spelling of a name that is long enough for its case and spacing to mean nothing."""
    word = _spelling(name)
    is_word = isinstance(word, str) and sum(map(str.isalpha, word)) > 2
    return str(word) if is_word and not GENOTYPE.fullmatch(str(word)) else None


def _spelling(name: str) -> Hashable:
    """The same for names that differ in case, width, spacing, stray marks or a number's form."""
    text = unicodedata.normalize("NFKC", name).casefold().strip(LIST_MARKS + "|;,").rstrip(".")
    if NUMBER.fullmatch(text):
        return Decimal(text.replace(",", "."))
    letters = "".join(char for char in text if unicodedata.category(char) != "Cf")
    return re.sub(r"(?<=\w)[\s_-]+(?=[^\W\d])", "", letters)
