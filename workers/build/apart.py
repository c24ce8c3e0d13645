"""Run the builder in a process of its own, where a crash is one more refusal whose nodes can be looked for.

That costs a second parse and its memory, so a job does it only after an attempt has crashed.
"""

import json
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from farm.errors import MachineError, ModelError
from farm.records.base import Record
from farm.records.profile import Bounds, Profile
from farm.records.results import Failure
from farm.records.spec import BuildSpec
from farm.workers.build.engine import build_engine
from farm.workers.convert.network import Network, RejectedError
from farm.workers.pipeline.task import BuildTask

_ORDER, _GRAPH, _PLAN, _ANSWER = "order.json", "graph", "plan", "answer.json"
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)


class _Order(Record):
    spec: BuildSpec
    model: Path
    plugins: tuple[Path, ...]
    profiles: tuple[dict[str, Bounds], ...]
    timing_caches: tuple[Path, ...]
    timing_cache_out: Path | None


def build_apart(
    task: BuildTask,
    network: Network,
    profiles: Sequence[Profile],
    plan: Path,
    timing_caches: Sequence[Path] = (),
    timing_cache_out: Path | None = None,
) -> None:
    """As `build_engine`."""
    order = _Order(
        spec=task.spec,
        model=network.model,
        plugins=task.plugins,
        profiles=tuple(map(dict, profiles)),
        timing_caches=tuple(timing_caches),
        timing_cache_out=timing_cache_out,
    )
    with TemporaryDirectory(dir=task.folder) as scratch:
        folder = Path(scratch)
        (folder / _ORDER).write_text(order.model_dump_json(), encoding="utf-8")
        if network.content is not None:
            (folder / _GRAPH).write_bytes(network.content)
        # -P: the current folder may be a user's, with modules of any name.
        ran = subprocess.run(
            [sys.executable, "-P", "-m", __name__, scratch], capture_output=True, check=False
        )
        if -ran.returncode in _CRASHES:
            raise RejectedError("build", [], [f"the builder crashed: {signal.strsignal(-ran.returncode)}"])
        if ran.returncode:
            words = ran.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            message = f"the builder's process ended with status {ran.returncode}: {words or 'it was killed'}"
            raise MachineError(message, "check that there is enough memory and disk", code="killed")
        match json.loads((folder / _ANSWER).read_bytes()):
            case {"logged": logged}:
                raise RejectedError("build", [], logged)
            case {"code": code, "message": message, "hint": hint}:
                raise ModelError(message, hint, code=code)
        with (folder / _PLAN).open("rb") as built, plan.open("wb") as wanted:
            shutil.copyfileobj(built, wanted)


def _build(folder: Path) -> object:
    order = _Order.model_validate_json((folder / _ORDER).read_bytes())
    task, graph = BuildTask(order.spec, order.model, (), folder, order.plugins), folder / _GRAPH
    try:
        network = Network(task, order.model, graph.read_bytes() if graph.exists() else None)
        build_engine(
            task, network, order.profiles, folder / _PLAN, order.timing_caches, order.timing_cache_out
        )
    except RejectedError as rejection:
        return {"logged": [complaint.text for complaint in rejection.complaints]}
    except ModelError as error:
        return Failure.of(error).to_json()
    return None


if __name__ == "__main__":
    Path(sys.argv[1], _ANSWER).write_text(json.dumps(_build(Path(sys.argv[1]))), encoding="utf-8")
