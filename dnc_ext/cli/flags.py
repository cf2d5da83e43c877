"""Makes a command of a function that takes a job's record: each setting becomes a flag."""

import logging
from collections.abc import Callable
from dataclasses import MISSING, Field
from functools import partial
from inspect import Parameter, Signature, get_annotations
from typing import Annotated, Any, get_args, get_origin

from typer import Argument, BadParameter, Option

from dnc_ext.cli.printing import Show, show_result
from dnc_ext.cli.threads import bound_threads
from dnc_ext.commands.shared.outputs import Outputs
from dnc_ext.errors import DncError, InputError, out_of_memory
from dnc_ext.settings.record import Job

Json = Annotated[bool, Option("--json", help="Print the result as JSON, and nothing else.")]


def with_flags(function: Callable[[Any, Show], None]) -> Callable[..., None]:
    kind: type[Job] = get_annotations(function)["job"]
    known = kind.settings()

    def command(as_json: bool, **values: Any) -> None:
        job = kind.of(**{k: tuple(v) if isinstance(v, list) else v for k, v in values.items()})
        Outputs(job)  # a refusal does not wait for torch's import
        bound_threads()
        try:
            function(job, partial(show_result, as_json))
        except (KeyboardInterrupt, SystemExit):
            if job.checkpoint and job.checkpoint.exists():
                logging.getLogger(__name__).info("Interrupted. The same command resumes the work.")
            raise
        except Exception as error:
            if not out_of_memory(error):
                raise
            flags = "--size or --batch-size" if "batch_size" in known else "--size"
            raise DncError(f"out of memory; try a smaller {flags}") from error

    # A record's own settings come before those that it shares.
    order = sorted(known, key=lambda name: name not in get_annotations(kind))
    parameters = [_parameter(known[name]) for name in order]
    as_json = Parameter("as_json", Parameter.KEYWORD_ONLY, default=False, annotation=Json)
    vars(command)["__signature__"] = Signature([*parameters, as_json])  # what typer reads
    command.__doc__, command.__annotations__ = function.__doc__, {}
    return command


def _parameter(setting: Field[Any]) -> Parameter:
    kind: Any = setting.type
    name, shown = setting.name.replace("_", "-"), dict(setting.metadata["shown"])
    if "parser" in shown:
        kind, shown["parser"] = str | None, partial(_parsed, shown["parser"])
    elif get_origin(kind) is tuple:
        kind = list[get_args(kind)[0]]  # type: ignore[misc]
    names = [f"--{name}"] if kind is bool else []  # one that may be None has a --no- form too
    declare: Any = Argument if setting.metadata.get("argument") else partial(Option, *names)
    annotation = Annotated[kind, declare(help=setting.metadata["help"], **shown)]
    default = Parameter.empty if setting.default is MISSING else setting.default
    return Parameter(setting.name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _parsed(parse: Callable[[str], Any], text: str) -> Any:
    try:
        return parse(text)
    except InputError as error:
        raise BadParameter(str(error)) from None
