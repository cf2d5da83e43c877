"""Each page's examples run as they are written, from top to bottom in one folder."""

import ast
import csv
import json
import re
import shlex
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch
from urllib.request import urlopen

import pytest
import typer

from dnc_ext.cli import app, main
from dnc_ext.experiments.grid.grid_file import read_grid
from tests.manual.conftest import kind_of
from tests.manual.givens import GIVENS
from tests.manual.pages import PAGES, blocks, spans

INSTALLS = "it installs or builds"
GPU = "it needs a GPU"
TORCHRUN = "it needs torchrun; tests/training/test_distributed.py has two ranks"
PUBLISHED = "it needs a publisher's data set"
BENCHMARK = "it is a benchmark"

# For each page, how the examples that CI cannot run begin, and why.
NOT_RUN = {
    "README.md": {"make demo": INSTALLS, "make test": INSTALLS, "pip install ": INSTALLS},
    "docs/build.md": {"pip install .": INSTALLS, "cmake ": INSTALLS},
    "docs/how-to/benchmark-data.md": {"dnc run data/chestx": PUBLISHED},
    "docs/how-to/grids.md": {
        "dnc benchmark quick --data": BENCHMARK,
        "dnc benchmark mine.toml --data": BENCHMARK,
    },
    "docs/how-to/several-gpus.md": {"torchrun --standalone": TORCHRUN, "# torchrun --nproc": GPU},
    "docs/how-to/gpu.md": {"pip install ": INSTALLS},
    "docs/results.md": {"python -m bench.": BENCHMARK, "pytest bench/": BENCHMARK},
}
READERS = {"json": json.loads, "toml": read_grid}
DATA = {"bibtex", "csv", "text", *READERS}
COMMANDS = typer.main.get_command(app).commands


class Example(NamedTuple):
    language: str
    text: str  # a block, or one shell line


def examples(page):
    for block in blocks(page):
        if block.type == "fence" and block.info in ("sh", ""):
            lines = block.content.replace("\\\n", "").splitlines()
            yield from (Example("sh", line) for line in lines if shlex.split(line, comments=True))
        elif block.type == "fence":
            yield Example(block.info, block.content)


def runnable(page):
    skipped = tuple(NOT_RUN.get(page, ()))
    found = [each for each in examples(page) if each.language not in DATA]
    return [each for each in found if not each.text.startswith(skipped)]


def dnc_call(line):
    """The arguments of a line that starts dnc, and the file that it redirects to, if any."""
    call = re.fullmatch(r"(?:dnc|.* -m dnc_ext) (.*?)(?: > (\S+))?\s*(?: #.*)?", line)
    return (shlex.split(call[1]), call[2]) if call else (None, None)


def label(todo):
    """As the reader would. Each picture's class shows in its pixels."""
    if todo.is_dir():
        for path in list(todo.iterdir()):
            (folder := todo / kind_of(path)).mkdir(exist_ok=True)
            path.rename(folder / path.name)
    else:
        names = [row["file"] for row in csv.DictReader(todo.read_text().splitlines())]
        rows = (f"{name},{kind_of(Path('pile', name))}" for name in names)
        todo.write_text("\n".join(["file,class", *rows]))


def label_in_the_page(folder, address):
    """Two pages, and one of the fair test. Then the reader presses Ctrl-C."""

    def ask(path, **body):
        with urlopen(address + path, json.dumps(body).encode()) as response:
            return json.load(response)

    for view in "next", "next", "test":
        for tile in ask("view", view=view, shown=[], seen=[], count=12)["coming"]:
            kind = kind_of(Path(folder, tile["name"]))
            marks = [{"row": tile["row"], "label": [kind]}]
            ask("mark", marks=marks, added=kind, test=view == "test")
    raise KeyboardInterrupt


def run_line(line, capsys):
    # Any other line fails unrun, so that no new one can install anything.
    assert line.startswith("dnc "), f"add this line to NOT_RUN: {line}"
    arguments, redirected = dnc_call(line)
    capsys.readouterr()
    reader = partial(label_in_the_page, *arguments[1:2])
    with (
        patch("webbrowser.open"),
        patch("dnc_ext.commands.label.wait", reader),
        pytest.raises(SystemExit) as stop,
    ):
        main(arguments)
    printed = capsys.readouterr()
    assert stop.value.code == 0, f"{line}\n{printed.err}"
    if redirected:
        Path(redirected).write_text(printed.out, encoding="utf-8")
    if "--out" in arguments:
        out = Path(arguments[arguments.index("--out") + 1])
        assert out.exists(), line
        if arguments[0] == "suggest":
            label(out)
    else:
        assert printed.out, line


@pytest.mark.parametrize("page", [page for page in PAGES if runnable(page)])
def test_the_examples_run(page, workplace, monkeypatch, capsys):
    names = (page in GIVENS and GIVENS[page](monkeypatch)) or {}
    for language, text in runnable(page):
        if language == "sh":
            run_line(text, capsys)
        else:
            assert language == "python", f"{page} has a block of the unknown language {language}"
            exec(compile(text, f"a block of {page}", "exec"), names)
    if page == "README.md":  # its walk ends with the pile sorted
        placed = [(path.parent.name, kind_of(path)) for path in Path("sorted").glob("*/*")]
        assert len(placed) == len(list(Path("pile").iterdir()))
        assert sum(given == kind for given, kind in placed) > 0.8 * len(placed)


@pytest.mark.parametrize("page", NOT_RUN)
def test_each_exemption_is_still_needed(page):
    texts = [text for _, text in examples(page)]
    assert not [start for start in NOT_RUN[page] if not any(t.startswith(start) for t in texts)]


@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))])
def test_every_example_parses(page):
    for language, text in examples(page):
        if language == "sh" and (arguments := dnc_call(text)[0]):
            COMMANDS[arguments[0]].make_context(arguments[0], arguments[1:])
        elif language == "python":
            ast.parse(text)
        elif language in READERS:
            assert READERS[language](text)


def test_commands_within_sentences_and_help_have_real_flags():
    quoted = [span.content for page in PAGES for span in spans(page, "code_inline")]
    calls = [text.split()[1:] for text in quoted if re.match("dnc [a-z]", text)]
    calls += [each.help.partition("Example: dnc ")[2].split() for each in COMMANDS.values()]
    for name, *words in calls:
        flags = {flag for each in COMMANDS[name].params for flag in each.opts + each.secondary_opts}
        assert {word for word in words if word.startswith("--")} <= flags | {"--help"}, name
