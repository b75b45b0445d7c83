import shlex

import pytest

from tilewright.cli import main


@pytest.fixture
def cli(capsys):
    """Runs a command, checks its status, and returns what it printed: the errors, if it must fail."""

    def cli(command, status=0):
        try:
            got = main(shlex.split(command))
        except SystemExit as stop:
            got = stop.code
        printed = capsys.readouterr()
        assert got == status, printed.err
        return printed.err if status else printed.out

    return cli
