"""The padding benchmark's measurements. Each runs in a process of its own."""

import math
import time
from functools import partial

import numpy as np

from benchmarks import padding_models as models
from benchmarks import padding_onnxruntime as ort
from benchmarks.serving_measures import settle
from farm import Engine
from farm.runtime.onnx_session import OnnxSession

ROUNDS = 10  # the contenders take turns, so that drift in the machine falls on all alike
CALLS = 40  # in a round, at a fixed shape


def padded_by_hand(engine, name):
    """What a careful user writes: each step's arrays are made once, and results are cut as views."""
    steps = models.steps_by_hand(name)
    buffers = [models.feed(name, step) for step in steps]

    def serve(feed):
        shape = next(iter(feed.values())).shape
        padded = next(own for step, own in zip(steps, buffers, strict=True) if step >= shape)
        for key, array in feed.items():
            padded[key][: shape[0], : shape[1]] = array
            padded[key][:, shape[1] :] = 0
        output = engine.run(padded)["output"]
        return {"output": output[:, : shape[1]] if len(shape) == 2 else output[: shape[0]]}

    return serve


def time_traffic(name, folder, requests):
    """Each way's ms for every request, from the first call after loading."""
    shapes = models.traffic(name, requests, seed=2)
    feeds = {shape: models.feed(name, shape) for shape in set(shapes)}
    loaded = {}
    for way in ("padded", "by hand", "auto"):
        start = time.perf_counter()
        loaded[way] = Engine.load(folder / way), time.perf_counter() - start
    ways = {way: engine.run for way, (engine, _) in loaded.items()}
    ways["by hand"] = padded_by_hand(loaded["by hand"][0], name)
    times = {way: [] for way in ways}
    # The range compiles kernels in the background, which would slow the others, so it comes last.
    for group in (("padded", "by hand"), ("auto",)):
        for turn in range(ROUNDS):
            for way in group:
                times[way] += [_ms(partial(ways[way], feeds[shape])) for shape in shapes[turn::ROUNDS]]
    return times, {way: seconds for way, (_, seconds) in loaded.items()}


def worst_error(name, folder, model):
    """Of the padded path against onnxruntime at every size, as a share of the output's norm."""
    engine, reference = Engine.load(folder), OnnxSession(model)
    feeds = (models.feed(name, shape) for shape in models.every_shape(name))
    return max(_error(engine.run(feed)["output"], reference.run(feed)["output"]) for feed in feeds)


def compiled(name):
    """The model through `torch.compile`, with CUDA graphs and a compilation for each shape."""
    import torch

    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    export = models.describe(name)
    export.module.to("cuda", torch.float16, memory_format=torch.channels_last)
    return torch.compile(export.call, mode="reduce-overhead", dynamic=False)


def compile_ahead(name, shape):
    """Fill PyTorch's cache on disk while the farm builds."""
    compiled(name)(*map(_for_torch, _half_feed(name, shape).values()))


def time_against_torch(name, folder, model):
    """Median ms, by shape and by where the tensors are. Every call ends with the GPU done."""
    import torch

    engine, module, medians = Engine.load(folder), compiled(name), {}
    halved = ort.in_half(model) if ort.is_installed() else None
    for shape in models.fixed_shapes(name):
        host = _half_feed(name, shape)
        device = {key: torch.from_numpy(array).cuda() for key, array in host.items()}
        tensors = list(map(_for_torch, host.values()))
        ways = {
            ("host", "engine"): partial(engine.run, host),
            ("host", "torch"): _from_the_host(module, host, tensors),
            ("device", "engine"): partial(engine.run, device),
            ("device", "torch"): partial(_on_the_device, module, tensors, torch.cuda.current_stream()),
        }
        if halved:
            own = {key: tensor.clone() for key, tensor in device.items()}
            replay = ort.replayed(halved, own, torch.zeros_like(engine.run(device)["output"]))
            ways["host", "onnxruntime"] = _from_the_host(replay, host, list(own.values()))
            ways["device", "onnxruntime"] = replay
        for call in [*ways.values()] * 5:
            call()
        for (place, way), call in ways.items():
            if place == "host" and way != "engine":
                assert _error(engine.run(host)["output"], call()) < 0.05, way
        settle()
        times = {way: [] for way in ways}
        for _ in range(ROUNDS):
            for way, call in ways.items():
                times[way] += [_ms(call) for _ in range(CALLS)]
        medians[shape] = {way: float(np.median(taken)) for way, taken in times.items()}
    return medians


def _on_the_device(module, tensors, stream):
    output = module(*tensors)
    stream.synchronize()
    return output


def _from_the_host(module, host, tensors):
    """Through pinned buffers that are made once. The next call overwrites the result."""
    import torch

    sources = [torch.from_numpy(array) for array in host.values()]
    pinned = [source.pin_memory() for source in sources]
    staged = [source.cuda() for source in sources]
    result, stream = module(*tensors).cpu().pin_memory(), torch.cuda.current_stream()

    def serve():
        for source, buffer, stage, tensor in zip(sources, pinned, staged, tensors, strict=True):
            if source.nbytes > 1 << 20:
                buffer.copy_(source)  # on all cores
            else:
                buffer.numpy()[...] = source.numpy()
            if tensor.is_contiguous():
                tensor.copy_(buffer, non_blocking=True)
            else:  # channels last, which the GPU rearranges far faster than the host
                tensor.copy_(stage.copy_(buffer, non_blocking=True))
        result.copy_(module(*tensors), non_blocking=True)
        stream.synchronize()
        return result.numpy()

    return serve


def _half_feed(name, shape):
    feed = models.feed(name, shape)
    return {
        key: array.astype(np.float16) if array.dtype.kind == "f" else array for key, array in feed.items()
    }


def _for_torch(array):
    import torch

    tensor = torch.from_numpy(array).cuda()
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def _error(found, right):
    if found.shape != right.shape or not np.isfinite(found).all():
        return math.inf
    right = right.astype(np.float32)
    return float(np.linalg.norm(found - right) / np.linalg.norm(right))


def _ms(call):
    start = time.perf_counter()
    call()
    return 1e3 * (time.perf_counter() - start)
