"""A pytest plugin that names each test as it starts and as it ends, so that a hang has a name."""

import pytest

STARTED, ENDED = "started ", "ended "


class Naming:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.say(STARTED + nodeid)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self.say(ENDED + nodeid)

    def say(self, line: str) -> None:
        self.config.get_terminal_writer().write(f"\n{line}\n", flush=True)


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):  # xdist's workers report to their parent
        config.pluginmanager.register(Naming(config))
