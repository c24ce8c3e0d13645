"""What the server checks of an order. A client's own checks count for nothing here."""

import re
from pathlib import PurePosixPath
from typing import Annotated, Any

from fastapi import Depends, Request
from pydantic import ValidationError

from farm import __version__
from farm.errors import InputError
from farm.models.repository import PREPROCESSOR_FILE
from farm.records import protocol
from farm.records.orders import Order, blobs_in
from farm.records.request import Request as Options
from farm.records.spec import BuildSpec
from farm.records.targets import Target
from farm.shapes.strategies import MAX_PROFILES
from farm.web.limits import MOST_FILES_A_JOB
from farm.web.reader import TheReader
from farm.web.uploads import check_size

_HINT = "submit with the `farm` command, which makes its orders right"


class SentOrder(Order, protocol.Body):
    pass


async def _sent(request: Request) -> Any:
    try:
        return await request.json()
    except (ValueError, RecursionError):  # the order's own validation says so
        return None


def _checked(order: SentOrder, sent: Annotated[Any, Depends(_sent)], reader: TheReader) -> Order:
    _refuse_unknown_fields(sent)
    spec = order.spec
    _check_files(spec, reader.backend.settings.max_upload)
    _check_options(spec)
    if any(seen.count < 1 for seen in (*spec.shapes.observations, *order.left_out)):
        raise InputError("a shape's count is below 1", _HINT)
    return order


def _refuse_unknown_fields(sent: Any) -> None:
    """A record ignores a field that it lacks, and the job would then silently lack that option."""
    try:
        Order.model_validate(sent, extra="forbid")
    except ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"]))
        raise protocol.server_is_older_error(
            f"the server, of release {__version__}, does not know the option {field:.200}"
        ) from None


def _check_files(spec: BuildSpec, most_bytes: int) -> None:
    files = list(blobs_in(spec))
    if len(files) > MOST_FILES_A_JOB:
        raise InputError(
            f"the job has {len(files):,} files, and the server takes {MOST_FILES_A_JOB:,}",
            "save the model's weights in one file",
            code="too-large",
        )
    for path, blob in files:
        if not re.fullmatch("[0-9a-f]{64}", blob.sha256) or blob.bytes < 0:
            raise InputError(
                f"{blob.sha256!r:.80} of {blob.bytes} bytes is not a file's digest and size", _HINT
            )
        check_size(path or "a sample", blob.bytes, most_bytes)
        if path is not None and not _is_inside(path):
            raise InputError(f"the file {path!r:.200} does not lie inside the model's folder", _HINT)
    if spec.model.entry not in spec.model.files:
        raise InputError(f"the model's files lack its own, {spec.model.entry!r:.200}", _HINT)
    # Any other file goes beside the engine, where it must not take the place of what a worker made.
    for path, _ in blobs_in(spec.model_copy(update={"model": None})):
        if path is not None and not PREPROCESSOR_FILE.fullmatch(path):
            raise InputError(
                f"{path!r:.200} is not known as a preprocessor's file, and no other may lie beside an engine",
                "if the client is of a later release, ask the farm's operator to upgrade the server",
            )


def _is_inside(path: str) -> bool:
    parsed = PurePosixPath(path)
    is_plain = 0 < len(path) < 1000 and not re.search("[\0\ud800-\udfff]", path)
    return is_plain and bool(parsed.parts) and not parsed.is_absolute() and ".." not in parsed.parts


def _check_options(spec: BuildSpec) -> None:
    target = Target.parse(spec.target)
    if str(target) != spec.target:  # it names a queue
        raise InputError(f"the target {spec.target!r:.80} is written {target}", _HINT)
    builder, verify, shapes = spec.builder.model_dump(), spec.verify, spec.shapes
    builder["workspace"] = builder.pop("workspace_bytes")
    tolerances = {"rtol": verify.rtol, "atol": verify.atol}
    Options.of({"model": spec.model.entry, **builder, **tolerances}).builder_options(target)
    if not 0 < max(len(shapes.profiles), shapes.max_profiles, shapes.max_padded_profiles) <= MAX_PROFILES:
        raise InputError(f"an engine has at most {MAX_PROFILES} profiles", "ask for fewer")


CheckedOrder = Annotated[Order, Depends(_checked)]
