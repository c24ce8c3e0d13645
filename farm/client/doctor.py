"""Check each part that the farm stands on."""

import shutil
from collections.abc import Callable, Iterator
from typing import Any, Literal

from farm.client.backend import Backend
from farm.client.direct import DirectBackend
from farm.client.remote import RemoteBackend
from farm.db import schema
from farm.errors import FarmError
from farm.frontends.catalog import TORCH
from farm.frontends.environments import environments
from farm.host import packages, self_test
from farm.host.machine import local_capabilities
from farm.records.base import Record
from farm.records.capabilities import Capabilities, Gpu
from farm.records.protocol import read_only_error
from farm.records.targets import FLAVOUR_NAMES, Flavour, Target
from farm.settings import redact
from farm.store import FolderStore, open_store
from farm.units import format_size

_LITTLE_ROOM_BYTES = 2 << 30

Status = Literal["ok", "note", "fault"]


class Finding(Record):
    part: str
    status: Status = "ok"
    detail: str
    mend: str | None = None  # how to fix it


def examine(backend: Backend) -> list[Finding]:
    checks: dict[str, Callable[[Any], Iterator[Finding]]] = {
        "tensorrt": _this_machine,
        "frontends": _frontends,
    }
    if backend.settings.url:
        checks["server"] = _server
    else:
        checks |= {"database": _database, "broker": _broker, "store": _store}
    findings: list[Finding] = []
    for part, check in checks.items():
        try:
            findings.extend(check(backend))
        except FarmError as error:
            fix = error.hint.removesuffix("; `farm doctor` checks all parts")
            findings.append(_problem(part, redact(error.message), fix, "fault"))
    return findings


def _problem(part: str, detail: str, fix: str, status: Status = "note") -> Finding:
    return Finding(part=part, status=status, detail=detail, mend=fix)


def _this_machine(backend: Backend) -> Iterator[Finding]:
    settings = backend.settings
    capabilities = local_capabilities(settings)
    # A fleet's client needs no TensorRT of its own.
    trouble: Status = "fault" if settings.is_embedded else "note"
    if not capabilities.toolchains:
        yield _problem("tensorrt", "not installed", "pip install tensorrt-rtx", trouble)
    for toolchain in capabilities.toolchains:
        name = f"{FLAVOUR_NAMES[toolchain.flavour]} {toolchain.version}"
        if toolchain.flavour == "rtx" and (fault := self_test.why_not("rtx", None)):
            fix = "pip install --force-reinstall tensorrt-rtx"
            yield _problem("tensorrt", f"{name} cannot build: {fault}", fix, trouble)
        else:
            yield Finding(part="tensorrt", detail=name)
    yield from _gpus(capabilities)
    if settings.target:
        Target.parse(settings.target)
    targets = ", ".join(map(str, capabilities.targets()))
    yield Finding(part="targets", detail=targets or "none on this machine")


def _gpus(capabilities: Capabilities) -> Iterator[Finding]:
    if not capabilities.gpus:
        detail = "none found: rtx engines are built here, but not run or checked"
        yield _problem("gpu", detail, "to check engines, use a machine with an NVIDIA GPU and driver")
    for gpu in capabilities.gpus:
        name = f"{gpu.name}, sm{gpu.capability}" + (f", {format_size(gpu.memory)}" if gpu.memory else "")
        faults = {t.flavour: found for t in capabilities.toolchains if (found := _gpu_fault(t.flavour, gpu))}
        for flavour, (fault, fix) in faults.items():
            yield _problem("gpu", f"{name}, does not load {FLAVOUR_NAMES[flavour]} engines: {fault}", fix)
        if not faults:
            yield Finding(part="gpu", detail=f"{name}: loads engines")


def _gpu_fault(flavour: Flavour, gpu: Gpu) -> tuple[str, str] | None:
    """Why this GPU does not load this flavour's engines, and what to do about it."""
    if old := packages.driver_fault(flavour, packages.driver_cuda()):
        return old.message, old.hint
    if not (fault := self_test.why_not(flavour, gpu)):
        return None
    use_trt = f"install the trt extra and use --target trt:sm{gpu.capability}"
    return fault, use_trt if flavour == "rtx" else "update the driver"


def _frontends(backend: Backend) -> Iterator[Finding]:
    for environment in environments(backend.settings.frontends_folder):
        frontend = environment.frontend
        if frontend is TORCH and (own := backend.settings.torch_python):
            yield Finding(part="frontends", detail=f"{frontend.name}: {own}, from FARM_TORCH_PYTHON")
            continue
        if environment.is_installed:
            yield Finding(part="frontends", detail=f"{frontend.name}: {frontend.version}")
        else:
            detail = f"{frontend.name}: not installed, and needed only for {frontend.takes}"
            yield _problem("frontends", detail, frontend.install_line)


def _server(backend: RemoteBackend) -> Iterator[Finding]:
    session = backend.session
    yield Finding(part="server", detail=f"{backend.link}, release {session.release}")
    if session.read_only:
        refusal = read_only_error(session.name)
        yield _problem("token", refusal.message, refusal.hint)
    else:
        yield Finding(part="token", detail=str(session.name))
    if session.machine:
        yield Finding(
            part="workers", detail=f"the server's own pool, which builds {session.machine.describe()}"
        )
    else:
        yield from _workers(backend)


def _database(backend: DirectBackend) -> Iterator[Finding]:
    yield Finding(part="database", detail=f"{backend.database}, schema {schema.REVISION}")
    if not backend.settings.is_embedded:
        yield from _workers(backend)


def _workers(backend: Backend) -> Iterator[Finding]:
    if live := backend.workers():
        targets = "; ".join(sorted({worker.offer.describe() for worker in live}))
        yield Finding(part="workers", detail=f"{len(live)} live, which build {targets}")
    else:
        yield _problem("workers", "none is running", "start one: farm worker")


def _broker(backend: Backend) -> Iterator[Finding]:
    if backend.settings.broker_url is None:
        yield Finding(part="broker", detail="none set: jobs run in a local pool")
        return
    from farm.dispatch.broker import Broker

    Broker(backend.settings).ping()
    yield Finding(part="broker", detail=redact(backend.settings.broker_url))


def _has_database(backend: DirectBackend) -> bool:
    try:
        return bool(backend.database)
    except FarmError:  # which its own check reports
        return False


def _store(backend: DirectBackend) -> Iterator[Finding]:
    store = open_store(backend.settings)
    if _has_database(backend):
        backend.archive.ownership.check()
    store.try_out()
    if not isinstance(store, FolderStore):
        yield Finding(part="store", detail=str(store))
        return
    free = shutil.disk_usage(store.folder).free
    detail = f"{store}, {format_size(free)} free"
    settings = backend.settings
    if free < _LITTLE_ROOM_BYTES:
        yield _problem("store", detail, "make room with `farm gc`")
    elif settings.broker_url and settings.store_url is None:
        fix = "workers on other machines need FARM_STORE_URL: an S3 bucket, or a folder that all share"
        yield _problem("store", detail, fix)
    else:
        yield Finding(part="store", detail=detail)
