"""`dnc info`."""

from typing import Annotated

import typer

from dnc_ext.cli.options import Json
from dnc_ext.cli.printing import print_json, print_text


def info(
    build: Annotated[
        bool, typer.Option("--build", help="Build what is missing now, not on first use.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show which kernels were built, and which will run.

    Example: dnc info --build
    """
    from dnc_ext.ops.status import status

    report = status(build)
    if as_json:
        print_json(report)
        return
    for section, entries in report.items():
        print_text(section)
        width = max(20, *map(len, entries))
        for name, value in entries.items():
            print_text(f"  {name:<{width}}  {value}")
