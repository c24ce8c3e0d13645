"""What the S3 store makes of replies that a healthy server never gives."""

import hashlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from farm.errors import InputError, UnreachableError
from farm.records.spec import Blob
from farm.store.s3 import S3Store

DATA = bytes(range(256)) * 2048
BLOB = Blob(sha256=hashlib.sha256(DATA).hexdigest(), bytes=len(DATA))
KEYS = {"AWS_ACCESS_KEY_ID": "farm", "AWS_SECRET_ACCESS_KEY": "secret", "AWS_REGION": "us-east-1"}
LATE_SECONDS = 3.2  # later than a quick request is tried again


@contextmanager
def store_with(answer):
    class Handler(BaseHTTPRequestHandler):
        def handle_any(self):
            self.body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            answer(self)

        def reply(self, status, body=b"", **headers):
            self.send_response(status)
            for name, value in ({"ETag": '"1"', "Content_Length": len(body)} | headers).items():
                self.send_header(name.replace("_", "-"), str(value))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_GET = do_HEAD = do_PUT = do_DELETE = handle_any

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield S3Store("s3://farm", KEYS | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}"})
        finally:
            server.shutdown()


def test_a_transfer_that_breaks_late_is_tried_again(tmp_path):
    uploads = []

    def answer(request):
        if request.command == "HEAD":
            request.reply(200, DATA)
        elif request.command == "PUT":
            uploads.append(request.body)
            time.sleep(LATE_SECONDS if len(uploads) == 1 else 0)
            request.reply(503 if len(uploads) == 1 else 200)
        elif wanted := request.headers["Range"]:
            start = int(wanted.removeprefix("bytes=").partition("-")[0])
            request.reply(206, DATA[start:], Content_Range=f"bytes {start}-{len(DATA) - 1}/{len(DATA)}")
        else:
            request.reply(200, DATA[:1000], Content_Length=len(DATA))
            time.sleep(LATE_SECONDS)

    (tmp_path / "blob").write_bytes(DATA)
    with store_with(answer) as store, ThreadPoolExecutor() as pool:
        upload = pool.submit(store.put, tmp_path / "blob", BLOB)
        assert b"".join(store.unchecked(BLOB)) == DATA
        upload.result()
    assert uploads == [DATA, DATA]


@pytest.mark.parametrize(
    ("status", "reply", "hint"),
    [
        (301, "<Code>PermanentRedirect</Code>", "not in us-east-1: set AWS_REGION to the bucket's region"),
        (
            400,
            "<Code>AuthorizationHeaderMalformed</Code><Region>eu-west-1</Region>",
            "AWS_REGION to eu-west-1",
        ),
        (400, "<Code>IllegalLocationConstraintException</Code>", "set AWS_REGION to the bucket's region"),
    ],
)
def test_a_wrong_region_is_named(status, reply, hint):
    with store_with(lambda request: request.reply(status, f"<Error>{reply}</Error>".encode())) as store:
        with pytest.raises(UnreachableError, match=hint):
            store.try_out()
        with pytest.raises(UnreachableError, match="AWS_REGION"):
            store.stamp(BLOB)


@pytest.mark.parametrize("name", ["AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN", "AWS_REGION"])
def test_a_value_that_cannot_go_in_a_header_is_named_and_not_shown(name):
    with pytest.raises(InputError, match=name) as raised:
        S3Store("s3://farm", KEYS | {"AWS_ENDPOINT_URL": "http://127.0.0.1:1", name: "hunter2\r"})
    assert "hunter2" not in str(raised.value)
