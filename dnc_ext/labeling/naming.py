"""A class may only have a name that its table will give back unchanged."""

import unicodedata
from collections.abc import Sequence

from dnc_ext.data.labels.class_names import are_one_class, composed, lists_among, no_classes
from dnc_ext.data.labels.label_lists import BRACKETED, SEPARATOR
from dnc_ext.data.labels.table_rows import stripped
from dnc_ext.errors import InputError

MAX_LETTERS = 200


def as_new_class(typed: str, others: Sequence[str], multi_label: bool) -> str:
    """Without stray spaces. An error says why there can be no such class beside the `others`."""
    name = composed(" ".join(stripped(typed).split()))
    if not 0 < len(name) <= MAX_LETTERS or {*map(unicodedata.category, name)} & {"Cc", "Cs"}:
        raise InputError(f"a class's name must have 1 to {MAX_LETTERS} printable characters")
    if no_classes([name]):
        raise InputError(f"in a table, '{name}' means that an image has no label yet")
    if same := [other for other in others if are_one_class(name, other)]:
        raise InputError(f"in a table, '{name}' is the same class as '{same[0]}'")
    lists = lists_among([*others, name]) - lists_among(others)
    if multi_label and (SEPARATOR.search(name) or BRACKETED.fullmatch(name)):
        lists.add(name)
    if lists:
        raise InputError(f"in a table, '{min(lists)}' would be a list of several classes")
    return name
