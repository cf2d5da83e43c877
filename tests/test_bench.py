"""The benchmarks' own harness: a missed target must fail the run."""

from types import SimpleNamespace

import pytest

from bench import conftest as harness


@pytest.mark.parametrize(
    ("targets", "status"),
    [
        ((1.9, 0.9, 4.5), pytest.ExitCode.OK),
        ((2.1, None, None), pytest.ExitCode.TESTS_FAILED),
        ((None, 1.1, None), pytest.ExitCode.TESTS_FAILED),
        ((None, None, 3.5), pytest.ExitCode.TESTS_FAILED),
    ],
)
def test_the_exit_status_follows_the_targets(targets, status, monkeypatch):
    rows = [harness.Row("", {"ours": s, "peer": 4}, "ours", "peer", {}) for s in (1, 4)]
    monkeypatch.setitem(harness.TABLES, "table", harness.Table(*targets, rows))
    session = SimpleNamespace(exitstatus=pytest.ExitCode.OK)
    harness.pytest_sessionfinish(session)
    assert session.exitstatus == status
