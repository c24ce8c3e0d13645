"""A team's farm: real PostgreSQL, Redis, S3, worker and server, and clients that have two settings."""

import contextlib
import hashlib
import json
import os
import pty
import re
import shlex
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

from farm import Farm, InputError
from farm.db import tokens
from farm.host.digests import hash_file
from farm.models.source import locate_model
from tests.integration import conftest as integration
from tests.support.embedded import pool_processes
from tests.support.fleet import environment, finish, send, start_farm, until, write_layers
from tests.support.history import finished_job
from tests.support.install import find_program
from tests.support.remote import Relay, ServerProcess
from tests.support.servers import HOST, reserve_port
from tests.test_readme import blocks

pytestmark = [pytest.mark.team, pytest.mark.servers]
shared_fleet, worker, fleet, certificate = (
    integration.shared_fleet,
    integration.worker,
    integration.fleet,
    integration.certificate,
)
LARGE = 48 << 20


@pytest.fixture(scope="module")
def server(shared_fleet):
    with ServerProcess(shared_fleet.folder / "server", shared_fleet.variables) as server:
        yield server


@pytest.fixture
def settings(fleet, server, request):
    return {
        "FARM_URL": server.url,
        "FARM_TOKEN": tokens.create(
            fleet.farm.database, request.node.name[:60].replace("[", "-").rstrip("]")
        ),
    }


def run(settings, *arguments):
    done = finish(start_farm(Path.cwd(), settings, *arguments))
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def write_large(path):
    """Its weights are many and new, and its engine is quick to build."""
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 18]> g (int64[4] i) => (float[4] y) { y = Gather(w, i) }'
    )
    weights = np.random.default_rng().random(LARGE // 4, np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, path)
    return path


def test_the_readmes_submit_a_batch_and_a_fetch(settings, tmp_path):
    [command] = [block for block in blocks("README.md", "sh") if "hf://Xenova" in block]
    try:
        locate_model(re.search(r"hf://\S+", command)[0])
    except InputError as error:
        pytest.skip(error.message)
    first, second = (run(settings, *shlex.split(command)[1:]) for _ in range(2))
    assert ("uploading" in first.stderr, "uploading" in second.stderr, "from the cache" in second.stdout) == (
        True,
        False,
        True,
    )
    assert Path("out/model.plan").stat().st_size > 80_000_000

    write_layers(Path("a.onnx"), 1001), write_layers(Path("b.onnx"), 1002)
    Path("farm.yaml").write_text("matrix: {targets: [rtx, 'rtx:sm89']}\nmodels: [a.onnx, b.onnx]\n")
    jobs = json.loads(run(settings, "submit", "--file", "farm.yaml", "--json").stdout)
    run(settings, "fetch", jobs[0]["batch"], "-o", "engines")
    fetched = {hash_file(path).sha256 for path in Path("engines").glob("*/model.plan")}
    assert fetched == {job["artifacts"][0]["sha256"] for job in jobs}
    assert len(fetched) == 4
    assert "1 live" in run(settings, "doctor").stdout
    assert [path.name for path in Path("client").iterdir()] == ["files"]


def test_fifty_clients_at_once_get_their_own_results(fleet, server):
    """Five share each model, and two each token."""
    models = [write_layers(Path(f"m{n}.onnx"), 2000 + n, width=256) for n in range(10)]
    secrets = [tokens.create(fleet.farm.database, f"person-{n}") for n in range(25)]

    def client(n):
        farm = Farm(url=server.url, token=secrets[n % 25], home=f"home-{n}")
        job = farm.submit(models[n % 10], name=f"crowd-{n}", target="rtx").wait()
        farm.shape_sets.add("crowd", [{"shapes": {"x": [n % 3]}}])
        return job.report, job.fetch(f"out-{n}")

    with ThreadPoolExecutor(50) as threads:
        results = list(threads.map(client, range(50)))

    for n, (report, folder) in enumerate(results):
        assert (report.state, report.name, report.submitter) == (
            "succeeded",
            f"crowd-{n}",
            f"person-{n % 25}",
        )
        assert (
            json.loads((folder / "manifest.json").read_text())["model_sha256"]
            == hash_file(models[n % 10]).sha256
        )
        assert hash_file(folder / "model.plan").sha256 == report.artifacts[0].sha256
    assert (
        len(fleet.farm.jobs(name="crowd-*", limit=99)),
        sum(not report.cached for report, _ in results),
    ) == (50, 10)
    assert sum(seen.count for seen in fleet.farm.shape_sets.read("crowd")) == 50


@pytest.mark.parametrize("killed", ["client", "server"])
def test_killing_either_side_half_way_loses_nothing(fleet, server, settings, killed):
    model = write_large(Path(f"{killed}.onnx"))

    def interrupted(relay, *arguments):
        relay.stall_after(LARGE // 2)
        client = start_farm(Path.cwd(), settings | {"FARM_URL": relay.url}, *arguments)
        until(lambda: relay.is_stalled)
        (client if killed == "client" else server).kill()
        relay.resume()
        if killed == "server":
            server.start()
            assert finish(client).returncode == 0
        else:
            finish(client)
            assert "came before" in run(settings | {"FARM_URL": relay.url}, *arguments).stderr
        assert LARGE < relay.carried < 1.25 * LARGE

    with Relay(server.port) as relay:
        interrupted(relay, "submit", model, "--target", "rtx", "--verify", "off")
        [report] = fleet.farm.jobs(name=killed)
        interrupted(relay, "fetch", killed, "-o", "out")
        assert hash_file(Path("out/model.plan")).sha256 == report.artifacts[0].sha256
        assert sorted(path.name for path in Path("out").iterdir()) == ["manifest.json", "model.plan"]

        relay.stall_after(LARGE)
        run(
            settings | {"FARM_URL": relay.url},
            "submit",
            model,
            "--target",
            "rtx",
            "--verify",
            "off",
            "-o",
            "out",
        )
        assert relay.carried < 30_000


def test_a_terminal_shows_a_bar_for_each_transfer(settings):
    ours, theirs = pty.openpty()
    command = [
        sys.executable,
        "-m",
        "farm",
        "submit",
        write_large(Path("[red].onnx")),
        "--verify",
        "off",
        "-o",
        "out",
    ]
    variables = environment(settings | {"FARM_HOME": "client", "TERM": "xterm", "COLUMNS": "120"})
    with subprocess.Popen(command, env=variables, stdout=theirs, stderr=theirs) as client:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:  # noqa: PTH123
            while piece := terminal.read(65536):
                shown += piece
    assert client.returncode == 0, shown
    assert all(words in shown.decode() for words in ("uploading [red].onnx", "downloading model.plan", "━"))


def test_through_a_stock_tls_proxy(fleet, server, settings, certificate, tmp_path):
    if not (caddy := find_program("caddy")):
        pytest.skip("needs caddy: micromamba create -y -p .tools/caddy -c conda-forge caddy")
    engine = os.urandom(9 << 20)
    job = finished_job(fleet.farm, engine=engine)
    with reserve_port() as holder:
        port = holder.getsockname()[1]
    Path("Caddyfile").write_text(
        f"{{\nadmin off\nauto_https off\n}}\nhttps://:{port} {{\nbind {HOST}\n"
        f"tls {certificate[0]} {certificate[1]}\nreverse_proxy {HOST}:{server.port}\n}}\n"
    )

    def is_listening():
        with socket.socket() as probe:
            return not probe.connect_ex((HOST, port))

    with subprocess.Popen([caddy, "run"], env={"HOME": str(tmp_path)}, stderr=subprocess.DEVNULL) as proxy:
        try:
            until(is_listening)
            settings |= {"FARM_URL": f"https://{HOST}:{port}"}
            assert "SSL_CERT_FILE" in finish(start_farm(tmp_path, settings, "jobs")).stderr
            settings |= {"SSL_CERT_FILE": str(certificate[0])}
            run(settings, "submit", write_large(Path("tls.onnx")), "--verify", "off", "--name", "a/b")
            run(settings, "fetch", job.id, "-o", "out")
        finally:
            proxy.terminate()
    assert hash_file(Path("out/model.plan")).sha256 == hashlib.sha256(engine).hexdigest()


def test_a_job_whose_local_pool_was_killed_waits_until_a_client_asks(tmp_path):
    farm, variables = Farm(home=tmp_path / "server/home"), {"FARM_LEASE_SECONDS": "2"}
    writer, reader = (
        tokens.create(farm.database, "writer"),
        tokens.create(farm.database, "reader", read_only=True),
    )
    with ServerProcess(tmp_path / "server", variables) as server:
        job = Farm(url=server.url, token=writer).submit(
            write_layers(Path("m.onnx"), 1, 512, 24), target="rtx"
        )
        watched = Farm(url=server.url, token=reader).job(job.id)
        until(lambda: watched.state == "running")
        send(signal.SIGKILL, *pool_processes(farm))

        assert "`farm wait` starts" in until(lambda: watched.report.waiting)
        assert (watched.state, pool_processes(farm)) == ("queued", [])
        assert (job.wait().state, job.report.attempts) == ("succeeded", 2)
