import os
import signal
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from pointserve.errors import PointserveError
from pointserve_cli.main import app
from tests.support.servers import make_clean_environment


@pytest.fixture(autouse=True)
def isolated_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    """Return a function that runs a command in `tmp_path`, in this process to avoid an interpreter start-up."""
    monkeypatch.chdir(tmp_path)
    for name in os.environ.keys() - make_clean_environment().keys():
        monkeypatch.delenv(name)
    sigterm_handler = signal.getsignal(signal.SIGTERM)

    def invoke_command(*arguments, ok=True):
        result = CliRunner().invoke(app, list(map(str, arguments)))
        if result.exception and not isinstance(result.exception, PointserveError | SystemExit):
            raise result.exception
        assert (result.exit_code == 0) == ok, (result.output, result.exception)
        return SimpleNamespace(stdout=result.stdout, stderr=result.stderr + str(result.exception or ""))

    yield invoke_command
    signal.signal(signal.SIGTERM, sigterm_handler)
