"""Small valid models, composed from a seed out of operators, control flow and dynamic shapes."""

import os
from itertools import count

import numpy as np
import onnx
import onnxruntime

from tests.support.generated import control, layers, selections  # noqa: F401
from tests.support.generated.writing import Tensor, Writer

_SAMPLES = 3


def write_generated(seed, folder):
    """Write `model.onnx` and `samples/`. A draw must run in onnxruntime, to finite numbers."""
    for attempt in count():
        model, feeds = _draw(np.random.default_rng([seed, attempt]))
        if _is_valid(model, feeds):
            break
    (folder / "samples").mkdir(parents=True)
    onnx.save(model, folder / "model.onnx")
    for index, feed in enumerate(feeds):
        np.savez(folder / "samples" / f"{index}.npz", **feed)
    return folder


def _draw(random):
    w = Writer(random)
    names = w.pick(["n"], ["n", 4], ["n", 8], ["n", "t", 8], ["n", "t", 4], ["n", 3, "h", "w"], ["n", 4, "t"])
    shape = tuple(w.between(4, 7) if isinstance(size, str) and w.chance(0.25) else size for size in names)
    w.pool += [Tensor("x", shape), Tensor("other", shape)]
    results = [w.chain(w.pool[0], w.between(2, 6))]
    if w.chance(0.25):
        results.append(w.chain(w.pick(*w.pool), w.between(1, 2)))
    outputs = [Tensor(w.op("Identity", result), result.shape) for result in results]
    given = {"x": (np.float32, shape), "other": (np.float32, shape), "flag": (np.bool_, ())}
    given = {name: kind for name, kind in given.items() if name in w.read}
    inputs = [
        onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), sizes)
        for name, (dtype, sizes) in given.items()
    ]
    graph = onnx.helper.make_graph(w.nodes, "generated", inputs, [t.declared() for t in outputs], w.weights)
    model = onnx.helper.make_model(
        graph, ir_version=9, opset_imports=[onnx.helper.make_opsetid("", w.pick(18, 20))]
    )
    feeds = []
    for index in range(_SAMPLES):
        least = {"n": 1} if index == 0 and w.chance(0.5) else {}
        sizes = [s if isinstance(s, int) else least.get(s, w.between(3, 6) + 2 * index) for s in shape]
        feed = {name: random.normal(size=sizes).astype("f") for name in ("x", "other")}
        feeds.append({name: (feed | {"flag": np.array(index % 2 == 0)})[name] for name in given})
    return model, feeds


def _is_valid(model, feeds):
    """In a process of its own, since onnxruntime aborts on some, such as an LSTM of an empty batch."""
    if (child := os.fork()) == 0:
        os._exit(not _runs(model, feeds))
    return os.waitpid(child, 0)[1] == 0


def _runs(model, feeds):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        onnx.checker.check_model(model, full_check=True)
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        results = [array for feed in feeds for array in session.run(None, feed)]
    except Exception:  # onnxruntime's errors share no base class
        return False
    return any(array.size for array in results) and all((np.abs(array) < 1e4).all() for array in results)
