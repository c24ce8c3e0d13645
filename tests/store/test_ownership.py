"""A store belongs to one database."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import text

from farm import Farm, InputError, UnreachableError
from farm.client.direct import DirectBackend
from farm.db import cache
from tests.released.home import Home, digests_in
from tests.support.history import DATABASES, finished_job, own_farm, store_file


@pytest.fixture(params=DATABASES)
def farm(request, monkeypatch, tmp_path):
    monkeypatch.setenv("FARM_STORE_URL", str(tmp_path / "store"))
    return own_farm(request, monkeypatch)


def neighbour(tmp_path, store="store"):
    database = f"sqlite:///{tmp_path}/neighbour.db"
    return Farm(home=tmp_path / "neighbour", database_url=database, store_url=str(tmp_path / store))


def refused(code="wrong-store"):
    return pytest.raises(UnreachableError, match="farm store adopt", check=lambda error: error.code == code)


def untie(farm, store):
    """Leave a farm as the first release did."""
    farm.database.write(text("DELETE FROM store"))
    for mark in store.glob("owner-*"):
        mark.unlink()


def is_cached(farm, job):
    return cache.build_of_engine(farm.database, job.id) is not None


def test_a_new_farm_cannot_use_another_farms_store(farm, tmp_path):
    job = finished_job(farm, engine=b"the same bytes")
    with refused():
        finished_job(neighbour(tmp_path), engine=b"the same bytes")
    with refused():
        neighbour(tmp_path).gc(older_than=0)
    assert (job.fetch("out") / "model.plan").read_bytes() == b"the same bytes"


@pytest.mark.parametrize("command", [("fetch", "job0", "-o", "out"), ("gc", "--older-than", "1d")])
def test_a_mistyped_store_is_refused_and_withdraws_nothing(farm, cli, monkeypatch, tmp_path, command):
    job = finished_job(farm)
    monkeypatch.setenv("FARM_STORE_URL", str(tmp_path / "stroe"))
    ran = cli(*command, "--json")
    assert (ran.status, ran.json["error"]["code"]) == (3, "wrong-store")
    assert str(tmp_path / "store") in ran.err
    assert is_cached(farm, job)
    assert not (tmp_path / "stroe").exists()


def test_a_store_that_goes_away_under_an_open_archive_withdraws_and_gains_nothing(farm, tmp_path):
    job, archive = finished_job(farm), DirectBackend(farm.settings).archive
    engine = job.report.artifacts[0]
    (tmp_path / "store").rename(tmp_path / "unmounted")
    with refused():
        archive.are_whole([engine])
    with refused():
        archive.keep({tmp_path / "unmounted" / engine.sha256[:2] / engine.sha256: engine})
    assert is_cached(farm, job)
    assert not (tmp_path / "store").exists()


def test_only_a_write_ties_a_new_farm_and_the_first_one_wins(farm, tmp_path):
    Farm(store_url=str(tmp_path / "typo")).gc()

    def write(name):
        try:
            return bool(store_file(Farm(store_url=str(tmp_path / name)), b"content"))
        except UnreachableError as error:
            return error.code

    with ThreadPoolExecutor(6) as threads:
        results = list(threads.map(write, "ababab"))
    assert results in ([True, "wrong-store"] * 3, ["wrong-store", True] * 3)
    assert len(list(tmp_path.glob("*/owner-*"))) == 1


def test_a_moved_store_works_and_adopting_it_retires_the_old_copy(farm, cli, monkeypatch, tmp_path):
    job = finished_job(farm)
    shutil.copytree(tmp_path / "store", tmp_path / "new")
    monkeypatch.setenv("FARM_STORE_URL", str(tmp_path / "new"))
    assert cli("fetch", job.id, "-o", "out").status == 0
    assert cli("store", "adopt").status == 0
    assert cli("fetch", job.id, "-o", "again").status == 0
    with refused():
        Farm(store_url=str(tmp_path / "store")).gc()


def test_a_lost_store_is_replaced_only_by_force(farm, cli, tmp_path):
    lost = finished_job(farm)
    shutil.rmtree(tmp_path / "store")
    ran = cli("store", "adopt")
    assert (ran.status, "lacks 3 of" in ran.err, "--force" in ran.err) == (2, True, True)
    assert cli("store", "adopt", "--force", "--json").json["missing"] == 3
    assert cli("fetch", finished_job(Farm()).id, "-o", "out").status == 0
    assert cli("fetch", lost.id, "-o", "out", "--json").json["error"]["code"] == "damaged"


def test_a_store_that_is_newer_than_its_restored_database_is_cleaned_once_adopted(farm, cli, tmp_path):
    job, later = finished_job(farm), store_file(farm, bytes(500))
    farm.database.write(text(f"DELETE FROM blobs WHERE sha256 = '{later.sha256}'"))
    assert job.fetch("out")
    with refused("shared-store"):
        farm.gc()
    assert [cli("store", "adopt", *force).status for force in ((), ("--force",))] == [2, 0]
    assert (farm.gc().freed_bytes, bool(job.fetch("again"))) == (500, True)


def test_two_released_farms_go_on_sharing_a_store_until_each_has_its_own(farm, tmp_path):
    same = {"model": b"one model", "engine": b"one engine"}
    mine, theirs = finished_job(farm, **same), finished_job(neighbour(tmp_path, "other"), **same)
    shutil.copytree(tmp_path / "other", tmp_path / "store", dirs_exist_ok=True)
    for released in (farm, neighbour(tmp_path)):
        untie(released, tmp_path / "store")

    for upgraded, job in ((Farm(), mine), (neighbour(tmp_path), theirs)):
        assert upgraded.job(job.id).fetch(job.id)
        with refused("shared-store"):
            upgraded.gc(older_than=0)
        assert finished_job(upgraded).fetch("new")

    shutil.copytree(tmp_path / "store", tmp_path / "copy")
    apart = neighbour(tmp_path, "copy")
    with pytest.raises(InputError, match="another farm"):
        apart.adopt_store()
    for separated in (apart, farm):
        separated.adopt_store(force=True)
    assert farm.gc(older_than=0).kept_bytes == 0
    assert apart.gc().blobs == 4
    assert (apart.job(theirs.id).fetch("last") / "model.plan").read_bytes() == b"one engine"


def test_a_released_farm_does_not_take_a_foreign_store_with_the_same_model_and_engine(farm, tmp_path):
    same = {"model": b"one model", "engine": b"one engine"}
    job = finished_job(farm, **same)
    finished_job(other := neighbour(tmp_path, "other"), **same)
    untie(farm, tmp_path / "store")
    untie(other, tmp_path / "other")
    with refused():
        Farm(store_url=str(tmp_path / "other")).gc(older_than=0)
    with refused():
        store_file(Farm(home=tmp_path, database_url="sqlite:///new.db"), b"of a new farm")
    assert Farm().job(job.id).fetch("out")


@pytest.mark.parametrize("kind", DATABASES)
def test_a_released_home_adopts_its_own_store_and_not_an_empty_one(request, kind, tmp_path):
    postgres = request.getfixturevalue("postgres_server") if kind == "postgresql" else None
    home = Home.unpack("0.1.0", tmp_path, postgres)
    with home.entered(), refused():
        Farm(store_url="typo").job("built").fetch("out")
    home.json("fetch", "built", "-o", "out", "--onnx")
    assert digests_in(tmp_path / "out") == home.printed["files"]["built"]
    assert len(list((tmp_path / "home/store").glob("owner-*"))) == 1


@pytest.mark.servers
def test_a_bucket_is_tied_like_a_folder(s3_store, tmp_path):
    farm = Farm(store_url=(url := s3_store.replace("s3://farm", "s3://not-made-yet")))
    job = finished_job(farm)
    with refused():
        Farm(store_url=f"{url}x").gc()
    with refused():
        Farm(home=tmp_path / "other", store_url=url).gc()
    finished_job(Farm(home=tmp_path / "nested", store_url=f"{url}/nested"))
    farm.adopt_store()
    assert farm.gc().kept_bytes == 2100
    assert farm.gc(older_than=0).jobs == (job.id,)
    assert farm.gc().kept_bytes == 0
