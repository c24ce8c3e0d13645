"""The accuracy of the farm's int8 and fp8 graphs beside onnxruntime's, on inputs that no tool saw.

    python benchmarks/quantization_models.py FOLDER --photos DIR
    python -m benchmarks.quantization FOLDER [NAME...] [--only REGEX] [--modelopt PYTHON]

All graphs run in onnxruntime on the CPU, unoptimized. The farm calibrates on half of samples/ and holds
out the rest. The others calibrate on all of it. `--memory` gives the farm's peak for 16 and 160 samples.
"""

import argparse
import logging
import re
import resource
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from farm.errors import FarmError
from farm.records.request import Request
from farm.settings import Settings
from farm.submit.preparation import Preparer
from farm.workers.convert import CONVERT
from farm.workers.graph.reference import Reference
from farm.workers.pipeline.driver import Pipeline
from farm.workers.pipeline.stage import Host
from farm.workers.pipeline.task import BuildTask
from farm.workers.preview import local_task
from farm.workers.stages import STAGES

_BUDGETS = {"minilm": "cosine=0.99", "resnet50": "top1=0.95", "vit": "top1=0.95"}
_FP8_BUDGETS = _BUDGETS | {"minilm": "cosine=0.995"}
_LAYERS = ("MatMul", "Gemm", "Conv")
_MODELOPT = """
import sys, numpy
from modelopt.onnx.quantization import quantize
from onnxruntime.quantization import CalibrationDataReader
mode, model, output, *samples = sys.argv[1:]
class Reader(CalibrationDataReader):
    def rewind(self): self.feeds = (dict(numpy.load(path)) for path in samples)
    def get_first(self): return dict(numpy.load(samples[0]))
    def get_next(self): return next(self.feeds, None)
reader = Reader()
reader.rewind()
quantize(model, mode, calibration_data_reader=reader, calibration_eps=["cpu"], output_path=output,
         high_precision_dtype="fp32")
"""


def by_farm(precision: str, budget: str, model: Path, samples: Sequence[Path], scratch: Path) -> Path:
    settings = Settings.load()
    request = Request.of({"model": model, "samples": samples, "precision": precision, "budget": budget})
    with Preparer(settings, scratch, lambda _: ()) as preparer:
        prepared = preparer.prepare(request)
    pipeline = Pipeline(STAGES, local_task(prepared.spec, model, prepared.samples, scratch, settings), Host())
    with redirect_stdout(None):
        pipeline.run(before=CONVERT)
    return pipeline[BuildTask].model


def by_onnxruntime(method: str | None, model: Path, samples: Sequence[Path], scratch: Path) -> Path:
    """A method adds the farm's advantages: only layers with weights, by channel, and float results."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        def __len__(self) -> int:
            return len(samples)

        def set_range(self, start_index: int, end_index: int) -> None:
            self.feeds = (dict(np.load(path)) for path in samples[start_index:end_index])

        def get_next(self) -> Any:
            return next(self.feeds, None)

    proto = onnx.load(model)
    # One sample at a time, or its histograms refuse samples of different lengths.
    options: dict[str, Any] = {"extra_options": {"ActivationSymmetric": True, "CalibStridedMinMax": 1}}
    if method:
        proto = onnx.version_converter.convert_version(proto, 17)  # a scale for each channel needs 13
        weights = {weight.name for weight in proto.graph.initializer}
        options |= {
            "per_channel": True,
            "calibrate_method": quantization.CalibrationMethod[method],
            "op_types_to_quantize": list(_LAYERS),
            "nodes_to_quantize": [
                n.name for n in proto.graph.node if n.op_type in _LAYERS and n.input[1] in weights
            ],
        }
        options["extra_options"] |= {
            "OpTypesToExcludeOutputQuantization": list(_LAYERS),
            "QuantizeBias": False,
        }
    onnx.save(proto, scratch / "float.onnx")
    with redirect_stdout(None):
        quantization.quantize_static(scratch / "float.onnx", scratch / "model.onnx", Reader(), **options)
    return scratch / "model.onnx"


def by_modelopt(python: Path, mode: str, model: Path, samples: Sequence[Path], scratch: Path) -> Path:
    """Its defaults, but that what it does not quantize stays in fp32, as in the farm."""
    command = [python, "-c", _MODELOPT, mode, model, scratch / "model.onnx", *samples]
    ran = subprocess.run(command, capture_output=True, text=True)
    if ran.returncode:
        raise ValueError(ran.stderr.strip().splitlines()[-1])
    return scratch / "model.onnx"


def tools(
    name: str, modelopt: Path | None
) -> Iterator[tuple[str, Callable[[Path, Sequence[Path], Path], Path]]]:
    yield f"farm int8, {_BUDGETS[name]}", partial(by_farm, "int8", _BUDGETS[name])
    yield "farm int8, every layer", partial(by_farm, "int8", "error=1")
    yield f"farm fp8, {_FP8_BUDGETS[name]}", partial(by_farm, "fp8", _FP8_BUDGETS[name])
    yield "onnxruntime int8, symmetric defaults", partial(by_onnxruntime, None)
    for method in ("MinMax", "Percentile"):
        yield f"onnxruntime int8, tuned, {method}", partial(by_onnxruntime, method)
    for mode in ("int8", "fp8") if modelopt else ():
        yield f"ModelOpt {mode}", partial(by_modelopt, modelopt, mode)


def with_float_weights(model: Path) -> onnx.ModelProto:
    """The same numbers. onnxruntime would dequantize the weights in every run."""
    proto = onnx.load(model)
    stored = {weight.name: weight for weight in proto.graph.initializer}
    stored |= {n.output[0]: n.attribute[0].t for n in proto.graph.node if n.op_type == "Constant"}
    for node in [n for n in proto.graph.node if n.op_type == "QuantizeLinear" and n.input[0] in stored]:
        arrays = {name: onnx.numpy_helper.to_array(stored[name]) for name in node.input}
        [codes] = ReferenceEvaluator(node).run(None, arrays)
        stored[node.output[0]] = onnx.numpy_helper.from_array(codes)
        proto.graph.node.remove(node)
    for node in [n for n in proto.graph.node if n.op_type == "DequantizeLinear" and n.input[0] in stored]:
        codes, step, *zero = (onnx.numpy_helper.to_array(stored[n]).astype(np.float32) for n in node.input)
        axis = next((a.i for a in node.attribute if a.name == "axis"), 1) % max(codes.ndim, 1)
        shape = [-1 if own == axis else 1 for own in range(codes.ndim)]
        weights = (codes - (zero[0].reshape(shape) if zero else 0)) * step.reshape(shape)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(weights), node.output[0]))
        proto.graph.node.remove(node)
    return proto


def outputs_of(model: Path, inputs: Sequence[Path]) -> Any:
    return rows_of(Reference(model, edited=with_float_weights(model)).run, inputs)


def rows_of(run: Callable[[dict[str, Any]], dict[str, Any]], inputs: Sequence[Path]) -> Any:
    """A row for each image, or for each token that is not padding."""
    rows = []
    for path in inputs:
        feed = dict(np.load(path))
        [output] = run(feed).values()
        rows.append(output[feed["attention_mask"] == 1] if "attention_mask" in feed else output)
    return np.concatenate(rows).astype(np.float64)


def scores(expected: Any, actual: Any) -> str:
    norm = np.linalg.norm
    cosine = np.mean((expected * actual).sum(1) / norm(expected, axis=1) / norm(actual, axis=1))
    top1 = np.mean(expected.argmax(1) == actual.argmax(1))
    return f"{cosine:.4f} | {top1:.3f} | {norm(actual - expected) / norm(expected):.3f}"


def quantized_layers(model: Path) -> int:
    graph = onnx.load(model, load_external_data=False).graph
    stored = {weight.name for weight in graph.initializer}
    stored |= {n.output[0] for n in graph.node if n.op_type == "QuantizeLinear" and n.input[0] in stored}
    weights = {n.output[0] for n in graph.node if n.op_type == "DequantizeLinear" and n.input[0] in stored}
    return sum(node.op_type in _LAYERS and node.input[1] in weights for node in graph.node)


def peak_memory(model: Path, samples: Sequence[Path]) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        by_farm("int8", "error=1", model, samples, Path(scratch))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(_BUDGETS))
    parser.add_argument("--only", default="", help="the rows whose tool matches this")
    parser.add_argument(
        "--modelopt", type=Path, help="the Python of an environment with nvidia-modelopt[onnx]"
    )
    parser.add_argument("--most", type=int, help="of the samples, and of the unseen inputs")
    parser.add_argument("--memory", action="store_true")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    for name in arguments.names:
        model = arguments.folder / name / "model.onnx"
        samples, unseen = (
            sorted((model.parent / part).iterdir())[: arguments.most] for part in ("samples", "unseen")
        )
        if arguments.memory:
            for count in (16, 160):
                with ProcessPoolExecutor(1) as pool:
                    peak = pool.submit(peak_memory, model, (samples + unseen)[:count]).result()
                print(f"{name}, {count} samples: {peak} MiB")
            continue
        print("| Model | Tool | Layers | Cosine | Top 1 | Error |")
        expected = outputs_of(model, unseen)
        for label, quantize in (
            tool for tool in tools(name, arguments.modelopt) if re.search(arguments.only, tool[0])
        ):
            with tempfile.TemporaryDirectory() as scratch:
                try:
                    made = quantize(model, samples, Path(scratch))
                except (FarmError, ValueError) as error:
                    print(f"| {name} | {label} | fails: {str(error).splitlines()[0]} |", flush=True)
                    continue
                found = f"{quantized_layers(made)} | {scores(expected, outputs_of(made, unseen))}"
                print(f"| {name} | {label} | {found} |", flush=True)


if __name__ == "__main__":
    main()
