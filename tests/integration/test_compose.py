"""docker-compose.yml, the Dockerfile and `farm init-env`. No image is built or run."""

import contextlib
import hashlib
import json
import os
import re
import shlex
import socket
import subprocess
import tomllib
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import typer.main

from farm.cli.app import make_app
from farm.cli.env import init_env
from farm.errors import InputError, UnreachableError
from farm.records.request import DEFAULT_TIMEOUT_SECONDS
from farm.records.spec import Blob
from farm.settings import Settings
from farm.store import open_store
from farm.store.s3 import S3Store
from farm.workers.service.admission import _SHARED_GPU_LOCKS
from tests.support.install import require_program
from tests.support.servers import HOST, Server

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "workers" / "Dockerfile").read_text()
VARIABLES = {f"FARM_{field.upper()}" for field in Settings.model_fields} - {"FARM_AWS"}


def compose_config(env_file, profile="gpu"):
    files = ["-f", ROOT / "docker-compose.yml", "--env-file", env_file]
    command = [require_program("docker-compose"), *files, "--profile", profile, "config", "--format", "json"]
    return subprocess.run(command, env={}, capture_output=True, text=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with contextlib.chdir(folder := tmp_path_factory.mktemp("stack")):
        init_env()
    return folder


@pytest.fixture(scope="module")
def services(folder):
    done = compose_config(folder / ".env")
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


def parse(arguments):
    """Raises unless the command and its options exist."""
    command = typer.main.get_command(make_app(arguments[0]))
    while hasattr(command, "commands"):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    return command.make_context("farm", arguments).params


def test_init_env_writes_fresh_private_passwords_and_never_overwrites(folder, monkeypatch, capsys):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "another")
    init_env()
    written = Path(".env").read_text()
    with pytest.raises(InputError, match="exists already"):
        init_env()

    assert Path(".env").read_text() == written
    assert Path(".env").stat().st_mode & 0o777 == 0o600
    passwords = re.findall(r"(?:PASSWORD|TOKEN)=(\w{32,})", written + (folder / ".env").read_text())
    assert len(set(passwords)) == 8
    output = capsys.readouterr()
    assert "unset AWS_ACCESS_KEY_ID" in output.err
    assert not any(password in output.out for password in passwords)


def test_there_is_no_default_password(folder):
    lines = (folder / ".env").read_text().splitlines()
    for secret in [line for line in lines if re.match(r"\w+(PASSWORD|TOKEN)=", line)]:
        Path("partial.env").write_text("\n".join(line for line in lines if line != secret))
        done = compose_config(Path("partial.env").absolute())
        assert done.returncode and "run farm init-env" in done.stderr


def test_the_host_and_the_containers_reach_the_same_servers(folder, services, monkeypatch):
    monkeypatch.chdir(folder)
    host = Settings.load()
    for name, value in services["worker"]["environment"].items():
        monkeypatch.setenv(name, value)
    inside = Settings.load()

    for name, url_of in {
        "postgres": lambda settings: settings.database_url,
        "redis": lambda settings: settings.broker_url,
        "s3-relay": lambda settings: settings.aws["AWS_ENDPOINT_URL"],
    }.items():
        [port] = services[name]["ports"]
        published, private = f"{port['host_ip']}:{port['published']}", f"{name}:{port['target']}"
        assert url_of(host).replace(published, private) == url_of(inside) != url_of(host)
    assert urlsplit(host.database_url).password == services["postgres"]["environment"]["POSTGRES_PASSWORD"]
    assert urlsplit(host.broker_url).password == services["redis"]["environment"]["REDISCLI_AUTH"]
    assert services["s3"]["environment"].items() <= host.aws.items() & inside.aws.items()
    assert str(open_store(host)).split()[0] == inside.store_url
    assert host.serve_token == services["dashboard"]["environment"]["FARM_SERVE_TOKEN"]


def test_the_stack_is_private_watched_and_patient(services):
    assert {port["host_ip"] for s in services.values() for port in s.get("ports", ())} == {"127.0.0.1"}
    assert [name for name, service in services.items() if "healthcheck" not in service] == ["migrate"]
    assert [name for name, service in services.items() if "profiles" in service] == ["gpu-worker"]
    for name in ("worker", "gpu-worker"):
        assert services[name]["stop_grace_period"] == f"{DEFAULT_TIMEOUT_SECONDS // 3600}h0m0s"
        assert services[name]["depends_on"]["migrate"]["condition"] == "service_completed_successfully"
        assert f"FARM_HOME={services[name]['volumes'][0]['target']}\n" in DOCKERFILE
    [device] = services["gpu-worker"]["deploy"]["resources"]["reservations"]["devices"]
    assert (device["driver"], device["capabilities"]) == ("nvidia", ["gpu"])
    assert re.findall(r"(?m)^USER (\S+)", DOCKERFILE) == ["10001"]


def test_the_commands_and_variables_of_the_compose_file_exist(services):
    lines = [s["command"] for s in services.values() if "build" in s]
    lines += [services[name]["healthcheck"]["test"][1:] for name in ("worker", "gpu-worker")]
    for program, *arguments in lines:
        assert program == "farm"
        parse(arguments)
    assert parse(services["dashboard"]["command"][1:])["port"] == services["dashboard"]["ports"][0]["target"]
    assert set(re.findall(r"\bFARM_\w+", (ROOT / "docker-compose.yml").read_text())) <= VARIABLES


def test_the_tls_profile_opens_only_the_proxy(folder):
    services = json.loads(compose_config(folder / ".env", "tls").stdout)["services"]
    is_open = [name for name, s in services.items() if any("host_ip" not in p for p in s.get("ports", ()))]
    assert is_open == ["proxy"]
    assert services["proxy"]["command"][-1] == f"dashboard:{services['dashboard']['ports'][0]['target']}"
    assert f"FARM_HOME={services['dashboard']['volumes'][0]['target']}\n" in DOCKERFILE


def test_containers_share_their_gpu_locks(services):
    mounts = {volume["target"]: volume["source"] for volume in services["gpu-worker"]["volumes"]}
    assert mounts[str(_SHARED_GPU_LOCKS)] == "gpu-locks"
    assert f"RUN install -d -m 1777 {_SHARED_GPU_LOCKS}\n" in DOCKERFILE


@pytest.mark.parametrize(("version", "pin"), [("", []), ("10.16.1", ["tensorrt==10.16.1.*"])])
def test_the_image_can_pin_tensorrt(version, pin):
    arguments = re.search(r"pip install -c \S+ (.*) \\\n", DOCKERFILE)[1]
    given = {"EXTRAS": "trt", "TENSORRT": version}
    printed = subprocess.check_output(["/bin/sh", "-c", f"printf '%s ' {arguments}"], env=given, text=True)
    assert printed.split() == ["/tmp/source[trt]", *pin]
    assert DOCKERFILE.index("\nARG TENSORRT=") < DOCKERFILE.index(arguments)


def test_the_commands_and_variables_of_the_dockerfile_exist():
    parse(json.loads(re.search(r"(?m)^CMD (.*)", DOCKERFILE)[1])[1:])
    for line in re.findall(r"(?:RUN|&&) farm ([^|&;\\\n]*)", DOCKERFILE):
        parse(shlex.split(line))
    assert set(re.findall(r"\bFARM_\w+", DOCKERFILE)) <= VARIABLES


def test_the_build_has_its_arguments_and_files_and_no_secret(services):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    for build in (service["build"] for service in services.values() if "build" in service):
        assert Path(build["context"], build["dockerfile"]).read_text() == DOCKERFILE
        assert set(build["args"]) <= set(re.findall(r"(?m)^ARG (\w+)", DOCKERFILE))
    assert services["gpu-worker"]["build"]["args"]["EXTRAS"] in project["project"]["optional-dependencies"]

    rules = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if not line.startswith("#")]
    linked = [path.resolve().name for path in (ROOT / "farm").iterdir() if path.is_symlink()]
    needed = ["farm", *linked, *project["project"]["license-files"]]
    needed += [project["project"]["readme"], "pyproject.toml", "constraints.txt"]
    assert rules[0] == "*"
    assert {rule[1:] for rule in rules if rule.startswith("!")} == set(needed)


def test_seaweedfs_is_given_flags_that_it_has(services):
    done = subprocess.run([require_program("weed"), "help", "server"], capture_output=True, text=True)
    known = re.findall(r"(?m)^  (-\S+)", done.stdout + done.stderr)

    assert {flag.partition("=")[0] for flag in services["s3"]["command"][1:]} <= set(known)


def test_seaweedfs_has_no_network_and_shares_only_its_sockets(services):
    store, relay = services["s3"], services["s3-relay"]
    [shared] = relay["volumes"]
    path = relay["command"][-1].removeprefix("UNIX-CONNECT:")

    assert (store["network_mode"], store.get("ports")) == ("none", None)
    assert f"-s3.localSocket={path}" in store["command"]
    assert shared in store["volumes"]
    assert Path(path).is_relative_to(shared["target"])


@pytest.mark.servers
def test_the_relay_carries_s3_and_its_keys(services, s3_server, tmp_path):
    class Relay(Server):
        program = "socat"

        def _command(self):
            *flags, listen, _ = services["s3-relay"]["command"]
            listen = listen.replace("8333", f"{self.port},bind={HOST}")
            return [self.path, *flags, listen, f"UNIX-CONNECT:{s3_server.folder / 's3.sock'}"]

        def _answers(self):
            with socket.socket() as probe:
                return not probe.connect_ex((HOST, self.port))

    (tmp_path / "blob").write_bytes(data := os.urandom(9 << 20))  # in two parts
    blob = Blob(sha256=hashlib.sha256(data).hexdigest(), bytes=len(data))
    with Relay() as relay:
        variables = s3_server.new_store() | {"AWS_ENDPOINT_URL": f"http://{HOST}:{relay.port}"}
        store = S3Store(variables["FARM_STORE_URL"], variables)
        store.put(tmp_path / "blob", blob)
        assert b"".join(store.unchecked(blob)) == data
        with pytest.raises(UnreachableError, match="SignatureDoesNotMatch"):
            S3Store("s3://farm", variables | {"AWS_SECRET_ACCESS_KEY": "wrong"}).try_out()


def test_the_manual_has_every_setting():
    assert set(re.findall(r"\bFARM_\w+", (ROOT / "docs" / "deployment.md").read_text())) == VARIABLES
