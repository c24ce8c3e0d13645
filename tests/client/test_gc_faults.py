"""`farm gc` after uploads that failed, and on a disk that is full."""

import json
import os
import signal
import subprocess
import sys

import pytest

from farm import InputError
from farm.client.direct import DirectBackend
from farm.db import blobs
from farm.host.digests import hash_file
from farm.records.spec import Blob
from farm.store.partial_files import replacing
from tests.support.history import DATABASES, finished_job, own_farm, store_file

KILLED_WRITER = """
import os, pathlib, sys, contextlib
from farm.store.partial_files import replacing
with contextlib.ExitStack() as stack:
    for name in sys.argv[1:]:
        stack.enter_context(replacing(pathlib.Path(name))).write_bytes(bytes(1000))
    os.kill(os.getpid(), 9)
"""


@pytest.fixture(params=DATABASES)
def farm(request, monkeypatch):
    return own_farm(request, monkeypatch)


def test_no_job_goes_to_make_up_for_an_upload_that_was_cut_short(farm):
    finished_job(farm)
    blobs.hold(farm.database, [Blob(sha256="a" * 64, bytes=10**9)])  # it never arrived
    store_file(farm, bytes(5000))  # it arrived, and may yet get its job
    done = farm.gc(max_bytes=2100)
    assert (done.jobs, done.kept_bytes) == ((), 7100)


def test_what_a_failed_upload_stored_goes_before_any_job(farm, tmp_path):
    finished_job(farm)
    files = {}
    for name in ("model", "weights"):
        (tmp_path / name).write_bytes(os.urandom(5000))
        files[tmp_path / name] = hash_file(tmp_path / name)
    (tmp_path / "weights").write_bytes(b"changed")
    with pytest.raises(InputError, match="changed while"):
        DirectBackend(farm.settings).archive.keep(files)
    done = farm.gc(max_bytes=2100)
    assert (done.jobs, done.freed_bytes, done.kept_bytes) == ((), 5000, 2100)


def test_a_killed_writers_partial_files_go_at_once_and_a_live_ones_stay(farm, tmp_path):
    job, store = finished_job(farm), farm.settings.home / "store"
    killed = subprocess.run([sys.executable, "-c", KILLED_WRITER, store / "ab/blob", "out/model.plan"])
    assert (killed.returncode, len(list(tmp_path.rglob("*.partial")))) == (-signal.SIGKILL, 2)
    with replacing(store / "cd/live") as live:
        live.write_bytes(b"half")
        farm.gc()
        job.fetch("out")
        assert list(tmp_path.rglob("*.partial")) == [live]


def test_gc_runs_on_a_full_disk_and_can_do_so_again(farm, tmp_path):
    (tmp_path / "disk").mkdir()
    private = ["unshare", "--map-root-user", "--mount", "sh", "-ec"]
    mount = "mount -t tmpfs -o size=32m tmpfs disk"
    if subprocess.run([*private, mount], capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs in a namespace of its own")
    old, new = (finished_job(farm, engine=os.urandom(10 << 20)) for _ in range(2))
    farm.database.close()
    fill, gc = "cat /dev/zero >> disk/filler || true", '"$0" -m farm gc --json --max-size'
    steps = [mount, "cp -a --sparse=never home disk", fill, f"{gc} 11MiB > 1", fill, f"{gc} 1KB > 2"]
    ran = subprocess.run(
        [*private, "\n".join(steps), sys.executable],
        env=os.environ | {"FARM_HOME": "disk/home"},
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stderr
    assert [json.loads((tmp_path / run).read_bytes())["jobs"] for run in "12"] == [[old.id], [new.id]]
