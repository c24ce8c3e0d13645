import threading

import pytest

from farm import InputError
from tests.support.embedded import write_model
from tests.support.history import DATABASES, own_farm


@pytest.fixture(params=DATABASES)
def farm(request, monkeypatch):
    return own_farm(request, monkeypatch)


def stored_bytes(farm):
    return sum(path.stat().st_size for path in (farm.settings.home / "store").glob("*/*"))


def test_gc_by_age_and_size_spares_what_is_pinned_or_shared(farm, tmp_path):
    models = [
        write_model(tmp_path / f"{name}.onnx", batch=1) for name in ("pinned", "reused", "stale", "new")
    ]
    pinned, reused, stale, new = (farm.submit(model).wait() for model in models)
    pinned.pin()
    reuse = farm.submit(models[1])
    total = stored_bytes(farm)
    assert farm.gc(older_than=3600).jobs == ()

    foreseen = farm.gc(max_bytes=total - 1, dry_run=True)
    assert (foreseen.jobs, stored_bytes(farm)) == ((stale.id,), total)
    done = farm.gc(max_bytes=total - 1)
    assert done == foreseen.model_copy(update={"dry_run": False})
    assert done.kept_bytes == stored_bytes(farm) == total - done.freed_bytes
    with pytest.raises(InputError, match="removed by `farm gc`"):
        stale.fetch(tmp_path / "out")

    reuse.pin()
    assert set(farm.gc(older_than=0).jobs) == {reused.id, new.id}
    for job in (pinned, reuse):
        assert (job.fetch(tmp_path / job.id, onnx=True) / "converted.onnx").exists()
        job.pin(False)
    assert (farm.gc(max_bytes=0).kept_bytes, stored_bytes(farm), farm.jobs()) == (0, 0, [])


def test_gc_beside_working_builds_takes_nothing_that_they_need(farm, tmp_path):
    model = write_model(tmp_path / "m.onnx", batch=1)
    requests = [
        {"model": model, "precision": "fp16", "workspace": (1 << 30) + n % 3, "rtol": 1 + n} for n in range(9)
    ]
    stop = threading.Event()

    def collect():
        while not stop.wait(0.02):
            farm.gc(older_than=0, max_bytes=0)

    collector = threading.Thread(target=collect)
    jobs = farm.submit_batch(requests).jobs
    for job in jobs[::2]:
        job.pin()
    collector.start()
    try:
        reports = [job.wait().report for job in jobs[::2]]
    finally:
        stop.set()
        collector.join()
    assert [(report.state, report.attempts) for report in reports] == [("succeeded", 1)] * 5
    assert all(job.fetch(tmp_path / job.id, onnx=True) for job in jobs[::2])
