import shutil

import httpx
import onnx
import pytest

from farm import Farm
from farm.records.shape_request import Observation
from tests.support import bundles
from tests.support.dashboard import ODD, chromium, serving
from tests.support.engines import write_model
from tests.support.fleet import until
from tests.support.tasks import CORPUS


def requests(*rows):
    return [Observation(shapes={"x": (batch, seq)}, count=count) for batch, seq, count in rows]


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """A farm whose jobs have all ended: three built, one cached and one failed. Tests leave it as it is."""
    folder = tmp_path_factory.mktemp("dashboard")
    farm = Farm(home=folder / "home")
    model = write_model(folder / "m.onnx", "(double[batch,seq] x) => (double[batch,seq] y) { y = Neg(x) }")
    odd = onnx.load(model)
    odd.graph.output[0].name = odd.graph.node[0].output[0] = odd.graph.node[0].name = ODD
    odd.graph.input[0].type.tensor_type.shape.dim[1].dim_param = ODD
    onnx.save(odd, folder / "<i>odd.onnx")
    refused = CORPUS / "resize-scales-float-input"
    bundle, samples = bundles.write_example(folder / "bundle", bundles.SANDWICH, bundles.matrices(1, 2))
    farm.shape_sets.add("june", requests((1, 8, 100), (4, 16, 25), (8, 64, 1)))
    farm.shape_sets.add("july/../eu", requests((1, 8, 90), (32, 16, 10)))
    planned = {"model": model, "shape_set": "june", "strategy": "range"}
    batch = [
        planned | {"name": "encoder"},
        planned | {"name": ODD, "model": folder / "<i>odd.onnx"},
        {"name": "refused", "model": refused / "model.onnx", "samples": [refused / "samples"]},
        {"name": "bundle", "model": bundle, "samples": samples, "fallback": True, "min_segment": 1},
    ]
    farm.submit_batch([request | {"target": "rtx"} for request in batch]).wait()
    farm.submit(**planned, name="again", target="rtx").wait()
    until(lambda: not farm.workers())
    farm.database.close()
    return farm


@pytest.fixture(scope="session")
def address(built):
    with serving(built.settings.home, built.settings.home) as url:
        yield url


@pytest.fixture
def http(address):
    with httpx.Client(base_url=address, trust_env=False) as client:
        yield client


@pytest.fixture
def copy(built, tmp_path):
    """The same farm, to change."""
    left_out = shutil.ignore_patterns("pools", "*-shm")
    return Farm(home=shutil.copytree(built.settings.home, tmp_path / "copy", ignore=left_out))


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """No script may fail, nothing may break the content policy, and nothing may come from elsewhere."""
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
        page.on("request", lambda sent: sent.url.startswith("http://127.0.0.1:") or faults.append(sent.url))
        yield page
        assert not faults
