"""The errors and the warning that are addressed to users."""

import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from inspect import currentframe
from traceback import walk_stack


class DncError(Exception):
    """A failure whose message names the cause. The command prints it without a traceback."""


class InputError(DncError, ValueError):
    """An argument, file or model that cannot be used."""


class UnreadableImages(InputError):
    """Names all of a set's unreadable images at once. `causes` has a sentence for each, by path."""

    def __init__(self, causes: dict[str, str]) -> None:
        super().__init__(causes)
        self.causes = causes
        for cause in list(causes.values())[1:]:
            self.add_note(cause)

    def __str__(self) -> str:
        first, *others = self.causes
        if not others:
            return f"{self.causes[first]}; --skip-bad goes on without it"
        return (
            f"{self.causes[first].rstrip('.')}. Also unreadable: {listed(others, 20)}. "
            f"--skip-bad goes on without all {len(self.causes):,}"
        )


class BuildError(DncError, RuntimeError):
    """The native kernels cannot be built or loaded."""


class DncWarning(UserWarning):
    """Work goes on, but more slowly or less exactly than was asked."""


def warn(message: str) -> None:
    """A `DncWarning`, at the line where the user's program entered this package."""
    modules = [frame.f_globals.get("__package__") for frame, _ in walk_stack(currentframe())]
    ours = [depth for depth, name in enumerate(modules) if str(name).split(".")[0] == __package__]
    warnings.warn(message, DncWarning, stacklevel=ours[-1] + 2)


@contextmanager
def failing_as(
    what: str, *causes: type[Exception], remedy: str = "", kind: type[DncError] = InputError
) -> Iterator[None]:
    """Makes another library's error one line of ours: "what: its cause; remedy"."""
    try:
        yield
    except DncError:
        raise
    except causes as error:
        raise kind(f"{what}: {first_line(error).rstrip('.')}{remedy and '; '}{remedy}") from error


@contextmanager
def in_context(before: str = "", after: str = "") -> Iterator[None]:
    """Puts words around the message of an `InputError`, to say what it is about or what helps."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{before}{error}{after}") from error


def require_one_of(what: str, name: object, known: Collection[str]) -> None:
    if not isinstance(name, str) or name not in known:
        raise InputError(f"unknown {what} {name!r}; choose from {', '.join(known)}")


def first_line(error: BaseException) -> str:
    """Another library's error, cut to fit into a one-line message of ours."""
    text = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    return text.splitlines()[0]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(names: list[str], most: int = 5) -> str:
    """For a message: "a, b, c and 12 more"."""
    *first, last = names if len(names) <= most else [*names[:most], f"{len(names) - most:,} more"]
    return f"{', '.join(first)} and {last}" if first else last


def out_of_memory(error: BaseException) -> bool:
    """On any device. Only CUDA's allocator has an error class for it; the others have words."""
    words = "out of memory|can't allocate memory|not enough memory|alloc_failed|bad_alloc"
    said = isinstance(error, RuntimeError) and bool(re.search(words, str(error).lower()))
    return said or isinstance(error, MemoryError)
