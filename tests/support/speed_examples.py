"""Models in the forms that the converter makes faster, and near misses that it must leave."""

import numpy as np

from farm.records.spec import GraphOptions
from tests.support.engines import write_model
from tests.support.tasks import make_task


def attention(shut="-3.4028235e38", end="y = MatMul(g, x)"):
    return f"""(float[n, 2, 16, 32] x, bool[n, 1, 1, 16] keep) => (float[n, 2, 16, 32] y)
        <float s = {{0.42}}, float zero = {{0}}, float shut = {{{shut}}}> {{
        q = Mul(x, s) t = Transpose<perm=[0, 1, 3, 2]>(x) k = Mul(s, t) scores = MatMul(q, k)
        bias = Where(keep, zero, shut) masked = Add(scores, bias) p = Softmax(masked)
        nan = IsNaN(p) g = Where(nan, zero, p) {end} }}"""


def gelu(nodes, root="1.4142135"):
    return f"""(float[n, 16, 32] x) => (float[n, 16, 32] y)
        <float root = {{{root}}}, float one = {{1}}, float half = {{0.5}}> {{
        m = MatMul(x, w) h = Add(m, bias) {nodes} }}"""


def convolution(attributes, height="20"):
    return f"(float[n, 3, {height}, 17] x) => (float[n, 8, a, b] y) {{ y = Conv<{attributes}>(x, w, bias) }}"


SPELT_OUT = "d = Div(h, root) e = Erf(d) a = Add(one, e) p = Mul(h, a) y = Mul(p, half)"
DENSE = {"w": (32, 32), "bias": (32,)}

# The repair, how often it applies, the graph, and its weights' shapes.
FORMS = {
    "attention": ("faster-attention", 2, attention(), {}),
    "attention with an infinite mask": ("faster-attention", 1, attention(shut="-inf"), {}),
    "gelu": ("faster-gelu", 1, gelu("y = Gelu(h)"), DENSE),
    "gelu spelt out": ("faster-gelu", 1, gelu(SPELT_OUT), DENSE),
    "another error function": ("faster-gelu", 0, gelu(SPELT_OUT, root="1.42"), DENSE),
    "gelu from tanh": ("faster-gelu", 0, gelu('y = Gelu<approximate="tanh">(h)'), DENSE),
}
FORMS |= {
    f"{kernel} with {attributes}, {height} high": (
        "faster-convolution",
        count,
        convolution(attributes, height),
        {"w": (8, 3, *kernel), "bias": (8,)},
    )
    for count, kernel, attributes, height in [
        (1, (7, 7), "strides=[2, 2], pads=[3, 3, 3, 3]", "20"),
        (1, (3, 5), "strides=[2, 2], pads=[0, 1, 1, 0]", "21"),
        (1, (6, 6), "strides=[2, 2], pads=[2, 2, 2, 2]", "20"),
        (0, (4, 4), "strides=[2, 2]", "20"),
        (0, (3, 3), "strides=[2, 2]", "height"),
        (0, (3, 3), "strides=[2, 2], dilations=[2, 2]", "20"),
    ]
}


def example_task(name, folder, precision="fp16"):
    _, _, graph, shapes = FORMS[name]
    random = np.random.default_rng(0)
    weights = {key: random.standard_normal(shape, np.float32) / 3 for key, shape in shapes.items()}
    model = write_model(folder / "model.onnx", graph, **weights)
    sizes = graph[graph.index("[n, ") + 4 : graph.index("]")].replace("height", "20")
    feed = {"x": random.standard_normal((2, *map(int, sizes.split(","))), np.float32)}
    if "keep" in graph:
        feed["keep"] = np.arange(16) < np.array([9, 16]).reshape(2, 1, 1, 1)
    np.savez(folder / "sample.npz", **feed)
    options = GraphOptions(precision=precision)
    return make_task(folder / "build", model, [folder / "sample.npz"], graph=options)
