"""Runs a command, and kills it just before a chosen line of the library.

Lines are counted, not timed, so a seed names the same moment on any machine. A fork server that
has imported this module starts each run in milliseconds.
"""

import json
import os
import re
import signal
import sys
from pathlib import Path

import timm  # noqa: F401
import torch
import torch._dynamo  # which the first optimiser would import

import dnc_ext
from dnc_ext.cli import main
from dnc_ext.commands import run as running
from dnc_ext.commands.shared import scores as episodes
from dnc_ext.ops import native
from dnc_ext.training.checkpoint import Checkpoint

PACKAGE = str(Path(dnc_ext.__file__).parent)
STAGES = ("main", "store", "prepare", "conform_with", "_take_steps", "embed")


def files_in(folder):
    names = (path.name for path in folder.iterdir())
    return " ".join(sorted(re.sub(r"\.[0-9a-f]{8}\.", ".", name) for name in names))


def run(arguments, folder, moment=None, signal_number=None, record=None):
    """With `record`, writes there the moments at which each phase starts: a stage, with the files
    that `folder` then has. A `moment` is such a phase, and a count of lines from its start.
    """
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    native.library("cpu")
    Checkpoint.due = lambda self: True
    running.fitting_episodes = lambda labeled: episodes.fitting_episodes(labeled, episodes=4)
    running.checks = lambda *_, **__: None
    running.report_page = lambda *_, **__: "page"
    lines, stage, files, phases, due = 0, "main", "", [], None

    def on_call(frame, *_):
        nonlocal stage
        code = frame.f_code
        if not code.co_filename.startswith(PACKAGE):
            return None
        if code.co_name in STAGES[STAGES.index(stage) :]:
            stage = code.co_name
        return on_line

    def on_line(frame, *_):
        nonlocal lines, files, due
        if frame.f_code.co_filename.endswith(("files.py", "outputs.py")):
            files = files_in(folder)
        if not phases or phases[-1][1] != f"{stage}: {files}":
            phases.append((lines, f"{stage}: {files}"))
            if moment and due is None and phases[-1][1] == moment[0]:
                due = lines + moment[1]
        if lines == due:
            sys.settrace(None)
            signal.raise_signal(signal_number)
        lines += 1
        return on_line

    if record or moment is not None:
        sys.settrace(on_call)
    try:
        main(list(map(str, arguments)))
    except KeyboardInterrupt:
        status = 130
    except SystemExit as stop:
        status = stop.code
    sys.settrace(None)
    if record:
        record.write_text(json.dumps([*phases, (lines, "end")]))
    os._exit(status)
