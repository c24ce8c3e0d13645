"""Files go by digest, and a transfer that breaks goes on from where it was."""

import hashlib
import os
from pathlib import Path

import pytest

from farm import Farm, FarmError, InputError
from farm.client.remote import link, transfers
from farm.db import blobs, cache
from farm.host.digests import hash_file
from farm.store import open_store
from farm.store.base import CHUNK_BYTES
from farm.store.growing import GrowingFile
from tests.support.history import finished_job
from tests.support.remote import Served

SIZE = 9 << 20  # more than one part for S3


class Wire:
    """Counts the bytes of files, and can break each transfer after so many, or spoil one."""

    def __init__(self):
        self.carried, self.breaks_after, self.spoils = 0, None, 0

    def __call__(self, app):
        async def wired(scope, receive, send):
            own = 0

            def carry(message):
                nonlocal own
                body = message.get("body", b"")
                own, self.carried = own + len(body), self.carried + len(body)
                if body and self.spoils:
                    self.spoils -= 1
                    return message | {"body": bytes(len(body))}
                return message

            async def receive_some():
                if self.breaks_after and own > self.breaks_after:
                    return {"type": "http.disconnect"}
                return carry(await receive())

            async def send_some(message):
                if not (self.breaks_after and own > self.breaks_after):
                    await send(carry(message))

            is_upload, is_download = scope["method"] == "PUT", "/blobs/" in scope["path"]
            await app(scope, receive_some if is_upload else receive, send_some if is_download else send)

        return wired


@pytest.fixture(
    scope="module", params=["folder", pytest.param("s3", marks=[pytest.mark.servers, pytest.mark.team])]
)
def wired(request, tmp_path_factory):
    home = tmp_path_factory.mktemp("wired") / "home"
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (
            request.getfixturevalue("s3_server").new_store().items() if request.param == "s3" else ()
        ):
            patch.setenv(name, value)
        farm = Farm(home=home, database_url=f"sqlite:///{home}/farm.db")
    with Served(farm, wire := Wire()) as served:
        yield served, wire


@pytest.fixture
def served(wired):
    return wired[0]


@pytest.fixture
def wire(wired):
    wired[1].__init__()
    return wired[1]


@pytest.fixture
def file(tmp_path):
    (tmp_path / "weights").write_bytes(os.urandom(SIZE))
    return tmp_path / "weights"


def upload(served, path, blob=None, name="alice"):
    transfers.upload_all(link.Link(served.url, served.token(name)), {path: blob or hash_file(path)})


def put(served, path, content, offset=0, name="alice"):
    address = f"/api/uploads/{hash_file(path).sha256}?bytes={path.stat().st_size}&offset={offset}"
    return served.request(name, "PUT", address, content=content).json()


def is_stored(served, path):
    return b"".join(served.backend.archive.store.read(hash_file(path))) == path.read_bytes()


def leftovers(served):
    return list(served.farm.settings.home.glob("uploads/*"))


def test_an_upload_that_keeps_breaking_sends_each_byte_once(served, wire, file):
    wire.breaks_after = SIZE // 3
    upload(served, file)
    upload(served, file, name="bob")
    assert (wire.carried, is_stored(served, file), leftovers(served)) == (SIZE, True, [])


def test_a_later_client_goes_on_from_what_has_come(served, wire, file, capsys):
    assert put(served, file, file.read_bytes()[:1_000_000])["received"] == 1_000_000
    assert put(served, file, b"from the wrong place", offset=5)["received"] == 1_000_000
    assert put(served, file, b"another person's part", name="bob")["received"] == 21
    wire.carried = 0
    upload(served, file)
    assert (wire.carried, is_stored(served, file)) == (SIZE - 1_000_000, True)
    assert "uploading weights, 9.4 MB, of which 1.0 MB came before" in capsys.readouterr().err
    for leftover in leftovers(served):
        os.utime(leftover, (0, 0))
    served.farm.gc()
    assert leftovers(served) == []


def test_a_spoilt_beginning_is_sent_again(served, wire, file):
    put(served, file, b"not its beginning")
    upload(served, file)
    assert is_stored(served, file)


@pytest.mark.parametrize("change", [0, -1, 1])
def test_a_file_that_is_not_what_its_digest_says_is_never_stored(served, wire, file, change):
    blob = hash_file(file)
    file.write_bytes(bytes(SIZE + change))
    with pytest.raises(InputError, match="changed while it was being read"):
        upload(served, file, blob)
    assert served.backend.archive.store.stamp(blob) is None
    for leftover in leftovers(served):
        leftover.unlink()


def test_an_empty_file_and_one_that_is_too_long(served, wire, tmp_path):
    (empty := tmp_path / "empty").touch()
    upload(served, empty)
    assert is_stored(served, empty)
    (small := tmp_path / "small").write_bytes(b"small")
    assert "more than its 5 bytes" in put(served, small, b"small, and more")["error"]["message"]
    upload(served, small)
    assert is_stored(served, small)


def test_a_download_that_keeps_breaking_goes_on_each_time(served, wire, file):
    job = served.client("alice").job(finished_job(served.farm, engine=file.read_bytes()).id)
    wire.breaks_after = SIZE // 3
    assert (job.fetch("out") / "model.plan").read_bytes() == file.read_bytes()
    assert sorted(path.name for path in Path("out").iterdir()) == ["manifest.json", "model.plan"]
    assert wire.carried < SIZE + 3 * CHUNK_BYTES  # a break may cost the piece that was on its way


@pytest.mark.parametrize("is_right", [True, False])
def test_a_later_fetch_goes_on_from_what_has_come(served, wire, file, is_right):
    content = file.read_bytes()
    job = served.client("alice").job(finished_job(served.farm, engine=content).id)
    with GrowingFile.open(Path(f"out/.{hashlib.sha256(content).hexdigest()[:32]}.download")) as earlier:
        earlier.append(content[:1000] if is_right else bytes(1000))
    assert (job.fetch("out") / "model.plan").read_bytes() == content
    assert wire.carried - 100 == SIZE - 1000 + (0 if is_right else SIZE)


def test_what_the_network_spoils_is_not_blamed_on_the_store(served, wire):
    job = served.client("alice").job(finished_job(served.farm).id)
    wire.spoils = 2
    with pytest.raises(FarmError, match=r"model\.plan does not match its digest when it arrives"):
        job.fetch("out")
    assert list(Path("out").iterdir()) == []
    assert (job.fetch("out") / "model.plan").stat().st_size == 1000


def test_an_engine_that_rotted_in_the_store_is_withdrawn(server):
    job = finished_job(server.farm)
    engine = job.report.artifacts[0]
    (store := open_store(server.farm.settings)).path(engine).write_bytes(bytes(engine.bytes))
    blobs.set_stamps(server.farm.database, {engine.sha256: store.stamp(engine)})
    with pytest.raises(FarmError, match="submit the model again"):
        server.client("alice").job(job.id).fetch("out")
    assert cache.build_of_engine(server.farm.database, job.id) is None
