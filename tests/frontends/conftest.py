"""These tests need the front ends, which `make test-frontends` installs first."""

import os
import subprocess
from pathlib import Path

import pytest

from farm.frontends.catalog import FRONTENDS
from farm.frontends.environments import Environment
from farm.settings import Settings

INSTALLED = Settings.load().frontends_folder  # read before each test's settings are cleared
OWN_TORCH = Settings.load().torch_python
MAKERS = {
    "tensorflow": ("tensorflow", {}),
    "json": ("paddle", {}),
    "pdmodel": ("paddle", {"FLAGS_enable_pir_api": "0"}),
}


@pytest.fixture(autouse=True)
def frontends(private_home, monkeypatch):
    monkeypatch.setenv("FARM_FRONTENDS_DIR", str(INSTALLED))


def torch_python():
    return OWN_TORCH or Environment(INSTALLED, FRONTENDS["torch"]).require()


@pytest.fixture
def with_torch(private_home, monkeypatch):
    if OWN_TORCH:
        monkeypatch.setenv("FARM_TORCH_PYTHON", OWN_TORCH)


@pytest.fixture
def python_of():
    return lambda name: Environment(INSTALLED, FRONTENDS[name]).require()


@pytest.fixture
def model(tmp_path_factory, python_of):
    """Gives the folder of a model such as "json/mixed". Each kind is written once, by its framework."""

    def find(case):
        kind = case.partition("/")[0]
        folder = tmp_path_factory.getbasetemp() / "models"
        if not (folder / kind).exists():
            name, variables = MAKERS[kind]
            script = Path(__file__).with_name(f"make_{name}.py")
            subprocess.run([python_of(name), script, folder / kind], env=os.environ | variables, check=True)
        return folder / case

    return find
