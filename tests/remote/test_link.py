"""What lies between a client and its server: addresses, proxies, and other releases."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from farm import Farm, FarmError, InputError, UnreachableError
from farm.client.remote import link
from farm.records import protocol
from tests.support.history import finished_job
from tests.support.servers import reserve_port

# What release 0.1.0 sends with each answer.
RELEASED = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
}
LATER = {"Farm-Protocol": "1-2", "Farm-Release": "9.0"}


@contextmanager
def answering(*answers):
    """A server that gives each of these statuses, headers and bodies in turn, and then the last again."""
    left = list(answers)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, body = left.pop(0) if len(left) > 1 else left[0]
            self.send_response_only(status)
            for name, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield Farm(url=f"http://127.0.0.1:{server.server_port}", token="t")
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ((401, RELEASED, b""), "upgrade the server"),
        ((200, RELEASED, b"[]"), "upgrade the server"),
        ((426, {"Farm-Protocol": "2-3", "Farm-Release": "9.0"}, b""), "upgrade the client: trt-farm 9.0"),
        ((200, LATER, b'[{"name": 1}]'), "upgrade the client"),
        ((200, {}, b"<html>"), "not as a farm does"),
        ((301, {"Location": "/elsewhere"}, b""), "leads to /elsewhere"),
    ],
)
def test_a_server_that_cannot_serve_this_client_is_explained(answer, words):
    with answering(answer) as farm, pytest.raises(FarmError, match=words) as raised:
        farm.workers()
    assert raised.value.exit_status == 3


def test_a_later_server_that_shares_a_protocol_works_through_a_restart():
    later = b'[{"name": "s", "distinct": 1, "requests": 2, "created_at": 0, "a_new_field": 3}]'
    with answering((200, LATER, b"[]"), (502, {}, b""), (503, {}, b""), (200, LATER, later)) as farm:
        assert (farm.workers(), farm.shape_sets.list()[0].requests) == ([], 2)


def test_a_later_client_is_told_what_the_server_lacks(server):
    def said(spoken):
        return server.request(
            "alice", "GET", "/api/workers", {"Farm-Protocol": spoken, "Farm-Release": "9.0"}
        )

    assert said("1-2").status_code == 200
    assert (said("2-3").status_code, "upgrade the server" in said("2-3").text) == (426, True)
    assert "upgrade the client" in said("0-0").text
    for method, path in (("GET", "/a-new-route"), ("POST", "/jobs/j/a-new-action")):
        with pytest.raises(protocol.VersionError, match="upgrade the server"):
            link.Link(server.url, server.token("alice")).call(method, path)


def test_a_job_with_a_later_option_is_read_but_not_repeated(server, monkeypatch):
    job, call = server.client("alice").job(finished_job(server.farm).id), link.Link.call

    def with_later_option(self, method, path, *rest, **options):
        answer = call(self, method, path, *rest, **options)
        return answer | {"spec": answer["spec"] | {"calibration": 1}} if path.endswith("/asked") else answer

    monkeypatch.setattr(link.Link, "call", with_later_option)
    assert job.spec.target == "trt:sm75"
    with pytest.raises(InputError, match="upgrade the client"):
        job.repeat()


@pytest.mark.parametrize(
    ("url", "is_warned"),
    [
        ("http://farm.example.test:8080/", True),
        ("https://farm.example.test", False),
        ("http://localhost:1", False),
        ("http://[::1]:1", False),
    ],
)
def test_a_token_over_plain_http_is_warned_of_before_anything_is_sent(url, is_warned, capsys):
    link.Link(url, "secret"), link.Link(url, "secret")  # neither opens a connection
    said = capsys.readouterr().err
    assert (said.count("warning: FARM_TOKEN goes to"), "secret" in said) == (int(is_warned), False)


@pytest.mark.parametrize("url", ["localhost:8080", "ftp://localhost", "http://", "http://a:secret@localhost"])
def test_a_bad_address_is_refused(url):
    with pytest.raises(InputError, match="FARM_URL") as raised:
        Farm(url=url).jobs()
    assert "secret" not in str(raised.value)


def test_a_server_that_is_not_there_is_named(monkeypatch):
    monkeypatch.setattr(link, "_FIRST_CONTACT_SECONDS", 0)
    with (
        reserve_port() as port,
        pytest.raises(UnreachableError, match=r"cannot reach .*: Connection refused"),
    ):
        Farm(url=f"http://127.0.0.1:{port.getsockname()[1]}", token="t").jobs()
