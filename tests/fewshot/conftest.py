import pytest

from dnc_ext.cli import main


@pytest.fixture
def dnc(capsys):
    """Runs the command in this process, and returns what it printed."""

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as ending:
            main(list(map(str, arguments)))
        printed = capsys.readouterr()
        assert ending.value.code == status, printed.err
        return printed

    return run
