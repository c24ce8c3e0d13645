"""`make test-triton` runs these."""

import pytest

from farm import Farm
from farm.client.direct import DirectBackend
from farm.export.triton import export_models
from tests.triton.server import Triton


@pytest.fixture(scope="session")
def running_triton():
    with Triton() as server:
        yield server


@pytest.fixture
def triton(running_triton):
    log = running_triton.folder / "log"
    start = log.stat().st_size
    yield running_triton
    for model in running_triton.client.get_model_repository_index().models:
        if model.state == "READY":
            running_triton.client.unload_model(model.name)
    print(log.read_bytes()[start:].decode(errors="replace"))


@pytest.fixture(scope="session")
def farm(tmp_path_factory):
    return Farm(home=tmp_path_factory.mktemp("home"))


@pytest.fixture
def export(farm):
    """Exports jobs to a server's repository, under a name that no other test has."""

    def run(server, *jobs, **options):
        name = f"model{len(list(server.repository.iterdir()))}"
        job_ids = [job.wait().id for job in jobs]
        [model] = export_models(
            DirectBackend(farm.settings), job_ids, server.repository, name=name, **options
        )
        assert model.backend == "python"
        return name

    return run
