"""Small models that TensorRT takes only in part, and bundles built from them."""

from dataclasses import replace

import numpy as np
import onnx
import onnx.parser

from farm.host import tensorrt_api
from farm.records.manifest import MANIFEST_FILE, Manifest
from farm.records.results import Toolchain
from farm.records.spec import GraphOptions
from farm.workers.convert import BlockedError
from farm.workers.convert.diagnosis.blockers import BlockedNode
from farm.workers.convert.opening import opened
from farm.workers.fallback import build_bundle
from farm.workers.job import run_pipeline
from farm.workers.pipeline.driver import Pipeline
from farm.workers.pipeline.stage import Host
from farm.workers.pipeline.task import Cure
from farm.workers.stages import STAGES
from tests.support.tasks import make_task

# onnxruntime has it; TensorRT has not, and the converter has no rewrite for it.
OUTSIDER = "com.microsoft.SampleOp"

SANDWICH = f"""(float[n,4,4] x) => (float[n,4,4] y, float[n,4,4] early) {{
    a = MatMul(x, w1)  early = Tanh(a)  b = Add(early, lift)
    c = {OUTSIDER}(b)
    d = MatMul(c, w2)  e = Add(d, early)  y = Relu(e)
}}"""
# The Resize cannot be built while `scales` is a float input, and what follows it has sizes that depend on it.
ZOOM = """(float[1,2,h,w] x, float[4] scales) => (float[1,2,?,?] y) {
    a = Neg(x)  b = Exp(a)  c = Sqrt(b)
    d = Resize<mode="nearest">(c, , scales)
    e = Tanh(d)  f = Mul(e, d)  y = Abs(f)
}"""
LABELS = """(float[n,4] x) => (string[n] label, float[n,4] scores) {
    a = MatMul(x, w1)  scores = Softmax(a)  best = ArgMax<axis=1, keepdims=0>(scores)
    names = Constant<value = string[4] {"ant", "bee", "cow", "doe"}>()
    label = Gather(names, best)
}"""
# TensorRT-RTX builds either loop, and fails on both with the Elu between them, unless that is repaired.
TWO_LOOPS = """(float[n,4] x) => (float[?,n,4] y) <int64 one = {1}, bool yes = {1}, float none = {0}> {
    a = Neg(x)  b = Tanh(a)  size = Shape(x)  turns = Gather(size, one)
    last, stack = Loop(turns, yes, b) <body = first (int64 i, bool go, float[?,4] s)
        => (bool on, float[?,4] t, float[?,4] piece) { on = Identity(go)  t = Tanh(s)  piece = Neg(t) }>
    start = Elu(stack)  grown = Shape(start)  again = Gather(grown, one)
    end = Loop(again, yes, start) <body = second (int64 j, bool more, float[?,?,4] u)
        => (bool m, float[?,?,4] v) {
        v = Tanh(u)  sum = ReduceSum<keepdims=0>(v)  m = Greater(sum, none) }>
    c = Neg(end)  d = Tanh(c)  y = Exp(d)
}"""
# In the middle of these lie types that TensorRT lacks, scalars, shape tensors, and data-dependent sizes.
CUT_CASES = (
    "bitshift-unpack",
    "dynamic-quantize-matmul-integer",
    "kv-cache-coupled-lengths",
    "nonzero-masked-assign",
    "resize-computed-scales",
    "shared-dim-name-differs",
    "uint8-intermediate-mask",
    "zero-d-input-and-output",
)


def weights():
    random = np.random.default_rng(0)
    made = {name: random.normal(size=(4, 4)).astype("f") / 2 for name in ("w1", "w2")}
    return made | {"lift": 5 * np.eye(4, dtype="f")}


def matrices(*counts):
    return [{"x": np.random.default_rng(n).normal(size=(n, 4, 4)).astype("f")} for n in counts]


def rows(*counts):
    return [{"x": np.random.default_rng(n).normal(size=(n, 4)).astype("f")} for n in counts]


def zooms(*pairs):
    return [
        {
            "x": np.random.default_rng(side).normal(size=(1, 2, side, side)).astype("f"),
            "scales": np.array([1, 1, scale, scale], "f"),
        }
        for side, scale in pairs
    ]


def write_example(folder, graph, feeds=(), opset=20):
    """Returns the model's file and the samples'."""
    imports = f'"": {opset}, "com.microsoft": 1, "ai.onnx.ml": 3, "acme": 1'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> model {graph}")
    read = {name for node in model.graph.node for name in node.input} | {v.name for v in model.graph.output}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, name) for name, array in weights().items() if name in read
    )
    for node in model.graph.node:
        node.name = f"to_{node.output[0]}"
    (folder / "samples").mkdir(parents=True)
    onnx.save(model, folder / "model.onnx")
    samples = [folder / "samples" / f"{number}.npz" for number in range(len(feeds))]
    for sample, feed in zip(samples, feeds, strict=True):
        np.savez(sample, **feed)
    return folder / "model.onnx", samples


def bundle_task(folder, graph, feeds=(), *, options=None, opset=20, **spec):
    model, samples = write_example(folder / "given", graph, feeds, opset)
    return make_task(
        folder / "out", model, samples, graph=GraphOptions(fallback=True, **options or {}), **spec
    )


def two_loops_task(folder):
    unrepaired = Cure("without", frozenset({"to_start"}), "elu-after-loop")
    return replace(bundle_task(folder, TWO_LOOPS, rows(2, 5)), cures=(unrepaired,))


def build_fetched(task):
    """Build, and make the task's folder like one that `fetch` writes."""
    result = run_pipeline(task)
    toolchain = Toolchain(flavour="rtx", version=tensorrt_api.load("rtx").version, converter=1)
    manifest = Manifest(
        **dict(result) | {"toolchain": toolchain},
        target="rtx",
        source="model.onnx",
        model_sha256="0" * 64,
        model=task.spec.model,
    )
    manifest.write(task.folder / MANIFEST_FILE)
    return manifest


def build_around(task, share):
    """A bundle of a model that would build whole, as if the node this far into it had been refused."""
    with opened(task) as context:
        context.tidy()
        names = [node.name for node in context.model.graph if node.op_type != "Constant"]
    name = names[int(share * (len(names) - 1))]
    blocked = BlockedNode(node=name, name=name, operator="any", cause="it is kept outside for a test")
    return build_bundle(Pipeline(STAGES, task, Host()), BlockedError("rtx", [blocked], [], []))


def layout(result):
    """Such as ["tensorrt 3", "onnxruntime 1"]."""
    return [f"{part.runs_in} {part.nodes}" for part in result.partition.parts]
