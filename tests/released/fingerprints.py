"""What each model of the corpus and the examples turns into: its cache key and its converted graph.

Of the files in this folder, only this one imports internal modules.
"""

import hashlib
import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from unittest import mock

import onnx

from farm import FarmError
from farm.client.lookup import request_key
from farm.host import tensorrt_api
from farm.records.request import Request
from farm.records.spec import CONVERTER_VERSION, BuilderOptions, GraphOptions
from farm.settings import Settings
from farm.submit.preparation import Preparer
from farm.workers.convert import convert
from farm.workers.convert.repairs.control_flow import short_loops
from tests.support import slicing
from tests.support.custom_cases import CUSTOM_CASES
from tests.support.flow_cases import FLOW_CASES
from tests.support.fused_examples import FUSED
from tests.support.join_examples import RACING, SAFE
from tests.support.lowerings import LOWERINGS
from tests.support.matmul_examples import MATMULS
from tests.support.precision_examples import OVERFLOWING, SCAN, SENSITIVE
from tests.support.quantized_examples import EXACT, ROUNDED, TIES
from tests.support.repair_cases import CASES
from tests.support.sign_examples import AT_RISK, NOT_AT_RISK
from tests.support.tasks import CORPUS, make_task

RECORDED = Path(__file__).with_name("data") / "fingerprints.json"


@dataclass(frozen=True)
class Case:
    write: Callable  # takes an empty folder, and returns a task
    options: dict = field(default_factory=dict)  # of `Farm.submit`
    release: tuple | None = None  # of TensorRT-RTX, for a repair that only some releases need
    keeps_loops: bool = False  # for a repair that a Loop needs only if it is too long to write out


def all_cases(corpora=()):
    cases = {}
    for corpus in (CORPUS, *corpora):
        for model in sorted(corpus.glob("*/model.onnx")):
            name, write = f"{corpus.name}/{model.parent.name}", partial(_corpus_task, model)
            cases |= {name: Case(write), f"{name} fp16": Case(write, {"precision": "fp16"})}
    halves = SENSITIVE | OVERFLOWING | {"scan": SCAN}
    sliced = {f"{make.__name__}-{n}": make(n) for make in (slicing.slices, slicing.splits) for n in range(4)}
    for group, examples, options, release in (
        ("repairs", CASES, {}, None),
        ("flow", FLOW_CASES, {}, None),
        ("custom", CUSTOM_CASES, {}, None),
        ("lowerings", LOWERINGS, {}, None),
        ("fused", FUSED, {}, None),
        ("quantized-exact", EXACT, {}, None),
        ("quantized-rounded", ROUNDED, {}, None),
        ("quantized-ties", TIES, {}, None),
        ("fp16", halves, {"precision": "fp16"}, None),
        ("bf16", halves, {"precision": "bf16"}, None),
        ("products", MATMULS, {"tf32": False}, None),
        ("joins", RACING | SAFE, {}, (1, 6)),
        ("signs", AT_RISK | NOT_AT_RISK, {}, None),
        ("slicing", sliced, {}, None),
    ):
        cases |= {f"{group}/{name}": Case(made.task, options, release) for name, made in examples.items()}
    return cases | {
        f"long-flow/{name}": Case(made.task, keeps_loops=True) for name, made in FLOW_CASES.items()
    }


def versions():
    """With other versions than these, a model may rightly give another graph."""
    return {"converter": CONVERTER_VERSION, "tensorrt": tensorrt_api.load("rtx").version}


def fingerprint(case, text_file=None):
    """`text_file` gets the converted graph, to be read when a fingerprint differs."""
    with tempfile.TemporaryDirectory(prefix="farm-") as name:
        folder = Path(name)
        task = case.write(folder)
        found = {"given": _digest(*(path.read_bytes() for path in (task.model, *task.samples)))}
        for make in (partial(_key, folder), partial(_conversion, text_file)):
            try:
                found |= make(task, case)
            except FarmError as error:
                found.setdefault("errors", []).append([error.code, error.message, error.hint])
            except Exception as error:  # a corpus of open faults may hold one that crashes
                found.setdefault("errors", []).append(["crash", repr(error), ""])
        text = json.dumps(found).replace(name, "FOLDER").replace(str(task.model.parent), "FOLDER")
    return json.loads(text)


def brief(found):
    """The part of a fingerprint that must not change unannounced. Names and wording may."""
    return {
        "given": found["given"],
        "request_key": found.get("request_key"),
        "graph": found.get("graph", "refused"),
    }


def write(path, fingerprints):
    """A line for each case, so that a diff shows which ones changed."""
    lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(found)}" for name, found in fingerprints.items())
    path.write_text(f'{{"versions": {json.dumps(versions())}, "cases": {{\n{lines}\n}}}}\n', encoding="utf-8")


def read(path):
    return json.loads(path.read_bytes())


def _corpus_task(model, folder):
    return make_task(folder / "build", model, sorted(model.with_name("samples").iterdir()))


def _key(folder, task, case):
    """The key that a submit gives, which also covers how the samples are read and kept."""
    request = Request.of({"model": task.model, "samples": task.samples, "target": "rtx", **case.options})
    preparer = Preparer(Settings(home=folder / "home"), folder, lambda name: ())
    return {"request_key": request_key(preparer.prepare(request).spec)}


def _conversion(text_file, task, case):
    graph = GraphOptions(precision=case.options.get("precision", "model"))
    builder = BuilderOptions(tf32=case.options.get("tf32", True))
    task = make_task(task.folder, task.model, task.samples, graph=graph, builder=builder)
    api = tensorrt_api.load("rtx")
    with (
        mock.patch.object(api, "release", case.release or api.release),
        mock.patch.object(short_loops, "_MOST_NODES", 0 if case.keeps_loops else short_loops._MOST_NODES),
    ):
        conversion = convert(task)
    found = {
        "signature": conversion.signature.to_json(),
        "repairs": [[repair.name, repair.count] for repair in conversion.repairs],
        "bindings": [binding.to_json() for binding in conversion.bindings],
        "warnings": conversion.warnings,
    }
    if conversion.model_file is None:
        return found | {"onnx": "untouched", "graph": "untouched"}
    model = onnx.load(conversion.model_path(task))
    if text_file:
        text_file.parent.mkdir(parents=True, exist_ok=True)
        text_file.write_text(onnx.printer.to_text(model), encoding="utf-8")
    files = (task.folder / name for name in sorted(conversion.files))
    return found | {"onnx": _digest(*map(Path.read_bytes, files)), "graph": structure_of(model)}


def structure_of(model):
    """A digest of what the outputs compute, without inner names, the nodes' order or inferred shapes."""
    ends = [[(end.name, str(end.type)) for end in ends] for ends in (model.graph.input, model.graph.output)]
    opsets = sorted((opset.domain, opset.version) for opset in model.opset_import)
    functions = [function.SerializeToString() for function in model.functions]
    return _digest(ends, opsets, functions, _outputs_of(model.graph, {}, 0))


def _outputs_of(graph, outer, depth):
    values = outer | {"": ""} | {tensor.name: _tensor(tensor) for tensor in graph.initializer}
    values |= {end.name: _digest(depth, n, values.get(end.name)) for n, end in enumerate(graph.input)}
    for node in graph.node:
        attributes = sorted((given.name, _attribute(given, values, depth)) for given in node.attribute)
        made = _digest(node.domain, node.op_type, attributes, [values[name] for name in node.input])
        values |= {name: _digest(made, n) for n, name in enumerate(node.output) if name}
    return [values[end.name] for end in graph.output]


def _attribute(attribute, values, depth):
    if attribute.HasField("g"):
        return _outputs_of(attribute.g, values, depth + 1)
    return _tensor(attribute.t) if attribute.HasField("t") else attribute.SerializeToString()


def _tensor(tensor):
    array = onnx.numpy_helper.to_array(tensor)
    return _digest(
        tensor.data_type, array.shape, array.tolist() if array.dtype == object else array.tobytes()
    )


def _digest(*parts):
    digests = (hashlib.sha256(p if isinstance(p, bytes) else repr(p).encode()).digest() for p in parts)
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16]
