"""The serving benchmark's measurements. Each runs in a process of its own."""

import ctypes
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import psutil

from benchmarks.serving_models import WORKLOADS
from farm import Engine
from farm.host import tensorrt_api
from farm.records.manifest import ENGINE_FILE, MANIFEST_FILE, RUNTIME_CACHE_FILE, Manifest
from farm.records.profile import first_fit
from farm.runtime.cuda import open_gpu
from farm.runtime.kernel_cache import Machine, StoredKernels

WARM_UP_CALLS = 7_000  # enough changes of shape for a range's context to be renewed twice
ROUNDS = 6  # the contenders take turns, so that drift in the machine falls on all alike


class ByHand:
    """A fetched engine, loaded with TensorRT alone. It gets the runtime cache too."""

    def __init__(self, folder):
        self.manifest = Manifest.read(folder / MANIFEST_FILE)
        tensorrt = tensorrt_api.load(self.manifest.toolchain.flavour)
        self._runtime = tensorrt.module.Runtime(tensorrt.logger)
        self._engine = self._runtime.deserialize_cuda_engine((folder / ENGINE_FILE).read_bytes())
        machine = Machine(gpu=open_gpu(0).name, capability=open_gpu(0).capability, tensorrt=tensorrt.version)
        self._stored = StoredKernels(folder / RUNTIME_CACHE_FILE, machine)
        self._kept = []

    def new_context(self, profile):
        if self.manifest.toolchain.flavour != "rtx":
            return self._engine.create_execution_context()
        config = self._engine.create_runtime_config()
        kernels = config.create_runtime_cache()
        assert kernels.deserialize(self._stored.take(profile))
        config.set_runtime_cache(kernels)
        self._kept += config, kernels
        return self._engine.create_execution_context(config)

    def profile_for(self, shape):
        return first_fit(self.manifest.profiles, {tensor.name: shape for tensor in self.manifest.inputs}, {})


def through_polygraphy(engine):
    """One TrtRunner for each profile, at its fastest: no input checks, and outputs that it will overwrite."""
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = str(int(engine.manifest.toolchain.flavour == "rtx"))
    from polygraphy.backend.trt import TrtRunner

    runners = [
        TrtRunner(engine.new_context(n), optimization_profile=n) for n in range(len(engine.manifest.profiles))
    ]
    for runner in runners:
        runner.activate()
    runner_for = cache(lambda shape: runners[engine.profile_for(shape)])

    def serve(feed):
        return runner_for(next(iter(feed.values())).shape).infer(feed, check_inputs=False)

    return serve, runners


def settle():
    """Wait for TensorRT-RTX to finish compiling in the background."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.2)
        if time.process_time() - before < 0.05:
            return


def profile_for(engine, feed):
    return first_fit(engine.profiles, {name: array.shape for name, array in feed.items()}, {})


def on_gpu(feed):
    import torch

    return {name: torch.from_numpy(array).cuda() for name, array in feed.items()}


def time_latency(name, folder, requests):
    workload = WORKLOADS[name]
    feeds = {shape: workload.feed(shape) for shape in workload.hot + workload.tail}
    contenders, engines, by_hand, runners = {}, {}, {}, []
    for strategy in ("range", "auto"):
        engines[strategy], by_hand[strategy] = Engine.load(folder / strategy), ByHand(folder / strategy)
        contenders["engine", strategy] = engines[strategy].run
        contenders["polygraphy", strategy], made = through_polygraphy(by_hand[strategy])
        runners += made

    def warm_up(serve):
        return [np.array(next(iter(serve(feed).values()))[..., :8]) for feed in feeds.values()]

    with ThreadPoolExecutor() as pool:
        first, *others = pool.map(warm_up, contenders.values())
    for answers in others:  # a fast wrong answer does not count
        for answer, expected in zip(answers, first, strict=True):
            np.testing.assert_allclose(answer, expected, atol=0.1)
    settle()
    for serve in contenders.values():
        warm_up(serve)
    latency = {}
    for kind in ("skewed", "flat"):
        traffic = [feeds[shape] for shape in workload.traffic(requests, seed=2, flat=kind == "flat")]
        totals = dict.fromkeys(contenders, 0.0)
        for turn in range(ROUNDS):
            for contender, serve in contenders.items():
                start = time.perf_counter()
                for feed in traffic[turn::ROUNDS]:
                    serve(feed)
                totals[contender] += time.perf_counter() - start
        latency[kind] = {contender: 1e3 * total / requests for contender, total in totals.items()}
    for runner in runners:
        runner.deactivate()
    return latency


def time_overheads(name, folder):
    workload, engine = WORKLOADS[name], Engine.load(folder)
    shapes = (*workload.hot, workload.tail[0], workload.tail[-1])
    return {shape: time_overhead(engine, workload.feed(shape)) for shape in shapes}


def time_overhead(engine, host_feed):
    """Median ms of a bare enqueue, of a bare graph launch, and of `Engine.run` with and without its graph.

    All use the engine's own context, call by call in turn: two contexts of one profile can differ by 15%.
    """
    feed, runner = on_gpu(host_feed), engine._runner
    for _ in range(2):
        engine.run(feed)
        settle()
    owner = runner.contexts[profile_for(engine, host_feed)]
    context, stream = owner._context, runner._stream

    def enqueue():
        assert context.execute_async_v3(stream.handle)
        stream.wait()

    def launch():
        stream.launch(graph)
        stream.wait()

    def run_without_graph():
        replays, owner.replays = owner.replays, None
        engine.run(feed)
        owner.replays = replays

    with runner.engine.gpu:
        graph = stream.capture(lambda: context.execute_async_v3(stream.handle))
        times = {call: [] for call in (enqueue, launch, run_without_graph, lambda: engine.run(feed))}
        for _ in range(300):
            for call, taken in times.items():
                start = time.perf_counter()
                call()
                taken.append(time.perf_counter() - start)
    return [1e3 * float(np.median(taken)) for taken in times.values()]


def time_loading(folder, feed, with_cache):
    """Seconds from `Engine.load` to the first context, and to its answer. CUDA and TensorRT are started."""
    import farm.runtime.runner  # noqa: F401

    tensorrt_api.load(Manifest.read(folder / MANIFEST_FILE).toolchain.flavour)
    open_gpu(0)
    with tempfile.TemporaryDirectory() as copy:
        for file in folder.iterdir():
            if with_cache or file.name != RUNTIME_CACHE_FILE:
                Path(copy, file.name).symlink_to(file)
        start = time.perf_counter()
        engine = Engine.load(copy, warm=False)
        engine._runner.prepare(profile_for(engine, feed))
        prepared = time.perf_counter()
        engine.run(feed)
        return prepared - start, time.perf_counter() - start


def heap_in_use():
    """What malloc has handed out. If the process grows and this does not, it is fragmentation, not a leak."""

    class Counts(ctypes.Structure):
        _fields_ = (("values", ctypes.c_size_t * 10),)

    read = ctypes.CDLL(None).mallinfo2
    read.restype = Counts
    *_, mapped, _, _, in_arenas, _, _ = read().values
    return mapped + in_arenas


def watch_memory(names, folder, calls):
    """Host, device and heap MiB, and the longest call: loaded, warm, and after each tenth of the calls.

    The models run side by side on their skewed traffic. Every second call is fed from the GPU.
    """
    import torch

    def prepare(name):
        workload, engine = WORKLOADS[name], Engine.load(folder / name / "auto")
        host = {shape: workload.feed(shape) for shape in workload.hot + workload.tail}
        device = {shape: on_gpu(feed) for shape, feed in host.items()}
        for feed in (*host.values(), *device.values()):
            engine.run(feed)

        def serve(count, seed):
            longest = 0.0
            for number, shape in enumerate(workload.traffic(count, seed)):
                start = time.perf_counter()
                engine.run((host if number % 2 else device)[shape])
                longest = max(longest, time.perf_counter() - start)
            return 1e3 * longest

        return serve

    tenth, readings = calls // 10, []
    stretches = {"loaded": 0, "warm": WARM_UP_CALLS} | {n * tenth: tenth for n in range(1, 11)}
    with ThreadPoolExecutor() as pool:
        servers = list(pool.map(prepare, names))
        settle()
        for seed, (label, count) in enumerate(stretches.items(), 3):
            longest = max(done.result() for done in [pool.submit(serve, count, seed) for serve in servers])
            free, total = torch.cuda.mem_get_info()
            sizes = (psutil.Process().memory_info().rss, total - free, heap_in_use())
            readings.append((label, *(size >> 20 for size in sizes), longest))
            print("memory:", *readings[-1], file=sys.stderr, flush=True)
    return readings
