"""What the farm costs, against `polygraphy convert` under `xargs -P` and against a bare TensorRT script.

    python -m benchmarks.builds MODELS_FOLDER [--rows ROW...]

The contenders run in turn, as whole processes that write every engine to a folder. "Cold" is a new
FARM_HOME with no pool running. Verification is off except in its own row. Missing models are fetched
by model_zoo.py. `history` needs PostgreSQL, and `scaling` Redis and more than 12 cores.
"""

import argparse
import contextlib
import itertools
import json
import os
import shutil
import statistics
import subprocess
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import psutil

from benchmarks import workloads
from benchmarks.history import measure_history
from benchmarks.workloads import ENVIRONMENT, FARM, Build, run, run_under_xargs
from farm import Farm
from farm.host.resources import usable_cores
from tests.support.embedded import pool_processes
from tests.support.fleet import until
from tests.support.servers import Redis

ROWS = ("real", "verification", "small", "cached", "memory", "huge", "history", "scaling")


class Bench:
    def __init__(self, options, scratch):
        self.options = options
        self.scratch = scratch
        self.out = scratch / "out"
        self.home = scratch / "home"
        self.processes = usable_cores()

    def real(self):
        builds = workloads.real_builds(self.options.models, self.options.random_weights)
        submit = self._submit_line(builds)
        seconds = self._in_turn(
            baseline=lambda: self._baseline(builds),
            tuned=lambda: self._baseline(builds, variables={"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}),
            floor=lambda: run_under_xargs([build.bare(self.out) for build in builds], self.processes),
            farm=lambda: self._cold([*submit, "--verify", "off"]),
            again=lambda: self._farm([*submit, "--verify", "off"]),
            elsewhere=lambda: self._farm([*submit, "--verify", "off"]),
        )
        report("8 real builds, cold / baseline", seconds["farm"], seconds["baseline"], at_most=1)
        report("the same / baseline with the pool's huge pages", seconds["farm"], seconds["tuned"])
        report("8 real builds, cold / floor", seconds["farm"], seconds["floor"], at_most=1.25)
        report("baseline / the same batch again", seconds["baseline"], seconds["again"], at_least=10)
        report(
            "baseline / the same batch again, into an empty folder", seconds["baseline"], seconds["elsewhere"]
        )

    def verification(self):
        """With a GPU this runs onnxruntime and each engine, and compiles the runtime caches."""
        submit = self._submit_line(workloads.real_builds(self.options.models, self.options.random_weights))
        gpu = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0")}
        seconds = self._in_turn(
            off=lambda: self._cold([*submit, "--verify", "off"], **gpu),
            auto=lambda: self._cold(submit, **gpu),
        )
        report("8 real builds, cold: --verify auto / off", seconds["auto"], seconds["off"])

    def small(self):
        builds = workloads.small_builds(self.scratch, 100)
        submit = [*self._submit_line(builds), "--verify", "off"]
        seconds = self._in_turn(baseline=lambda: self._baseline(builds), farm=lambda: self._cold(submit))
        report("baseline / 100 small models, cold", seconds["baseline"], seconds["farm"], at_least=1.5)

    def cached(self):
        build = self._minilm()
        submit = ["submit", build.model, *build.farm_flags(), "--verify", "off"]
        self._cold(submit)
        seconds = self._in_turn(
            baseline=lambda: run(build.polygraphy(self.out)),
            submit=lambda: self._farm([*submit, "-o", self.out]),
            status=lambda: self._farm(["status", "minilm"]),
        )
        self._stop_pool()
        report(
            "cached submit with -o / one Polygraphy build",
            seconds["submit"],
            seconds["baseline"],
            at_most=0.3,
        )
        report("status / one Polygraphy build", seconds["status"], seconds["baseline"], at_most=0.2)

    def memory(self):
        for build in workloads.real_builds(self.options.models, self.options.random_weights)[::2]:
            submit = ["submit", build.model, *build.farm_flags(), "--verify", "off"]
            peaks = self._in_turn(
                baseline=partial(peak_megabytes, build.polygraphy(self.out)),
                farm=partial(self._peak_of_pool, submit),
            )
            report(
                f"peak memory of {build.model.stem} / Polygraphy's",
                peaks["farm"],
                peaks["baseline"],
                "MB",
                at_most=1.3,
            )

    def huge(self):
        model = workloads.write_huge_model(self.scratch)
        self._clear()
        client = peak_megabytes(
            [*FARM, "submit", model, "--verify", "off", "-o", self.out], FARM_HOME=str(self.home)
        )
        self._stop_pool()
        engine = (self.out / "model.plan").stat().st_size
        report(
            f"client's memory for a 3.2 GB model ({engine / 1e9:.1f} GB engine) / 200",
            client,
            200,
            "MB",
            at_most=1,
        )

    def history(self):
        for label, (large, small) in measure_history(self.scratch, self._in_turn):
            report(f"{label}, 100,000 jobs / 1,000", large * 1000, small * 1000, "ms", at_most=1.5)

    def scaling(self):
        """Builds a second, with the same number of builds for each worker."""
        model, batches = self._minilm().model, itertools.count(4)
        rates, most = {}, self.options.workers
        for workers in (1, most):
            count = workers * self.options.builds_per_worker

            def new_builds(count=count):
                return [Build(f"b{batch}", model, batch) for batch in itertools.islice(batches, count)]

            with self._fleet(workers) as variables:
                seconds = self._in_turn(
                    baseline=lambda workers=workers: self._baseline(new_builds(), workers),
                    farm=lambda: self._farm(
                        [*self._submit_line(new_builds()), "--verify", "off"], **variables
                    ),
                )
            rates[workers] = {name: count / time for name, time in seconds.items()}
            report(f"{count} builds on {workers} workers / baseline", seconds["farm"], seconds["baseline"])
        gains = {name: rates[most][name] / rates[1][name] for name in ("farm", "baseline")}
        report(
            f"speed-up from 1 to {most} workers / baseline's",
            gains["farm"],
            gains["baseline"],
            "x",
            at_least=0.85,
        )

    @contextlib.contextmanager
    def _fleet(self, count):
        self._clear()
        with Redis() as redis:
            variables = {"FARM_BROKER_URL": redis.url, "FARM_HOME": str(self.home)}
            command = [*FARM, "worker", "--concurrency", "1"]
            quiet = {"stderr": subprocess.DEVNULL, "env": ENVIRONMENT | variables}
            workers = [subprocess.Popen(command, **quiet) for _ in range(count)]
            try:
                until(lambda: len(Farm(home=self.home).workers()) == count)
                warm_up = self._submit_line(workloads.small_builds(self.scratch, 2 * count))
                self._farm([*warm_up, "--verify", "off"], **variables)
                yield variables
            finally:
                for worker in workers:
                    worker.kill()
                    worker.wait()

    def _in_turn(self, **contenders):
        results = {name: [] for name in contenders}
        for _ in range(self.options.runs):
            for name, measure in contenders.items():
                if name != "again":  # which finds the folder as the run before it left it
                    shutil.rmtree(self.out, ignore_errors=True)
                    self.out.mkdir()
                os.sync()
                results[name].append(measure())
        if self.options.verbose:
            print(json.dumps(results), flush=True)
        return {name: statistics.median(values) for name, values in results.items()}

    def _minilm(self):
        return Build(
            "minilm", workloads.get_model("minilm", self.options.models, self.options.random_weights), 16
        )

    def _submit_line(self, builds):
        return [
            "submit",
            "--file",
            workloads.write_batch_file(self.scratch / "farm.yaml", builds),
            "-o",
            self.out,
        ]

    def _baseline(self, builds, processes=None, variables=None):
        commands = [build.polygraphy(self.out) for build in builds]
        return run_under_xargs(commands, processes or self.processes, variables)

    def _farm(self, arguments, **variables):
        return run([*FARM, *arguments], {"FARM_HOME": str(self.home), **variables})

    def _cold(self, arguments, **variables):
        self._clear()
        os.sync()
        seconds = self._farm(arguments, **variables)
        self._stop_pool()
        return seconds

    def _stop_pool(self):
        for process in pool_processes(Farm(home=self.home)):
            with contextlib.suppress(psutil.Error):
                process.kill()

    def _clear(self):
        self._stop_pool()
        shutil.rmtree(self.home, ignore_errors=True)

    def _peak_of_pool(self, arguments):
        """The largest resident size of any of the pool's processes, which is the build's."""
        farm, peaks = Farm(home=self.home), [0]
        client = threading.Thread(target=self._cold, args=[arguments])
        client.start()
        while client.is_alive():
            peaks += [peak_so_far(process.pid) for process in pool_processes(farm)]
            time.sleep(0.01)
        return max(peaks)


def peak_megabytes(command, **variables):
    """Of the process itself. Its resource usage would also count a pool that it had started and reaped."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process, peak = subprocess.Popen(list(map(str, command)), env=ENVIRONMENT | variables, **quiet), 0
    while process.poll() is None:
        peak = max(peak, peak_so_far(process.pid))
        time.sleep(0.01)
    assert process.returncode == 0
    return peak


def peak_so_far(pid):
    try:
        return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    except (OSError, IndexError):  # it has ended
        return 0


def report(label, value, base, unit="s", at_most=None, at_least=None):
    ratio, verdict = value / base, ""
    if at_most or at_least:
        is_met = ratio <= at_most if at_most else ratio >= at_least
        verdict = f"target {'<=' if at_most else '>='} {at_most or at_least}: {'met' if is_met else 'MISSED'}"
    print(f"{label:<62}{value:9.2f} /{base:9.2f} {unit:<3}= {ratio:6.2f}  {verdict}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", type=Path)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS if usable_cores() > 12 else ROWS[:-1])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--workers", type=int, default=12)
    parser.add_argument("--builds-per-worker", type=int, default=2)
    parser.add_argument("--random-weights", action="store_true", help="make the models without a network")
    parser.add_argument("--verbose", action="store_true", help="print every run")
    options = parser.parse_args()
    options.models = options.models.absolute()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        bench = Bench(options, Path(scratch))
        print(f"{bench.processes} cores, median of {options.runs}")
        for row in options.rows:
            getattr(bench, row)()


if __name__ == "__main__":
    main()
