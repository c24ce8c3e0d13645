"""Open an engine that `farm fetch` wrote, or say which submit line makes one that would load."""

import logging
import platform
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from farm.errors import InputError
from farm.host import tensorrt_api
from farm.records.command import submit_line
from farm.records.manifest import ENGINE_FILE, MANIFEST_FILE, RUNTIME_CACHE_FILE, Manifest
from farm.records.targets import RTX_CAPABILITIES, Target, architecture_of, card_of
from farm.runtime.bundle_files import open_bundle
from farm.runtime.driver import require_driver
from farm.runtime.errors import CannotLoadError, NoGpuError

if TYPE_CHECKING:
    from farm.runtime.bundle import Bundle
    from farm.runtime.cuda import Gpu
    from farm.runtime.runner import Runner

_FETCH_AGAIN = "get the engine again with `farm fetch JOB -o DIR`"


def locate(path: Path) -> tuple[Path, Manifest]:
    """The engine's file (a bundle's folder) and its manifest, from the folder or from either file."""
    if not path.exists():
        raise InputError(f"{path} does not exist", "pass the folder that `farm fetch JOB -o DIR` wrote")
    folder = path if path.is_dir() else path.parent
    plan = folder / ENGINE_FILE if path.is_dir() or path.name == MANIFEST_FILE else path
    manifest = Manifest.read(folder / MANIFEST_FILE)
    if manifest.partition:
        return folder, manifest
    if not plan.is_file():
        raise InputError(f"{plan} does not exist", _FETCH_AGAIN)
    size = plan.stat().st_size
    if not size or any(item.kind == "engine" and item.bytes != size for item in manifest.artifacts):
        raise InputError(
            f"{plan} is not the engine that its manifest describes: it has {size:,} bytes",
            _FETCH_AGAIN,
            code="damaged-engine",
        )
    return plan, manifest


def open_runner(
    plan: Path,
    manifest: Manifest,
    device: int | Literal["cpu"],
    plugins: Sequence[Path],
    specialization: tensorrt_api.Specialization = "LAZY",
) -> "Runner | Bundle":
    if device == "cpu":
        if not manifest.partition:
            raise NoGpuError(f"{plan} is an engine, and only a bundle runs on the CPU", "load it on a GPU")
        return open_bundle(plan, manifest, None)
    open_plan = partial(_open_plan, device=device, plugins=plugins, specialization=specialization)
    return open_bundle(plan, manifest, open_plan) if manifest.partition else open_plan(plan, manifest)


def _open_plan(
    plan: Path,
    manifest: Manifest,
    device: int,
    plugins: Sequence[Path],
    specialization: tensorrt_api.Specialization,
) -> "Runner":
    built_with = manifest.toolchain
    tensorrt = tensorrt_api.load(built_with.flavour)
    version = tensorrt.version
    if version != built_with.version and not manifest.builder.version_compatible:
        gpu = None
        if Target.parse(manifest.target).capability:  # else it is portable, and may stay so
            with suppress(NoGpuError):
                gpu = _open_gpu(device)
        raise CannotLoadError(
            f"{plan} was built with TensorRT {built_with.version}, and this process has {version}",
            _rebuild(manifest, gpu, version),
            code="wrong-version",
        )
    if len(plugins) < len(built_with.plugins):
        needs_plugins = ", or pass the plugin libraries that it was built with as plugins=[...]"
    else:
        needs_plugins = ""
    gpu = _open_gpu(device)

    from farm.runtime.loading import LoadedEngine
    from farm.runtime.runner import Runner

    tensorrt.logs_warnings = True
    compatible = manifest.builder.version_compatible
    try:
        engine = LoadedEngine(
            plan, manifest, built_with.flavour, gpu, plugins=plugins, version_compatible=compatible
        )
    except CannotLoadError as error:
        if error.hint:
            raise
        _refuse_damaged(plan, manifest)
        raise CannotLoadError(
            f"{plan} was built for {manifest.target}, and {error.message}",
            _rebuild(manifest, gpu, version, needs_plugins),
            code="wrong-gpu",
        ) from error
    if built_with.card not in (None, card_of(gpu.name)) and manifest.builder.hardware_compatibility == "none":
        logging.getLogger("farm").warning(
            "%s was built for the card %s, and may be slow or fail on %s; %s",
            *(plan, built_with.card, gpu, _rebuild(manifest, gpu, version)),
        )
    engine.load_kernels(plan.with_name(RUNTIME_CACHE_FILE))
    return Runner(engine, specialization)


def _open_gpu(device: int) -> "Gpu":
    require_driver()
    from farm.runtime.cuda import open_gpu

    return open_gpu(device)


def _rebuild(manifest: Manifest, gpu: "Gpu | None", version: str, alternative: str = "") -> str:
    target = replace(Target.parse(manifest.target), version=version)
    if gpu and target.flavour == "rtx" and gpu.capability in RTX_CAPABILITIES:
        target = replace(target, capability=gpu.capability)
    elif gpu:
        pin = version if target.flavour == "trt" else None
        target = Target("trt", gpu.capability, pin, card_of(gpu.name), target.architecture)
    if (architecture := architecture_of(platform.machine())) != manifest.toolchain.architecture:
        target = replace(target, architecture=architecture)
    return f"build one for this machine{alternative}:\n  {submit_line(manifest, target=str(target))}"


def _refuse_damaged(plan: Path, manifest: Manifest) -> None:
    import hashlib

    with plan.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if any(item.kind == "engine" and item.sha256 != digest for item in manifest.artifacts):
        raise InputError(
            f"{plan} is damaged: its SHA-256 is not the one in its manifest",
            _FETCH_AGAIN,
            code="damaged-engine",
        )
