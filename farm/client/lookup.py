"""Whether a request can be answered without a worker."""

from collections.abc import Callable
from functools import cached_property

from farm.db import cache
from farm.db.database import Database
from farm.dispatch import Dispatcher
from farm.records.base import digest_of
from farm.records.capabilities import Capabilities, Route
from farm.records.results import Toolchain
from farm.records.spec import CONVERTER_VERSION, BuildSpec
from farm.store.archive import Archive


def request_key(spec: BuildSpec) -> str:
    return digest_of(spec)


class Lookup:
    def __init__(
        self, database: Database, open_archive: Callable[[], Archive], dispatcher: Dispatcher
    ) -> None:
        self._database = database
        self._open_archive = open_archive
        self._dispatcher = dispatcher
        self.newest_seen: int | None = None  # of the builds that the last lookup considered

    def cached_build(self, spec: BuildSpec, *, force: bool = False) -> cache.PastBuild | None:
        """The latest build of this request by a toolchain that would build it now, if its files are whole."""
        self.newest_seen = None
        if force:
            return None
        # A build that was checked also answers a request for less.
        modes = ("off", "auto", "require") if spec.verify.mode == "off" else ("auto", "require")
        checks = [spec.verify.model_copy(update={"mode": m, "heal": h}) for m in modes for h in (True, False)]
        alike = [spec.model_copy(update={"verify": check}) for check in checks]
        candidates = cache.builds_for_requests(self._database, [*map(request_key, alike)])
        self.newest_seen = max((build.id for build in candidates), default=0)
        for build in candidates:
            is_checked = spec.verify.mode != "require" or build.result.verification.meets_require
            is_wanted = spec.verify.heal or not build.result.cures
            is_current = build.result.toolchain and self._would_use(build.result.toolchain, spec)
            if is_checked and is_wanted and is_current and self._open_archive().are_whole(build.artifacts):
                return build
        return None

    def toolchains_for(self, spec: BuildSpec) -> list[Toolchain]:
        route = Route(spec.parsed_target, frontend=spec.model.frontend)
        return [found for worker in self._workers for found in worker.toolchains_for(route)]

    @cached_property
    def _workers(self) -> list[Capabilities]:
        return self._dispatcher.capabilities()

    def _would_use(self, toolchain: Toolchain, spec: BuildSpec) -> bool:
        # With no worker to ask, the last toolchain that built it is the best that is known.
        live = self.toolchains_for(spec)
        return toolchain in live if live else toolchain.converter == CONVERTER_VERSION
