"""From a parsed network and its profiles to an engine."""

import os
from pathlib import Path

from farm.records.manifest import ENGINE_FILE
from farm.workers.build.engine import build_engine
from farm.workers.build.size import has_further_profiles, weigh
from farm.workers.convert import explained
from farm.workers.convert.network import Network
from farm.workers.pipeline.stage import Host, Stage
from farm.workers.pipeline.task import BuildTask, Built, Conversion, Planned


def engine_key(task: BuildTask, planned: Planned) -> tuple[object, ...]:
    """The cache adds the digests of the converted files."""
    return task.graph_key, planned.profiles, task.spec.builder, str(task.target.unpinned())


def build(task: BuildTask, host: Host, conversion: Conversion, network: Network, planned: Planned) -> Built:
    names = conversion.engine_names("input")
    profiles = [{names.get(n, n): bounds for n, bounds in profile.items()} for profile in planned.profiles]

    run_builder = build_engine
    if task.builds_apart:
        from farm.workers.build.apart import build_apart as run_builder

    def build_part(part: Network) -> None:
        run_builder(task, part, profiles, Path(os.devnull))

    with explained(task, conversion, build_part), host.timing_caches() as (known, merged):
        run_builder(task, network, profiles, task.folder / ENGINE_FILE, known, merged)
    return Built()


BUILD = Stage("build", build, covers=engine_key)
WEIGH = Stage("build", weigh, when=has_further_profiles)
