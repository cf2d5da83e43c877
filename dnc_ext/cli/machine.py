"""The commands about this machine."""

from collections.abc import Mapping

from dnc_ext.cli.printing import Show
from dnc_ext.settings.machine import Info, Tune


def info(job: Info, show: Show) -> None:
    """Show which kernels were built, and which will run.

    Example: dnc info --build
    """
    from dnc_ext.ops.status import status

    report = status(job.build)
    show(report, "".join(_section(*section) for section in report.items()))


def tune(job: Tune, show: Show) -> None:
    """Check and time the GPU's kernels against cuDNN. Later runs use those that won.

    Example: dnc tune --model convnext_tiny --size 128
    """
    from dnc_ext.commands.tune import execute

    result = execute(job)
    winners = result["winners"]
    show(result, _section("Faster than cuDNN", winners) if winners else "cuDNN won everywhere\n")


def _section(title: str, entries: Mapping[str, str]) -> str:
    width = max(20, *map(len, entries))
    return f"{title}\n" + "".join(f"  {key:<{width}}  {text}\n" for key, text in entries.items())


COMMANDS = [info, tune]
