import os
import subprocess
import sys
from functools import cache

import pytest
from hypothesis import settings

pytest_plugins = ["tests.support.servers", "tests.support.embedded"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--remote", action="store_true", help="Go through `farm serve`, and run the team tests.")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("remote"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("team")])
        items[:] = [item for item in items if not item.get_closest_marker("team")]


@pytest.fixture(autouse=True)
def private_home(tmp_path, monkeypatch):
    """No test sees the developer's farm, or their `.env`."""
    for name in [name for name in os.environ if name.startswith(("FARM_", "AWS_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("FARM_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def loops_kept(monkeypatch):
    """A test's short Loop stands for a long one, so it is not written out."""
    monkeypatch.setattr("farm.workers.convert.repairs.control_flow.short_loops._MOST_NODES", 0)


@cache
def has_gpu():
    # Asked in another process: one that has touched CUDA cannot fork builds.
    probe = "from cuda.bindings import driver; assert driver.cuInit(0)[0] == 0"
    return subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode == 0


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a GPU")
