"""Small float models to quantize, each with a trait that real ones have, and tasks for them."""

from dataclasses import replace

import numpy as np
import onnx

from farm.records.spec import GraphOptions
from farm.workers.convert import CONVERT
from farm.workers.pipeline.driver import Pipeline
from farm.workers.pipeline.stage import Host
from farm.workers.pipeline.task import BuildTask
from farm.workers.stages import STAGES
from tests.support.padding import text_feed, write_encoder
from tests.support.rewrites import written
from tests.support.tasks import make_task

WIDTH = 32


def normal(seed, *shape, scale=1.0):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(np.float32)


def matrix(seed):
    return normal(seed, WIDTH, WIDTH, scale=WIDTH**-0.5)


def rows(seed):
    return {"x": normal([1, seed], 16, WIDTH)}


def chain(body, outputs=f"float[n, {WIDTH}] y", **weights):
    named = {name: matrix(number) for number, name in enumerate(("a", "b", "c", "d")) if f", {name})" in body}
    return written(f"(float[n, {WIDTH}] x) => ({outputs}) {{ {body} }}", {}, **named | weights).model


def perceptron():
    return chain(
        "p = MatMul(x, a) h = Relu(p) y = Gemm<transB=1, alpha=0.5>(h, w, bias)",
        w=matrix(9),
        bias=matrix(8)[0],
    )


def with_outliers():
    """A few channels are far off centre or far larger, as after a transformer's normalizations."""
    gains, offsets = np.ones(WIDTH, np.float32), np.zeros(WIDTH, np.float32)
    gains[:2], offsets[5] = 100, 300
    body = "g = Mul(x, gains) h = Add(g, offsets) p = MatMul(h, w) y = Add(p, bias)"
    weights = matrix(0) / gains[:, None]
    return chain(body, gains=gains, offsets=offsets, w=weights, bias=-offsets @ weights)


def with_a_fragile_layer():
    """The layer that makes `frail` takes the difference of large numbers, which no scale can keep."""
    body = """p = MatMul(x, a) s = ReduceMean(p, last) big = Mul(s, far) h = Add(p, big)
        frail = MatMul(h, w) q = MatMul(frail, c) y = MatMul(q, d)"""
    model = chain(body, last=np.array([1]), far=np.float32(300), w=matrix(1) - matrix(1).mean(axis=0))
    for node in model.graph.node:
        node.name = node.output[0]
    return model


def convolutions():
    text = """(float[n, 4, 12, 12] x) => (float[n, 16] y) {
        p = Conv<pads=[1, 1, 1, 1]>(x, a, bias) h = Relu(p) q = Conv<group=4, strides=[2, 2]>(h, b)
        line = Reshape(q, sizes) r = Conv(line, c) y = Flatten(r) }"""
    weights = {"a": normal(0, 16, 4, 3, 3), "b": normal(1, 16, 4, 3, 3), "c": normal(2, 16, 16, 25)}
    return written(text, {}, bias=normal(3, 16), sizes=np.array([0, 16, 25]), **weights).model


def images(seed):
    return {"x": normal([2, seed], 2, 4, 12, 12) * np.float32([1, 30, 1, 1]).reshape(4, 1, 1) + 1}


def encoder(folder):
    folder.mkdir(parents=True, exist_ok=True)
    write_encoder(folder / "encoder.onnx")
    return onnx.load(folder / "encoder.onnx")


def texts(seed):
    return text_feed(3, 12, seed)


def write_samples(folder, feed=rows, count=16):
    folder.mkdir(parents=True, exist_ok=True)
    for seed in range(count):
        np.savez(folder / f"{seed}.npz", **feed(seed))
    return [folder / f"{seed}.npz" for seed in range(count)]


def task_for(folder, model, precision="int8", *budget, feed=rows, count=16, target="rtx", **options):
    """Two of the samples are for verification."""
    samples = write_samples(folder / "samples", feed, count)
    onnx.save(model, folder / "model.onnx")
    graph = GraphOptions(precision=precision, budget=budget, **options)
    task = make_task(folder / "build", folder / "model.onnx", samples, target, graph=graph)
    return replace(task, spec=task.spec.model_copy(update={"spare_samples": max(count - 2, 0)}))


def quantized(task):
    """The task for the quantized model, and what was found on the way."""
    pipeline = Pipeline(STAGES, task, Host())
    result = pipeline.run(before=CONVERT)
    return pipeline[BuildTask], result


def wide_perceptron(layers=8):
    """Enough work for a GPU that its time does not vanish beside a call's own."""
    body = " ".join(f"p{n} = MatMul(h{n}, w{n % 2}) h{n + 1} = Tanh(p{n})" for n in range(layers))
    text = f"""(float[1024, {WIDTH}] x) => (float[1024, {WIDTH}] y) {{
        h0 = MatMul(x, up) {body} y = MatMul(h{layers}, down) }}"""
    sizes = {"up": (WIDTH, 2048), "w0": (2048, 2048), "w1": (2048, 2048), "down": (2048, WIDTH)}
    weights = {name: normal(n, *size, scale=size[0] ** -0.5) for n, (name, size) in enumerate(sizes.items())}
    return written(text, {}, **weights).model


def wide_rows(seed):
    return {"x": normal([3, seed], 1024, WIDTH)}
