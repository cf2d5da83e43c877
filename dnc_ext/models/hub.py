"""Downloads that never look like a hang. The hub's client would retry for minutes, in silence."""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from dnc_ext.errors import InputError, first_line

SECONDS = 10  # that a server has to answer

T = TypeVar("T")


def cache_first(name: str, load: Callable[[], T]) -> T:
    """What `load` gives from the hub's local cache, or else from the hub, if that answers."""
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        return load()
    constants.HF_HUB_OFFLINE = True  # timm has no argument for this
    try:
        with suppress(OSError):
            return load()
    finally:
        constants.HF_HUB_OFFLINE = False
    if fault := _fault(constants.ENDPOINT):
        raise InputError(
            f"'{name}' is not in the local cache, and the model hub cannot be reached ({fault}); "
            "check the network, or give local files with --model or --weights"
        )
    return load()


def is_known_to_lack(repository: str, file: str) -> bool:
    """Whether the local cache remembers that the hub has no such file."""
    from huggingface_hub import try_to_load_from_cache

    return not isinstance(try_to_load_from_cache(repository, file), str | None)


@contextmanager
def impatient() -> Iterator[None]:
    """For downloads by torch.hub, which sets no time limit."""
    usual = socket.getdefaulttimeout()
    socket.setdefaulttimeout(usual or SECONDS)
    try:
        yield
    finally:
        socket.setdefaulttimeout(usual)


def _fault(address: str) -> str | None:
    """None after any answer. A thread asks, since a name's look-up obeys no time limit."""
    from huggingface_hub import get_session

    outcome: list[str | None] = []

    def ask() -> None:
        try:
            get_session().head(address, timeout=2 * SECONDS)
            outcome.append(None)
        except Exception as error:  # each version of the client has its own types
            outcome.append(first_line(error))

    (thread := threading.Thread(target=ask, daemon=True)).start()
    thread.join(SECONDS)
    return outcome[0] if outcome else f"no answer in {SECONDS} seconds"


def cached_revisions() -> list[tuple[str, bytes]]:
    """Of every model in the hub's cache. It changes when one is downloaded anew."""
    from huggingface_hub import constants

    refs = filter(Path.is_file, Path(constants.HF_HUB_CACHE).glob("models--*/refs/*"))
    return sorted((str(ref), ref.read_bytes()) for ref in refs)
