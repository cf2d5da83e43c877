"""Lines for a terminal. File and class names in them stay text."""

import json
import logging
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from dnc_ext.errors import DncError, first_line

Scores = Mapping[str, Mapping[str, float]]  # "mean" and "ci95_images", for "1-shot" and so on
Show = Callable[[Any, str | bytes], None]  # takes a result, and how it reads without --json


def plain(text: str) -> str:
    """One line, with control characters and undecodable bytes spelled out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class Lines(logging.Handler):
    """Writes each record as one line to standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        kind = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        print(plain(kind + record.getMessage().strip()), file=sys.stderr, flush=True)


def show_result(as_json: bool, result: Any, text: str | bytes) -> None:
    """To standard output: all of it, or an error. A terminal without ± still gets its table."""
    text = f"{json.dumps(result, default=os.fspath)}\n" if as_json else text
    rest = memoryview(
        text.encode(sys.stdout.encoding, "replace") if isinstance(text, str) else text
    )
    try:
        while rest:  # an unbuffered stream may take a part
            rest = rest[sys.stdout.buffer.write(rest) :]
        sys.stdout.flush()
    except BrokenPipeError:  # the reader has had enough, and typer ends quietly
        raise
    except OSError as error:
        raise DncError(f"cannot write to standard output: {first_line(error)}") from error


def accuracy_table(result: Mapping[str, Any], rows: Mapping[str, Scores]) -> str:
    """`rows`, and the result's gain if it has one."""
    episodes, gain = result["evaluation"], result.get("gain")
    caption = f"95% intervals over images and {episodes['episodes']} episodes"
    table = _figures(f"{episodes['ways']}-way accuracy, %", next(iter(rows.values())), caption)
    for title, scores in {**rows, **({"Gain, paired": gain} if gain else {})}.items():
        sign = "+" if scores is gain else ""
        cells = (f"{s['mean']:{sign}.2f} ± {s['ci95_images']:.2f}" for s in scores.values())
        table.add_row(title, *cells)
    return rendered(table)


def verification_table(files: Mapping[str, Mapping[str, Any]]) -> str:
    titles = "Size, MB", "ms an image", "Same class as predict", "Features' noise"
    caption = f"In onnxruntime on this CPU, on {files['float32']['images']:,} images"
    table = _figures("File", titles, caption)
    for kind, found in files.items():
        same = "no classifier" if found["agreement"] is None else f"{found['agreement']:.1f}%"
        size, speed = f"{found['bytes'] / 1e6:.1f}", f"{found['milliseconds']:.2f}"
        table.add_row(kind, size, speed, same, f"{found['noise']:.2%}")
    return rendered(table)


def _figures(first: str, titles: Iterable[str], caption: str) -> Table:
    columns = (Column(title, justify="right") for title in titles)
    return Table(first, *columns, box=box.SIMPLE_HEAD, caption=caption)


def rendered(table: Table) -> str:
    console = Console(markup=False, emoji=False)
    with console.capture() as capture:
        console.print(table)
    return capture.get()
