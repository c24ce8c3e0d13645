"""What a worker's processes share: who it is, what it can do, and its way to the farm."""

import secrets
import socket
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from farm.db import waiting
from farm.db.database import Database
from farm.errors import FarmError
from farm.host import resources
from farm.records.capabilities import Capabilities, Gpu, Route
from farm.records.spec import Blob
from farm.records.targets import Flavour
from farm.settings import Settings
from farm.store import FolderStore
from farm.store.archive import Archive
from farm.workers.service.admission import Admission
from farm.workers.service.blob_cache import BlobCache
from farm.workers.service.health import Health, examine, fault_of_store
from farm.workers.service.processes import Child

_SHARE_OF_MEMORY = 0.9


@dataclass(frozen=True)
class SlotGroup:
    """Slots that take the same kind of build: all `rtx` ones, or the `trt` ones of a single GPU."""

    name: str
    flavour: Flavour
    slots: int
    capabilities: Capabilities

    @property
    def gpu(self) -> Gpu | None:
        return self.capabilities.gpus[0] if self.flavour == "trt" else None

    def takes(self, route: Route) -> bool:
        return self.capabilities.toolchain_for(route) is not None


def plan_groups(capabilities: Capabilities, slots: int) -> list[SlotGroup]:
    groups = []
    for toolchain in capabilities.toolchains:
        own = capabilities.model_copy(update={"toolchains": (toolchain,)})
        if toolchain.flavour == "rtx":
            groups.append(SlotGroup("rtx", "rtx", slots, own))
        else:
            pinned = (own.model_copy(update={"gpus": (gpu,)}) for gpu in capabilities.gpus)
            groups += [SlotGroup(f"gpu{index}", "trt", 1, one) for index, one in enumerate(pinned)]
    return groups


class Worker:
    def __init__(self, settings: Settings, capabilities: Capabilities, pool: str | None = None) -> None:
        self.settings = settings
        self.capabilities = capabilities
        self.pool = pool
        self.name = f"{socket.gethostname()}-{secrets.token_hex(2)}"
        self.database = Database(settings)
        self.admission = Admission(
            settings.home, settings.memory or int(resources.usable_memory() * _SHARE_OF_MEMORY)
        )
        self.groups = plan_groups(capabilities, settings.concurrency or resources.usable_cores())
        self.health = Health(settings.lease_seconds)

    @property
    def takes_jobs(self) -> bool:
        return not (self.health.fault or self.health.is_draining)

    def waiting_routes(self, groups: list[SlotGroup]) -> list[str]:
        waited_for = waiting.routes(self.database, self.pool)
        return [route for route in waited_for if any(group.takes(Route.parse(route)) for group in groups)]

    def examine(self, with_gpus_of: list[SlotGroup]) -> FarmError | None:
        # Only a fleet's worker tried its GPUs at its start, and so knows what they could do then.
        offers = [] if self.pool else [group.capabilities for group in with_gpus_of]
        return examine(self.database, self.settings, offers)

    @cached_property
    def archive(self) -> Archive:
        """Opened by the process that uses it: an S3 client's threads do not survive a fork."""
        return Archive(self.database, self.settings)

    def download(self, blob: Blob, destination: Path) -> None:
        with self.archive.noting_damage():
            if self._own_store:
                self._own_store.get(blob, destination)
            else:
                self._blob_cache.get(blob, destination)

    def readable(self, blob: Blob, spare: Path) -> Path:
        """A path to read a blob at: in the store itself if that is on this machine, else `spare`."""
        if self._own_store is None:
            self.download(blob, spare)
            return spare
        if not self.archive.fresh_path(blob):
            with self.archive.noting_damage():
                self._own_store.check(blob)
        return self._own_store.path(blob)

    def check_store(self) -> None:
        """Fail now if the store cannot be used. A wrong one may be yet to be mounted, so wait for that.

        A fork tries it, so that this process gains no thread.
        """

        def try_quietly() -> None:
            fault = fault_of_store(self.database, self.settings)
            if fault and fault.code == "wrong-store":
                self.health.step_out(fault)
            elif fault:
                sys.exit(1)

        self.database.close()
        if Child(try_quietly).wait() != 0 and (fault := fault_of_store(self.database, self.settings)):
            raise fault

    def tidy(self) -> None:
        """Remove what killed builds left on this machine."""
        self.admission.sweep()
        FolderStore(self.settings.home / "blobs").drop_partial_files(idle_seconds=5)

    @property
    def _own_store(self) -> FolderStore | None:
        store = self.archive.store
        is_own = self.settings.is_embedded or self.settings.store_url is None
        return store if is_own and isinstance(store, FolderStore) else None

    @cached_property
    def _blob_cache(self) -> BlobCache:
        return BlobCache(self.archive.store, self.settings.home / "blobs", self.settings.blob_cache)
