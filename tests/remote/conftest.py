import pytest

from farm import Farm
from tests.support.remote import Served


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """Tests share it. Each uses jobs and names of its own."""
    home = tmp_path_factory.mktemp("server") / "home"
    with Served(Farm(home=home, database_url=f"sqlite:///{home}/farm.db")) as served:
        yield served


@pytest.fixture
def alice(server, monkeypatch):
    """Commands run as her too."""
    for name, value in server.variables("alice").items():
        monkeypatch.setenv(name, value)
    return Farm()
