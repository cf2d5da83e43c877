"""`dnc info`."""

from typing import Annotated

import typer

from dnc_ext.cli.flags import Json
from dnc_ext.cli.printing import show_result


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

    report, text = status(build), ""
    for section, entries in report.items():
        width = max(20, *map(len, entries))
        text += f"{section}\n" + "".join(f"  {k:<{width}}  {v}\n" for k, v in entries.items())
    show_result(as_json, report, text)
