"""A small attention model, with and without the things that make padding unsafe, and traffic for it."""

from collections import Counter

import numpy as np

from farm.records.shape_request import Observation
from tests.support.engines import write_model

WIDTH = 16
MASKED = "m = Cast<to=1>(mask) off = Sub(one, m) low = Mul(off, shut) bias = Unsqueeze(low, axis1)"
SIZE = "shape = Shape<start=1>(ids) n = Cast<to=1>(shape)"


def write_encoder(path, head="y = Identity(h)", output=f"float[batch, seq, {WIDTH}] y", *, bias=MASKED):
    """`head` makes the output of `h`, the attention's result. `bias` is added to the scores."""
    random = np.random.default_rng(0)
    weights = {name: random.normal(size=(WIDTH, WIDTH)) / WIDTH**0.5 for name in ("wq", "wk")}
    weights |= {"table": random.normal(size=(50, WIDTH)), "gains": np.ones(300)}
    weights["gains"][37] = 1.01
    inputs = "int64[batch, seq] ids" + ", int64[batch, seq] mask" * ("mask" in bias + head)
    graph = f"""({inputs}) => ({output})
        <float one = {{1}}, float zero = {{0}}, float shut = {{-10000}}, int64[1] axis1 = {{1}},
         int64[1] axis2 = {{2}}, int64 first = {{0}}, int64 last = {{-1}}> {{
        x = Gather(table, ids) q = MatMul(x, wq) k = MatMul(x, wk) kt = Transpose<perm=[0, 2, 1]>(k)
        s = MatMul(q, kt) {bias} biased = Add(s, bias) p = Softmax(biased) h = MatMul(p, x) {head} }}"""
    return write_model(path, graph, **{name: array.astype(np.float32) for name, array in weights.items()})


def natural_lengths(count, seed=0, most=256):
    return np.random.default_rng(seed).lognormal(np.log(30), 0.7, count).round().clip(4, most).astype(int)


def traffic_of(shapes, names=("ids", "mask")):
    counts = Counter(tuple(map(int, shape)) for shape in shapes)
    return tuple(Observation(shapes=dict.fromkeys(names, shape), count=n) for shape, n in counts.items())


def text_feed(batch, length, seed=0):
    random = np.random.default_rng([batch, length, seed])
    lengths = np.append(length, random.integers(1, length, batch - 1, endpoint=True))
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    return {"ids": random.integers(0, 50, (batch, length)), "mask": mask}
