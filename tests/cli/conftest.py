from typing import NamedTuple

import pytest

from tffs.cli import main


class Outcome(NamedTuple):
    status: int
    output: bytes
    errors: str

    @property
    def lines(self):
        return self.output.decode().splitlines()


@pytest.fixture
def run(capsysbinary, tmp_path, monkeypatch):
    """Runs the command in this process, in an empty directory, and checks its exit status."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0, warns=False):
        actual = main([str(argument) for argument in arguments])
        output, errors = capsysbinary.readouterr()
        outcome = Outcome(actual, output, errors.decode())
        assert outcome.status == status, outcome.errors
        assert all(line.startswith("tffs: ") for line in outcome.errors.splitlines())
        assert bool(outcome.errors) == (status != 0 or warns)
        return outcome

    return run
