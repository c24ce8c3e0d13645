"""The embedded farm and its command line, for tests."""

import json
import secrets
import sys
from dataclasses import dataclass

import numpy as np
import onnx
import psutil
import pytest

from farm import Farm
from farm.cli import main
from tests.support.remote import Served, through_server


def write_model(path, *, batch="batch", width=8, external=False, seed=None):
    """y = relu(x @ w). Without a seed its weights are new, so that no other test has built it."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 18]>
        g (float[{batch}, {width}] x) => (float[{batch}, {width}] y) {{ h = MatMul(x, w)  y = Relu(h) }}
    """)
    weight = np.random.default_rng(secrets.randbits(64) if seed is None else seed).normal(size=(width, width))
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight.astype(np.float32), "w"))
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, save_as_external_data=external, location="weights.bin", size_threshold=0)
    return path


def write_unbuildable(path):
    text = """
        <ir_version: 10, opset_import: ["": 18, "acme": 1]>
        g (float[1, 4] x) => (float[1, 4] y) { y = acme.Mystery(x) }
    """
    model = onnx.parser.parse_model(text)
    model.doc_string = secrets.token_hex()
    onnx.save(model, path)
    return path


def pool_processes(farm):
    """All processes of this farm's local pools."""
    home = str(farm.settings.home)
    found = []
    for process in psutil.process_iter(["cmdline", "status"]):
        try:
            is_pool = "farm.workers.service.pool" in (process.info["cmdline"] or ())
            if is_pool and f'"{home}"' in process.environ()["FARM_POOL_SETTINGS"]:
                found.append(process)
        except psutil.Error:
            continue
    return found


@pytest.fixture(scope="session")
def shared_home(tmp_path_factory):
    return tmp_path_factory.mktemp("shared-home")


@pytest.fixture(scope="session")
def shared_server(shared_home):
    with Served(Farm(home=shared_home, database_url=f"sqlite:///{shared_home}/farm.db")) as served:
        yield served


@pytest.fixture
def farm(request, shared_home, private_home, monkeypatch):
    """One farm for many tests, so that its pool stays warm."""
    monkeypatch.setenv("FARM_HOME", str(shared_home))
    if request.config.getoption("remote"):
        return through_server(request.getfixturevalue("shared_server"), monkeypatch)
    return Farm()


@dataclass
class Ran:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(private_home, monkeypatch, capsys):
    """Runs `farm ARGUMENTS` in this process."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["farm", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        return Ran(ended.value.code or 0, *capsys.readouterr())

    return run
