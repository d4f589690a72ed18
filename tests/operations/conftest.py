import sys

import pytest

from console.cli.main import main
from console.services.folder import DataFolder
from console.services.storage import mark_storage
from tests.evidence.conftest import verify

__all__ = ["verify"]


@pytest.fixture
def marked_storage(db, temporary_storage):
    """As `heldout up` leaves it."""
    mark_storage(DataFolder.locate())
    return temporary_storage


@pytest.fixture
def heldout(monkeypatch, capsys):
    """Runs a command in this process, on the test's database. It gives the exit status and all that was printed."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["heldout", *map(str, words)])
        # Django is loaded, and loading it again would take pytest's handlers out of the log.
        monkeypatch.setattr("django.setup", lambda: None)
        monkeypatch.setattr("signal.signal", lambda *_: None)
        capsys.readouterr()
        status = main()
        return status, "".join(capsys.readouterr())

    return run
