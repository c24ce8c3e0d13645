"""The accuracy of the farm's int8 and fp8 graphs beside onnxruntime's, on inputs that no tool saw.

    python benchmarks/quantization_models.py FOLDER
    python -m benchmarks.quantization FOLDER [NAME...] [--only TEXT]

All graphs run in onnxruntime on the CPU, unoptimized. The farm calibrates on half of samples/ and holds
out the rest. The others calibrate on all of it. `--memory` gives the farm's peak for 16 and 160 samples.
"""

import argparse
import logging
import resource
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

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
        feeds = (dict(np.load(path)) for path in samples)

        def get_next(self) -> Any:
            return next(self.feeds, None)

    proto = onnx.load(model)
    options: dict[str, Any] = {"extra_options": {"ActivationSymmetric": True}}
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
    quantization.quantize_static(scratch / "float.onnx", scratch / "model.onnx", Reader(), **options)
    return scratch / "model.onnx"


def tools(name: str) -> Iterator[tuple[str, Callable[[Path, Sequence[Path], Path], Path]]]:
    yield f"farm int8, {_BUDGETS[name]}", partial(by_farm, "int8", _BUDGETS[name])
    yield "farm int8, every layer", partial(by_farm, "int8", "error=1")
    yield f"farm fp8, {_FP8_BUDGETS[name]}", partial(by_farm, "fp8", _FP8_BUDGETS[name])
    yield "onnxruntime int8, symmetric defaults", partial(by_onnxruntime, None)
    for method in ("MinMax", "Percentile"):
        yield f"onnxruntime int8, tuned, {method}", partial(by_onnxruntime, method)


def outputs_of(model: Path, inputs: Sequence[Path]) -> Any:
    """A row for each image, or for each token that is not padding."""
    reference, rows = Reference(model), []
    for path in inputs:
        feed = dict(np.load(path))
        [output] = reference.run(feed).values()
        rows.append(output[feed["attention_mask"] == 1] if "attention_mask" in feed else output)
    return np.concatenate(rows).astype(np.float64)


def scores(expected: Any, actual: Any) -> str:
    norm = np.linalg.norm
    cosine = np.mean((expected * actual).sum(1) / norm(expected, axis=1) / norm(actual, axis=1))
    top1 = np.mean(expected.argmax(1) == actual.argmax(1))
    return f"{cosine:.4f} | {top1:.2f} | {norm(actual - expected) / norm(expected):.3f}"


def quantized_layers(model: Path) -> int:
    graph = onnx.load(model, load_external_data=False).graph
    stored = {weight.name for weight in graph.initializer}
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
    parser.add_argument("--only", default="", help="the rows whose tool has this text")
    parser.add_argument("--memory", action="store_true")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    for name in arguments.names:
        model = arguments.folder / name / "model.onnx"
        samples, unseen = (sorted((model.parent / part).iterdir()) for part in ("samples", "unseen"))
        if arguments.memory:
            for count in (16, 160):
                with ProcessPoolExecutor(1) as pool:
                    peak = pool.submit(peak_memory, model, (samples + unseen)[:count]).result()
                print(f"{name}, {count} samples: {peak} MiB")
            continue
        print("| Model | Tool | Layers | Cosine | Top 1 | Error | Seconds |")
        expected = outputs_of(model, unseen)
        for label, quantize in (tool for tool in tools(name) if arguments.only in tool[0]):
            with tempfile.TemporaryDirectory() as scratch:
                started = time.monotonic()
                try:
                    made = quantize(model, samples, Path(scratch))
                except (FarmError, ValueError) as error:
                    print(f"| {name} | {label} | fails: {str(error).splitlines()[0]} |", flush=True)
                    continue
                seconds = time.monotonic() - started
                found = f"{quantized_layers(made)} | {scores(expected, outputs_of(made, unseen))}"
                print(f"| {name} | {label} | {found} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
