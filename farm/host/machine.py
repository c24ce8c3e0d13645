"""What this machine can build, found without loading TensorRT or starting CUDA."""

import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from farm.errors import InputError, on_os_error
from farm.frontends.environments import environments
from farm.host import packages
from farm.host.digests import hash_file
from farm.records.capabilities import Capabilities, Gpu
from farm.records.results import Toolchain
from farm.records.spec import CONVERTER_VERSION
from farm.records.targets import architecture_of
from farm.settings import Settings


def local_capabilities(settings: Settings) -> Capabilities:
    plugins = tuple(sorted(map(_plugin_digest, settings.plugins)))
    toolchains = tuple(
        # TensorRT-RTX has no plugins.
        Toolchain(
            flavour=flavour,
            version=version,
            converter=CONVERTER_VERSION,
            plugins=plugins if flavour == "trt" else (),
            architecture=architecture_of(platform.machine()),
        )
        for flavour in packages.PACKAGES
        if (version := packages.installed_version(flavour))
    )
    if plugins and not any(toolchain.plugins for toolchain in toolchains):
        raise InputError(
            "FARM_PLUGINS is set, but only `tensorrt` loads plugins, and it is not installed",
            "install the trt extra, or unset FARM_PLUGINS",
        )
    installed = [found.frontend for found in environments(settings.frontends_folder) if found.is_installed]
    gpus = visible_gpus(_all_gpus(), os.environ.get("CUDA_VISIBLE_DEVICES"))
    cuda = packages.driver_cuda() if gpus else None
    faults = {t.flavour: fault for t in toolchains if (fault := packages.driver_fault(t.flavour, cuda))}
    return Capabilities(
        toolchains=toolchains,
        gpus=tuple(gpu.model_copy(update={"refuses": tuple(faults)}) for gpu in gpus),
        frontends={frontend.name: frontend.version for frontend in installed if frontend.on_workers},
        driver_faults=tuple(fault.message for fault in faults.values()),
    )


def visible_gpus(gpus: list[Gpu], setting: str | None) -> tuple[Gpu, ...]:
    """Apply CUDA_VISIBLE_DEVICES as CUDA does: indices or UUID prefixes, up to the first bad entry.

    Indices count whole GPUs. One that MIG has divided is taken to mean its first instance.
    """
    if setting is None:
        return tuple(gpus)
    whole: dict[str, Gpu] = {}
    for gpu in gpus:
        whole.setdefault(gpu.parent or gpu.uuid, gpu)
    by_index = {str(index): [gpu] for index, gpu in enumerate(whole.values())}
    by_uuid = whole | {gpu.uuid: gpu for gpu in gpus}
    visible: list[Gpu] = []
    for entry in map(str.strip, setting.split(",")):
        named = by_index.get(entry) or [g for uuid, g in by_uuid.items() if entry and uuid.startswith(entry)]
        if len(named) != 1:
            break
        visible += named
    return tuple(visible)


def gpus_in(nvml: Any) -> list[Gpu]:
    """What a process can be given to run on: whole GPUs, and the instances of those that MIG divides.

    Each error that is passed over is one that nvml.h lists for that call (github.com/NVIDIA/go-nvml).
    """
    gpus: list[Gpu] = []
    for index in range(nvml.nvmlDeviceGetCount()):
        with suppress(nvml.NVMLError):  # the count includes GPUs that are lost, or that we may not use
            gpus += _parts_of(nvml, nvml.nvmlDeviceGetHandleByIndex(index))
    return gpus


def _plugin_digest(library: Path) -> str:
    with on_os_error(f"cannot read the plugin library {library}", "correct FARM_PLUGINS"):
        return hash_file(library).sha256


def _all_gpus() -> list[Gpu]:
    import ctypes

    try:
        ctypes.CDLL("libnvidia-ml.so.1")  # much quicker to miss than pynvml is to import
    except OSError:
        return []
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    try:
        return gpus_in(pynvml)
    except pynvml.NVMLError:
        return []
    finally:
        pynvml.nvmlShutdown()


def _parts_of(nvml: Any, device: Any) -> Iterator[Gpu]:
    major, minor = nvml.nvmlDeviceGetCudaComputeCapability(device)

    def describe(handle: Any, parent: str | None) -> Gpu:
        memory = 0
        with suppress(nvml.NVMLError_NotSupported, nvml.NVMLError_NoPermission):  # as when it is the host's
            memory = nvml.nvmlDeviceGetMemoryInfo(handle).total
        uuid, name = nvml.nvmlDeviceGetUUID(handle), nvml.nvmlDeviceGetName(handle)
        return Gpu(uuid=uuid, name=name, capability=major * 10 + minor, memory=memory, parent=parent)

    is_divided = False
    with suppress(nvml.NVMLError):  # it has no MIG
        is_divided = nvml.nvmlDeviceGetMigMode(device)[0] == nvml.NVML_DEVICE_MIG_ENABLE
    if not is_divided:
        yield describe(device, None)
        return
    for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(device)):
        with suppress(nvml.NVMLError):  # no instance is at this index
            instance = nvml.nvmlDeviceGetMigDeviceHandleByIndex(device, index)
            yield describe(instance, nvml.nvmlDeviceGetUUID(device))
