"""A large model up and its engine down through `farm serve`, against a plain HTTP copy.

    python -m benchmarks.transfers [--gigabytes 3] [--fleet] [--gigabits 1] [--rounds 3]

The plain copy is curl with Python's http.server, which uses sendfile and checks nothing. The farm's time
is that of the whole command. Nothing is built: a file of the model's size is recorded as its engine.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest import mock

import onnx

from farm import Farm
from farm.client.direct import DirectBackend
from farm.db import claims, tokens
from farm.host import locks
from farm.host.digests import hash_file
from farm.records.results import Artifact, BuildResult
from tests.support.fleet import environment, start_farm
from tests.support.remote import Relay, ServerProcess
from tests.support.servers import S3, Postgres, Redis

PLAIN_SERVER = """
import http.server, os
class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def do_PUT(self):
        left, buffer = int(self.headers["Content-Length"]), memoryview(bytearray(1 << 20))
        with open("copy", "wb", buffering=0) as file:
            while left:
                left -= file.write(buffer[: self.rfile.readinto(buffer[:left])])
        self.answer(0)
    def do_GET(self):
        self.answer(os.path.getsize("copy"))
        self.connection.sendfile(open("copy", "rb"))
    def answer(self, size):
        self.send_response_only(200), self.send_header("Content-Length", size), self.end_headers()
server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
print(server.server_port, flush=True)
server.serve_forever()
"""


def write_noise(path: Path, size: int) -> Path:
    piece = os.urandom(1_000_000)
    with path.open("wb") as file:
        file.writelines(piece for _ in range(size // len(piece)))
    return path


def write_model(folder: Path, size: int) -> Path:
    graph = "g (int64[4] i) => (float[4, 1000] y) { y = Gather(w, i) }"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> {graph}')
    weight = model.graph.initializer.add(
        name="w", data_type=onnx.TensorProto.FLOAT, dims=[size // 4000, 1000]
    )
    weight.data_location = onnx.TensorProto.EXTERNAL
    weight.external_data.add(key="location", value=write_noise(folder / "weights.bin", size).name)
    (folder / "large.onnx").write_bytes(model.SerializeToString())
    return folder / "large.onnx"


def peak_megabytes(pid: int) -> float:
    with suppress(OSError, TypeError):
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 / 1e6
    return 0


def timed(start) -> tuple[float, float]:
    """Seconds and peak megabytes. What earlier steps wrote goes to the disk first."""
    os.sync()
    started, peak = time.perf_counter(), 0.0
    process = start()
    while process.poll() is None:
        peak = max(peak, peak_megabytes(process.pid))
        time.sleep(0.01)
    seconds = time.perf_counter() - started
    assert process.returncode == 0, process.communicate()
    return seconds, peak


def record_engine(backend: DirectBackend, job_id: str, file: Path) -> None:
    engine = Artifact.of("engine", "model.plan", hash_file(file))
    backend.archive.keep({file: engine}, may_move=True)
    outcome = claims.Outcome(BuildResult(), artifacts=[engine])
    claims.finish(
        backend.database, claims.claim(backend.database, job_id, "w", 60), outcome, claims.Progress()
    )


def one_round(folder: Path, size: int, farm: Farm, settings: dict[str, str], plain: str) -> dict[str, tuple]:
    def command(*arguments: object) -> tuple[float, float]:
        return timed(lambda: start_farm(folder, settings, *arguments))

    def curl(*arguments: object) -> tuple[float, float]:
        return timed(
            lambda: subprocess.Popen(["curl", "-sSf", "--noproxy", "*", *arguments, f"{plain}/copy"])
        )

    model = write_model(folder, size)
    found = {"plain up": curl("-T", folder / "weights.bin"), "plain down": curl("-o", folder / "plain")}
    for name in ("copy", "plain"):
        (folder / name).unlink()
    found["farm up"] = command("submit", model, "--target", "rtx", "--detach")
    backend = DirectBackend(farm.settings)
    record_engine(backend, backend.find_job("large"), write_noise(folder / "weights.bin", size))
    found["farm down"] = command("fetch", "large", "-o", "out")
    shutil.rmtree(folder / "out")
    farm.gc(older_than=0)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=3)
    parser.add_argument(
        "--fleet", action="store_true", help="PostgreSQL, Redis and S3; SQLite and a folder by default"
    )
    parser.add_argument("--gigabits", type=float, help="the speed of the link; loopback's own by default")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with ExitStack() as stack:
        folder, variables = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
        if arguments.fleet:
            postgres, redis, s3 = (stack.enter_context(kind()) for kind in (Postgres, Redis, S3))
            variables = {
                "FARM_DATABASE_URL": postgres.new_database(),
                "FARM_BROKER_URL": redis.url,
            } | s3.new_store()
        with mock.patch.dict(os.environ, environment(variables), clear=True):
            farm = Farm(home=folder / "server/home")
        secret = tokens.create(farm.database, "benchmark")
        if not arguments.fleet:  # so that no local pool starts
            pool = DirectBackend(farm.settings).dispatcher.log.with_suffix(".lock")
            pool.parent.mkdir()
            stack.enter_context(locks.lock(pool))
        server = stack.enter_context(ServerProcess(folder / "server", variables))
        plain = subprocess.Popen([sys.executable, "-c", PLAIN_SERVER], cwd=folder, stdout=subprocess.PIPE)
        stack.callback(plain.kill)
        ports = (server.port, int(plain.stdout.readline()))
        urls = [f"http://127.0.0.1:{port}" for port in ports]
        if arguments.gigabits:
            urls = [stack.enter_context(Relay(port, arguments.gigabits * 125e6)).url for port in ports]
        settings, size = {"FARM_URL": urls[0], "FARM_TOKEN": secret}, int(arguments.gigabytes * 1000) * 10**6
        rounds = []
        for _ in range(arguments.rounds):
            rounds.append(one_round(folder, size, farm, settings, urls[1]))
            print(
                json.dumps({name: round(seconds, 2) for name, (seconds, _) in rounds[-1].items()}), flush=True
            )
        for way in ("up", "down"):
            base, own = (statistics.median(r[f"{who} {way}"][0] for r in rounds) for who in ("plain", "farm"))
            peak = max(found[f"farm {way}"][1] for found in rounds)
            print(f"{way}: plain {base:.1f} s, farm {own:.1f} s, {own / base:.2f}x; client {peak:.0f} MB")
        print(f"server {peak_megabytes(server.process.pid):.0f} MB")


if __name__ == "__main__":
    main()
