"""Whether the judge passes a detector that is right in TF32, and fails one whose results were altered.

    python -m benchmarks.detector_verdicts FOLDER... [--candidates 8]

It needs no GPU, and folders that benchmarks.detectors wrote. A right candidate is the model with the operands
of its products cut to TF32 by code that shares nothing with the judge: the first rounds them all, the second
truncates those of convolutions, and the others truncate in a random half of the convolutions.
"""

import argparse
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from benchmarks.model_trials import task_for
from farm.workers.cases.making import Case
from farm.workers.pipeline.task import Conversion
from farm.workers.verify.arithmetic import Arithmetic
from farm.workers.verify.comparison import Comparison

Results = dict[str, np.ndarray]


def _changed(name: str, change: Callable[[np.ndarray], np.ndarray]) -> Callable[[Results], Results]:
    return lambda results: results | {name: change(results[name])} if name in results else {}


FAULTS: dict[str, Callable[[Results], Results]] = {
    "the best detection is lost": lambda results: {name: own[1:] for name, own in results.items()},
    "the last half is lost": lambda results: {name: own[: len(own) // 2] for name, own in results.items()},
    "the order is reversed": lambda results: {name: own[::-1] for name, own in results.items()},
    "the labels are a row late": _changed("labels", lambda own: np.roll(own, 1)),
    "the best one's label is wrong": _changed("labels", lambda own: own + 7 * (np.arange(len(own)) == 0)),
    "all labels are 1 too high": _changed("labels", lambda own: own + 1),
    "the boxes are 5% too large": _changed("boxes", lambda own: own * 1.05),
    "the boxes have x for y": _changed("boxes", lambda own: own[:, [1, 0, 3, 2]]),
    "the scores are 10% too low": _changed("scores", lambda own: own * 0.9),
    "the masks are a row late": _changed("masks", lambda own: np.roll(own, 1, axis=0)),
    "the masks are 10% too low": _changed("masks", lambda own: own * 0.9),
}


def in_tf32(path: Path, truncated_share: float, seed: int) -> bytes:
    model, random, nodes = onnx.load(path), np.random.default_rng(seed), []
    weights = {tensor.name: tensor for tensor in model.graph.initializer}

    def add(op: str, *inputs: str | float) -> str:
        names = [own if isinstance(own, str) else constant(own) for own in inputs]
        nodes.append(helper.make_node(op, names, [f"tf32_{len(nodes)}"]))
        return nodes[-1].output[0]

    def constant(value: float) -> str:
        nodes.append(helper.make_node("Constant", [], [f"tf32_{len(nodes)}"], value_float=float(value)))
        return nodes[-1].output[0]

    for node in model.graph.node:
        truncates = node.op_type.startswith("Conv") and random.random() < truncated_share
        for index in range(2 * (node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul"))):
            if (x := node.input[index]) in weights:
                bits = numpy_helper.to_array(weights[x]).view(np.uint32) + (0 if truncates else 0x1000)
                weights[x].CopyFrom(numpy_helper.from_array((bits & 0xFFFFE000).view(np.float32), x))
                continue
            size = add("Abs", x)
            exponent = add("Floor", add("Div", add("Log", add("Max", size, 1e-30)), np.log(2)))
            step = add("Pow", 2, add("Sub", exponent, 10))
            steps = add("Floor" if truncates else "Round", add("Div", size, step))
            node.input[index] = add("Mul", add("Mul", steps, step), add("Sign", x))
        nodes.append(onnx.NodeProto.FromString(node.SerializeToString()))
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return model.SerializeToString()


def results_of(model: bytes | Path, feeds: list[Results]) -> list[Results]:
    onnxruntime.set_default_logger_severity(3)  # it warns of each mask that is pasted
    session = onnxruntime.InferenceSession(model)
    names = [output.name for output in session.get_outputs()]
    return [dict(zip(names, session.run(None, feed), strict=True)) for feed in feeds]


def verdicts(folder: Path, candidates: int, scratch: Path) -> Iterator[tuple[str, str]]:
    task, model = task_for(folder, scratch), folder / "model.onnx"
    feeds = [dict(np.load(path)) for path in sorted((folder / "samples").iterdir())]
    shares = [0, 1, *[0.5] * (candidates - 2)]
    rights = [results_of(in_tf32(model, share, seed), feeds) for seed, share in enumerate(shares)]
    conversion = Conversion(signature=task.spec.signature)
    comparison = Comparison(task, conversion, "engine", Arithmetic("tf32", on_gpu=True))
    for feed, expected, *right in zip(feeds, results_of(model, feeds), *rights, strict=True):
        if not len(expected["scores"]):
            continue  # no fault would change it
        case = Case("a sample", feed.copy)
        draws = comparison.draws(case, expected)
        faulty = [(name, wrong) for name, fault in FAULTS.items() if (wrong := fault(right[0]))]
        for name, results in [*(("right", own) for own in right), *faulty]:
            alone = Comparison(task, conversion, "engine", Arithmetic("tf32", on_gpu=True))
            alone.add(case, expected, {"": results}, draws)
            yield name, alone.result().outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--candidates", type=int, default=8)
    arguments = parser.parse_args()
    for folder in arguments.folders:
        started, counts = time.monotonic(), dict[str, Counter[str]]()
        with tempfile.TemporaryDirectory() as scratch:
            for name, outcome in verdicts(folder, arguments.candidates, Path(scratch)):
                counts.setdefault(name, Counter())[outcome] += 1
        print(f"{folder.name}, {time.monotonic() - started:.0f} s")
        for name, own in counts.items():
            print(f"  {name}: " + ", ".join(f"{n} {outcome}" for outcome, n in own.most_common()), flush=True)


if __name__ == "__main__":
    main()
