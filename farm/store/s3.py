"""A store in an S3 bucket."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

import obstore
from obstore.exceptions import BaseError

from farm.errors import InputError, UnreachableError, on_os_error
from farm.records.spec import Blob
from farm.settings import redact
from farm.store.base import CHUNK_BYTES, OWNER_PREFIX, DamagedBlobError, Store, upload_chunks

_OPTIONS = {
    "AWS_ACCESS_KEY_ID": "access_key_id",
    "AWS_SECRET_ACCESS_KEY": "secret_access_key",
    "AWS_SESSION_TOKEN": "token",
    "AWS_DEFAULT_REGION": "region",
    "AWS_REGION": "region",
    "AWS_ENDPOINT": "endpoint",
    "AWS_ENDPOINT_URL": "endpoint",
    "AWS_ROLE_ARN": "role_arn",
    "AWS_WEB_IDENTITY_TOKEN_FILE": "web_identity_token_file",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI": "container_credentials_relative_uri",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI": "container_credentials_full_uri",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": "container_authorization_token_file",
    "AWS_METADATA_ENDPOINT": "metadata_endpoint",
}
# With none of these the client would probe the cloud's metadata address, and stall where there is none.
_CREDENTIALS = (
    {"AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"},
    {"AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"},
    {"AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"},
    {"AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"},
    {"AWS_METADATA_ENDPOINT"},
)
_IN_HEADERS = {"AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN", "AWS_DEFAULT_REGION", "AWS_REGION"}
_BUCKET = re.compile(r"s3://[\w.-]+(/[^?#@]*)?", re.ASCII)
_ENDPOINT = re.compile(r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?(/[\w./-]*)?", re.ASCII)
_SMALL_BYTES = 256 << 10
_QUICK_SECONDS = 5  # for a request that carries next to nothing
_PATIENT_SECONDS = 120  # the wait for an answer includes the time to send the parts
_TRANSFER_SECONDS = 12 * 3600
# object_store counts `retry_timeout` from a request's first try, and tries no more once it has passed
# (RetryContext::exhausted, in src/client/retry.rs). So a quick request that hangs is not repeated, and only
# the count limits the retries of a transfer, which may break at any time.
_QUICK_RETRIES = {"max_retries": 2, "retry_timeout": timedelta(seconds=3)}
_PATIENT_RETRIES = {"max_retries": 3, "retry_timeout": timedelta(seconds=_TRANSFER_SECONDS)}
# S3 answers a request to the wrong region with a redirect that has no Location
# (RequestError::BareRedirect, in the same file), or with one of these codes.
_WRONG_REGION = re.compile(
    r"redirect without LOCATION|<Code>(AuthorizationHeaderMalformed|IllegalLocationConstraintException)<"
)
_PART_BYTES = 8 << 20
_MOST_PARTS = 9000  # S3 allows 10,000


class S3Store(Store):
    def __init__(self, url: str, variables: Mapping[str, str]) -> None:
        if not any(names <= variables.keys() for names in _CREDENTIALS):
            raise InputError(
                "FARM_STORE_URL names an S3 bucket, and there are no credentials for it",
                "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY; docs/deployment.md has the other ways",
            )
        config: Any = {option: variables[name] for name, option in _OPTIONS.items() if name in variables}
        for name in _IN_HEADERS & variables.keys():  # the client panics on these
            if not re.fullmatch(r"[!-~]+", variables[name]):
                raise InputError(f"{name} has a space or an odd character in it", "copy its value again")
        endpoint = config.get("endpoint")
        if endpoint and not _ENDPOINT.fullmatch(endpoint):
            raise InputError(
                "AWS_ENDPOINT_URL is not a server's address", "write https://HOST or http://HOST:PORT"
            )
        if not _BUCKET.fullmatch(url):
            raise InputError(
                "FARM_STORE_URL does not name a bucket",
                "write s3://BUCKET/PREFIX; the server and the keys go in AWS_ variables",
            )
        self._url = url
        self._config = config
        self._client: Any = {
            "allow_http": (endpoint or "").startswith("http://"),
            "connect_timeout": timedelta(seconds=2),
            "timeout": timedelta(seconds=_TRANSFER_SECONDS),
        }
        if bundle := variables.get("AWS_CA_BUNDLE"):
            self._client["root_certificate"] = _read_bundle(bundle)
        self._name = url + (f" at {endpoint}" if endpoint else "")
        self._bucket = self._open(_QUICK_SECONDS, _QUICK_RETRIES)

    def __str__(self) -> str:
        return self._name

    def put(self, source: Path, blob: Blob, *, may_move: bool = False) -> None:
        self.put_arriving(source, upload_chunks(source, blob), blob)

    def put_arriving(self, source: Path, chunks: Iterator[bytes], blob: Blob) -> None:
        with self._plain_errors():
            bucket = self._bucket_for(blob)
            if blob.bytes <= _PART_BYTES:
                obstore.put(bucket, blob.sha256, b"".join(chunks), use_multipart=False)
            else:
                part = max(_PART_BYTES, blob.bytes // _MOST_PARTS)
                obstore.put(bucket, blob.sha256, chunks, chunk_size=part, max_concurrency=4)

    def stamp(self, blob: Blob) -> str | None:
        with self._plain_errors():
            try:
                found = obstore.head(self._bucket, blob.sha256)
            except FileNotFoundError:
                return None
        return f"{found['size']}-{found['e_tag']}"

    def delete(self, blob: Blob) -> None:
        with self._plain_errors():
            obstore.delete(self._bucket, blob.sha256)

    def has_owner(self, owner: str) -> bool:
        with self._plain_errors():
            try:
                obstore.head(self._bucket, f"{OWNER_PREFIX}{owner}")
            except FileNotFoundError:
                return False
        return True

    def add_owner(self, owner: str) -> None:
        with self._plain_errors():
            obstore.put(self._bucket, f"{OWNER_PREFIX}{owner}", b"", use_multipart=False)

    def remove_owner(self, owner: str) -> None:
        with self._plain_errors():
            obstore.delete(self._bucket, f"{OWNER_PREFIX}{owner}")

    def _files(self) -> dict[str, int]:
        with self._plain_errors():
            try:
                listed = obstore.list_with_delimiter(self._bucket)  # a deeper prefix is another store
            except BaseError as error:
                if "<Code>NoSuchBucket</Code>" in str(error):  # some servers make it on the first write
                    return {}
                raise
        return {found["path"].rpartition("/")[2]: found["size"] for found in listed["objects"]}

    def unchecked(self, blob: Blob, start: int = 0) -> Iterator[bytes]:
        part: Any = {"range": {"offset": start}} if start else {}
        with self._plain_errors():
            try:
                response = obstore.get(self._bucket_for(blob), blob.sha256, options=part)
            except FileNotFoundError:
                raise DamagedBlobError(blob, f"is missing from {self}") from None
            yield from map(bytes, response.stream(min_chunk_size=CHUNK_BYTES))

    def _bucket_for(self, blob: Blob) -> Any:
        if blob.bytes <= _SMALL_BYTES:
            return self._bucket
        self.stamp(blob)  # a server that hangs is found out in seconds
        return self._patient_bucket

    @cached_property
    def _patient_bucket(self) -> Any:
        return self._open(_PATIENT_SECONDS, _PATIENT_RETRIES)

    def _open(self, read_seconds: float, retries: Any) -> Any:
        with self._plain_errors():
            return obstore.store.S3Store.from_url(
                self._url,
                config=self._config,
                client_options=self._client | {"read_timeout": timedelta(seconds=read_seconds)},
                retry_config=retries,
            )

    @contextmanager
    def _plain_errors(self) -> Iterator[None]:
        try:
            yield
        except (BaseError, FileNotFoundError) as error:
            # A server's reply can quote the request, keys and all; its code says enough.
            code = re.search(r"<Code>(\w+)</Code>", str(error))
            cause = code[1] if code else redact(str(error).partition("\n")[0].partition("<")[0])
            raise UnreachableError(
                f"cannot use the store {self}: {cause}", self._hint_for(str(error)), code="store"
            ) from None

    def _hint_for(self, reply: str) -> str:
        asked = self._config.get("region", "us-east-1")  # the client's default
        if _WRONG_REGION.search(reply):
            named = re.search(r"<Region>([\w-]+)</Region>", reply)
            wanted = named[1] if named else "the bucket's region"
            return f"the bucket is not in {asked}: set AWS_REGION to {wanted}"
        if re.search(r"performing HEAD .*: 400 ", reply):  # the answer to a HEAD has no body to say why
            return f"set AWS_REGION if the bucket is not in {asked}, and check that the keys have not expired"
        return "check that the server runs, the bucket exists, and AWS_ENDPOINT_URL and the keys are right"


def _read_bundle(path: str) -> bytes:
    with on_os_error(f"cannot read {path}", "correct AWS_CA_BUNDLE"):
        return Path(path).read_bytes()
