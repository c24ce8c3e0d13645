"""How soon a real fleet reacts, at default settings: `python -m benchmarks.faults_timing`."""

import itertools
import json
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.faults import BUILD, real_fleet
from farm.host.resources import usable_cores
from tests.support.embedded import pool_processes
from tests.support.fleet import Fleet, finish, send, until


def summary(values, unit):
    return (
        f"median {statistics.median(values):.1f} {unit}, longest {max(values):.1f} {unit}, of {len(values)}"
    )


def gaps_between_jobs(fleet):
    submitted = [fleet.submit() for _ in range(30)]
    worker = fleet.start_worker(faulty=False, FARM_CONCURRENCY="1")
    submitted[-1].wait(300)
    attempts = sorted((job.wait(300).report.history[0] for job in submitted), key=lambda a: a.started_at)
    gaps = [(b.started_at - a.finished_at).total_seconds() * 1000 for a, b in itertools.pairwise(attempts)]
    builds = [(a.finished_at - a.started_at).total_seconds() * 1000 for a in attempts]
    print(f"from one job's end to the slot's next: {summary(gaps, 'ms')}; a job: {summary(builds, 'ms')}")
    worker.process.terminate()
    worker.process.wait()


def twenty_clients(fleet, workers):
    model = fleet.new_model()
    clients = [fleet.start("submit", model, "--target", "rtx", "--json") for _ in range(20)]
    reports = [json.loads(finish(client).stdout)[0] for client in clients]
    starts = sum(len(worker.events("started")) for worker in workers)
    succeeded = sum(report["state"] == "succeeded" for report in reports)
    print(f"20 `farm submit` at once: {succeeded} succeeded, {starts} built")


def restarts(fleet, workers):
    seconds = []
    for _ in range(5):
        job, _ = fleet.submit_held()
        [victim] = [worker for worker in workers if worker.generation(BUILD)]
        killed = time.time()
        victim.kill()
        workers[workers.index(victim)] = fleet.start_worker(victim.folder)
        seconds.append(job.wait(120).report.history[1].started_at.timestamp() - killed)
        for worker in workers:
            worker.wait_until_ready()
    print(f"from a worker's kill to its job's next start: {summary(seconds, 's')}")


def busy_host(fleet, workers, seconds=30):
    """Long builds and short ones, beside sixteen spinning processes for each core."""
    long = [fleet.submit_held()[0] for _ in range(2)]
    short = fleet.submit_batch(10)
    before = sum(len(worker.events("lease-expired")) for worker in workers)
    spin = [sys.executable, "-S", "-c", "while True: pass"]
    spinners = [subprocess.Popen(spin) for _ in range(16 * usable_cores())]
    try:
        time.sleep(seconds)
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()
    fleet.release()
    attempts = [job.wait(300).report.attempts for job in (*long, *short)]
    lost = sum(len(worker.events("lease-expired")) for worker in workers) - before
    print(f"on a busy host: {lost} leases lost, {sum(attempts)} attempts for {len(attempts)} jobs")


def behind_a_batch(fleet, where):
    batch = fleet.submit_batch(500)
    until(lambda: fleet.farm.jobs(state="running", limit=1))
    singles = [fleet.submit().wait(300).report for _ in range(10)]
    slots = sum(worker.slots for worker in fleet.farm.workers())
    assert len(batch.cancel()) > 100, "the batch was nearly done, so it stood in nobody's way"
    others = [attempt for report in batch.reports for attempt in report.history]
    ahead = [
        sum(a.started_at < job.history[0].started_at and a.finished_at > job.created_at for a in others)
        for job in singles
    ]
    waits = [(job.history[0].started_at - job.created_at).total_seconds() for job in singles]
    print(
        f"behind a batch of 500, {where}: at most {max(ahead)} builds on {slots} slots; {summary(waits, 's')}"
    )


def stalled_while_waiting(fleet, postgres):
    job, _ = fleet.submit_held()
    client = fleet.start("wait", job.id)
    client.stderr.readline()
    with postgres.stalled():
        started = time.monotonic()
        status = finish(client).returncode
        print(f"`farm wait` when PostgreSQL stalls: exit {status} in {time.monotonic() - started:.1f} s")
    fleet.release()
    print(f"its job afterwards: {job.wait(120).state}, in {job.report.attempts} attempt(s)")


def unreachable(fleet, servers):
    def submit():
        started = time.monotonic()
        status = fleet.run("submit", fleet.new_model(), "--target", "rtx").returncode
        return f"exit {status} in {time.monotonic() - started:.1f} s"

    for name, server in servers.items():
        send(signal.SIGSTOP, server.process)
        frozen = submit()
        server.stop()
        print(f"`farm submit` with {name} frozen: {frozen}; stopped: {submit()}")
        server.start()


def main():
    with real_fleet() as (fleet, servers):
        gaps_between_jobs(fleet)
        workers = [fleet.start_worker().wait_until_ready() for _ in range(2)]
        twenty_clients(fleet, workers)
        restarts(fleet, workers)
        busy_host(fleet, workers)
        behind_a_batch(fleet, "through Celery")
        stalled_while_waiting(fleet, servers["PostgreSQL"])
        unreachable(fleet, servers)
    with tempfile.TemporaryDirectory() as folder, Fleet(Path(folder), {}) as fleet:
        behind_a_batch(fleet, "in the local pool")
        until(lambda: not pool_processes(fleet.farm))


if __name__ == "__main__":
    main()
