"""/metrics and /healthz. The figures come from the database, so any server reports the whole farm."""

from collections import Counter
from collections.abc import Iterator, Mapping

from fastapi import APIRouter, Response
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, SummaryMetricFamily
from prometheus_client.registry import Collector

from farm.db import counters, overview
from farm.db.database import Database
from farm.errors import UnreachableError
from farm.web.reader import TheReader
from farm.web.rendering import AsciiJson

router = APIRouter()


@router.get("/healthz")
def health(reader: TheReader) -> Response:
    """Open to all, so it says no more than this."""
    try:
        counters.read(reader.database)
    except UnreachableError:
        return AsciiJson({"status": "database unreachable"}, 503)
    return AsciiJson({"status": "ok"})


@router.get("/metrics")
def metrics(reader: TheReader) -> Response:
    text = generate_latest(_FarmCollector(reader.database))
    return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")


class _FarmCollector(Collector):
    def __init__(self, database: Database) -> None:
        self._database = database

    def collect(self) -> Iterator[Metric]:
        farm = overview.read_overview(self._database)
        yield from self._queues(farm)
        yield from self._workers(farm)
        yield from self._totals(farm)

    def _queues(self, farm: overview.Overview) -> Iterator[Metric]:
        # An empty queue reads 0, since a series that vanished would break graphs and alerts.
        queues = {target: overview.Queue(target=target) for target in overview.targets(self._database)}
        queues |= {queue.target: queue for queue in farm.queues}
        for name, field, meaning in (
            ("farm_queue_depth", "queued", "Builds that wait."),
            ("farm_queue_age_seconds", "oldest_seconds", "Age of the oldest build that waits."),
            ("farm_queue_unserved", "unserved", "Builds that wait, and that no active worker can take."),
            ("farm_builds_running", "running", "Builds under way."),
        ):
            values = {target: getattr(queue, field) for target, queue in queues.items()}
            yield _labelled(GaugeMetricFamily, name, meaning, "target", values)

    def _workers(self, farm: overview.Overview) -> Iterator[Metric]:
        active = [worker for worker in farm.workers if worker.state == "active"]
        states = {"active": 0, "sick": 0, "draining": 0} | Counter(worker.state for worker in farm.workers)
        yield _labelled(GaugeMetricFamily, "farm_workers", "Live workers.", "state", states)
        faults = GaugeMetricFamily(
            "farm_worker_fault", "Why a worker has stepped out.", labels=["worker", "fault"]
        )
        for worker in farm.workers:
            if worker.fault:
                faults.add_metric([worker.name, worker.fault], 1)
        yield faults
        slots = sum(worker.slots for worker in active)
        yield GaugeMetricFamily("farm_worker_slots", "Builds that the active workers can run at once.", slots)
        models = Counter(gpu.name for gpu in {g.uuid: g for w in active for g in w.offer.gpus}.values())
        yield _labelled(GaugeMetricFamily, "farm_gpus", "GPUs of the active workers.", "model", models)

    def _totals(self, farm: overview.Overview) -> Iterator[Metric]:
        totals = counters.read(self._database)
        failures = totals.get(counters.FAILURES, {})
        # A counter never goes down, so here a job that is retried ends twice.
        ended = {outcome: totals.get(counters.JOBS, {}).get(outcome, 0) for outcome in overview.OUTCOMES}
        yield _labelled(CounterMetricFamily, "farm_jobs", "Jobs that ended.", "outcome", ended)
        retries = sum(totals.get(counters.RETRIES, {}).values())
        yield CounterMetricFamily("farm_retries", "Jobs that had ended, and were queued again.", retries)
        yield _labelled(CounterMetricFamily, "farm_failures", "Attempts that failed.", "code", failures)
        yield CounterMetricFamily("farm_cache_hits", "Jobs that needed no build.", farm.jobs["cached"])
        yield CounterMetricFamily("farm_cache_saved_seconds", "Build time saved.", farm.seconds_saved)
        stages = SummaryMetricFamily("farm_stage_seconds", "Time in each stage of a build.", labels=["stage"])
        for stage, runs in sorted(totals.get(counters.STAGE_RUNS, {}).items()):
            stages.add_metric([stage], int(runs), totals.get(counters.STAGE_SECONDS, {}).get(stage, 0))
        yield stages


def _labelled(
    kind: type[GaugeMetricFamily | CounterMetricFamily],
    name: str,
    meaning: str,
    label: str,
    values: Mapping[str, float],
) -> Metric:
    family = kind(name, meaning, labels=[label])
    for key, value in sorted(values.items()):
        family.add_metric([key], value)
    return family
