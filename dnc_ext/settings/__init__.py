"""The settings of every command, without torch. Here are the rules that their values follow.

`record.py` says what a record is, `groups.py` has what records share, and the commands' own records
are in `everyday.py`, `research.py` and `machine.py`.
"""

import math
from collections.abc import Callable
from numbers import Integral
from typing import Any, NamedTuple

from dnc_ext.errors import InputError

RESULT_FORMAT = 1
RESNET18 = "resnet18.a1_in1k"  # the paper's model, and the default of the research commands
MOST_IMAGES = 8192  # that `neighbors` can describe in 4 GB
MOST_TILES = 64  # of one image, in `dnc unusual`


class Rule(NamedTuple):
    wanted: str
    accepts: Callable[[Any], bool]

    def check(self, name: str, value: Any) -> None:
        """None passes, since it leaves the value to the job."""
        if value is not None:
            self.require(name, value)

    def require(self, name: str, value: Any) -> None:
        if not self.accepts(value):
            raise InputError(f"{name} must be {self.wanted}, not {value}")


def between(least: int, most: float = math.inf) -> Rule:
    span = f"of at least {least}" if most == math.inf else f"from {least} to {most:,}"
    return Rule(
        f"a whole number {span}", lambda n: isinstance(n, Integral) and least <= int(n) <= most
    )


def one_of(*names: str) -> Rule:
    return Rule(f"{', '.join(names[:-1])} or {names[-1]}", names.__contains__)


ANY = Rule("anything", lambda value: True)
COUNT, SEED, EPISODES = between(1, 10**9), between(0, 2**32 - 1), between(2, 10**5)
BATCH, PRECISION = between(2, 2**16), one_of("auto", "float32", "bfloat16")
ENCODING_PRECISION = one_of("auto", "float32", "bfloat16", "int8")  # nothing trains in 8 bits
POSITIVE = Rule("a positive number", lambda value: 0 < value < math.inf)
PENALTY = Rule("a finite number, 0 or more", lambda value: 0 <= value < math.inf)
SHARE = Rule("above 0 and at most 1", lambda value: 0 < value <= 1)
HELD_OUT = Rule("above 0 and at most 0.5", lambda value: 0 < value <= 0.5)
FALSE_ALARMS, TILES = HELD_OUT, between(1, MOST_TILES)
