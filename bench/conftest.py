"""The `race` fixture times our code against its peers. A missed target fails the run."""

import os
import statistics
import time
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch

from dnc_ext.ops.build.targets import cpu_isa


@dataclass
class Row:
    case: str
    seconds: dict[str, float]
    ours: str  # the slowest of ours
    peer: str | None  # the fastest of the peers
    notes: dict[str, str]

    def speed(self, name):
        return self.seconds[self.peer] / self.seconds[name]


@dataclass
class Table:
    ratio: float | None
    each: float | None
    limit: float | None
    rows: list[Row] = field(default_factory=list)

    def verdicts(self):
        """(a line, whether its target is met) for the whole table."""
        ours = " or ".join(dict.fromkeys(row.ours for row in self.rows))
        if speeds := [row.speed(row.ours) for row in self.rows if row.peer]:
            peers = " or ".join(dict.fromkeys(row.peer for row in self.rows))
            figures = [("geometric mean", statistics.geometric_mean(speeds), self.ratio)]
            figures += [("worst case", min(speeds), self.each)] if self.each else []
            for name, speed, target in figures:
                line = f"{ours} against {peers}, {name}: {speed:.2f}x"
                yield _judged(line, f"{target:g}x", speed >= target) if target else (line, True)
        if self.limit:
            worst = max(row.seconds[row.ours] for row in self.rows)
            yield _judged(f"{ours}: {worst:.4g} s", f"{self.limit:g} s", worst <= self.limit)


TABLES: dict[str, Table] = {}


def _judged(line, target, met):
    return f"{line} (target {target}: {'met' if met else 'MISSED'})", met


def pytest_addoption(parser):
    purpose = "time by the process's CPU time: for one thread, on a machine that others use"
    parser.addoption("--cpu-time", action="store_true", help=purpose)
    parser.addoption("--eurosat", type=Path, help="its class folders, for the race of a whole job")


def processor_time():
    """With that of the child processes that have ended."""
    return time.process_time() + sum(os.times()[2:4])


def seconds_of(run, clock):
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    start = clock()
    run()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return clock() - start


@pytest.fixture
def race(benchmark, request):
    """race(table, case, {name: callable}, ours=, peer=, ...) -> {name: seconds}.

    The runners take turns, so that a noisy neighbour slows them alike; each gets its median.
    `ours` and `peer` are each a name or several: our slowest meets their fastest. Targets: `ratio`
    for peer/ours as a geometric mean over the table's cases, `each` for peer/ours in every case,
    and `limit` for our seconds. `calls` says how many calls one run holds, for all or by name.
    Check results before racing.
    """
    clock = processor_time if request.config.getoption("cpu_time", False) else time.perf_counter

    def run(
        table, case, runners, *, ours, peer=(), ratio=None, each=None, limit=None, rounds=7,
        calls=1, notes=None, warm=True,
    ):  # fmt: skip
        own, peers = ([n] if isinstance(n, str) else n or [] for n in (ours, peer))
        counts = calls if isinstance(calls, dict) else dict.fromkeys(runners, calls)
        assert peers or not (ratio or each), "a ratio needs a peer"
        times = defaultdict(list)

        def turn(names):
            for name in names:
                times[name].append(seconds_of(runners[name], clock) / counts[name])

        turn(runners if warm else ())
        times.clear()
        others = [name for name in runners if name not in own]
        benchmark.group = table
        benchmark.pedantic(lambda: turn(own), setup=lambda: turn(others), rounds=rounds)
        seconds = {name: statistics.median(times[name]) for name in runners}
        ours, peer = max(own, key=seconds.get), min(peers, key=seconds.get, default=None)
        benchmark.extra_info.update(table=table, case=case, seconds=seconds, ours=ours, peer=peer)
        row = Row(case, seconds, ours, peer, notes or {})
        TABLES.setdefault(table, Table(ratio, each, limit)).rows.append(row)
        return seconds

    return run


def missed():
    return [title for title, table in TABLES.items() if not all(m for _, m in table.verdicts())]


def pytest_sessionfinish(session):
    if missed() and session.exitstatus == pytest.ExitCode.OK:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter):
    if any(title.startswith("CPU") for title in TABLES):
        processor = f"{torch.cpu.get_capabilities()['cpu_name']}, {cpu_isa()}"
        remark = "" if cpu_isa() == "avx512_bf16" else "; without bfloat16, the peers use float32"
        terminalreporter.line(f"{processor}, {torch.get_num_threads()} threads{remark}")
    for title, table in TABLES.items():
        terminalreporter.section(title)
        for row in table.rows:
            for name, seconds in row.seconds.items():
                speed = f"{row.speed(name):8.2f}x" if row.peer else ""
                line = f"{row.case:<30}{name:<26}{seconds * 1e3:11.3f} ms{speed}"
                terminalreporter.line(f"{line}  {row.notes.get(name, '')}".rstrip())
        for line, met in table.verdicts():
            terminalreporter.line(line, red=not met)
    for title in missed():
        terminalreporter.line(f"FAILED, a target was missed: {title}", red=True, bold=True)
