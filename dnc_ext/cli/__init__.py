"""The `dnc` command. Its modules parse and print, and import torch only once there is work."""

import logging
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from itertools import chain
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperGroup

from dnc_ext import __version__
from dnc_ext.cli import everyday, machine, research
from dnc_ext.cli.flags import with_flags
from dnc_ext.cli.printing import Lines, show_result
from dnc_ext.errors import DncError, first_line

GROUPS: dict[str, Sequence[Any]] = {
    "Everyday commands": everyday.COMMANDS,
    "Research commands": research.COMMANDS,
    "Commands about this machine": machine.COMMANDS,
}

log = logging.getLogger("dnc_ext")


class _Grouped(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for title, functions in GROUPS.items():
            with formatter.section(title):
                formatter.write_dl([(_name(f), _first_sentence(f)) for f in functions])


def _first_sentence(function: Callable[..., None]) -> str:
    return " ".join(str(function.__doc__).split()).partition(". ")[0]


def _name(function: Callable[..., None]) -> str:
    return function.__name__.strip("_").replace("_", "-")


app = typer.Typer(
    cls=_Grouped,
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # its boxes show a flag as if it took a <bool>
)
for each in chain(*GROUPS.values()):
    app.command(_name(each))(with_flags(each))


def _print_version(wanted: bool) -> None:
    if wanted:
        show_result(False, None, f"dnc_ext {__version__}\n")
        raise typer.Exit


@app.callback()
def dnc(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Adapt a pretrained model to a new image domain from unlabeled images.

    Start with: dnc label FOLDER --out labels.csv. Each command's --help has an example.
    """


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Runs a command. Each error and warning is one line on standard error."""
    arguments = sys.argv[1:] if arguments is None else arguments
    # Decoders and the model hub log what our errors already say, so only our own lines are shown.
    os.environ.setdefault("HF_HUB_VERBOSITY", "critical")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    logging.root.addHandler(lines := Lines())
    lines.addFilter(logging.Filter(log.name))
    log.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            once = cache(log.warning)  # Python forgets what it has shown whenever a filter changes
            warnings.showwarning = lambda message, *_, **__: once(str(message))
            warnings.filterwarnings("ignore", "Image size", module="PIL")  # our limit is lower
            sys.exit(app(list(arguments) or ["--help"], "dnc", standalone_mode=False) or 0)
    except typer.TyperException as error:
        log.error(error.format_message())
        sys.exit(error.exit_code)
    except DncError as error:
        for note in getattr(error, "__notes__", ()):
            log.warning(note)
        log.error(error)
        sys.exit(1)
    except OSError as error:  # such as a full disk under a library's cache, or under --help
        log.error(": ".join(map(str, filter(None, (error.filename, first_line(error))))))
        sys.exit(1)
    finally:
        logging.root.removeHandler(lines)
        log.setLevel(logging.NOTSET)
        _drop_unwritten_output()


def _drop_unwritten_output() -> None:
    """Or Python would try again as it exits, and add its own error to ours."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
