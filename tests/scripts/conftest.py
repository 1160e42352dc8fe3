import sys
import warnings

import pytest
from hydra.errors import Hydra15MigrationWarning
from simlens.scripts.cli import main


@pytest.fixture
def simlens(tmp_path, monkeypatch, capsys):
    """Run a command line in an empty folder, and give the lines that it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["simlens", *map(str, arguments)])
        with warnings.catch_warnings():
            warnings.simplefilter("error", Hydra15MigrationWarning)
            main()
        return capsys.readouterr().out.splitlines()

    return run
