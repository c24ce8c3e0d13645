"""How often `farm diff --fail-if-slower 5%` fails an engine against itself, and one that is 10% slower.

    python -m benchmarks.diff_gate [--runs 20] [--cpu]

The slower engine has 22 layers for the other's 20. A plain timing of both says what that costs.
`--cpu` builds bundles and times them in onnxruntime, which tries the gate on that machine's noise.
"""

import argparse
import statistics
import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from farm import Engine, Farm
from farm.diff import diff

_LAYERS = {"baseline": 20, "slower": 22}


def write_model(path: Path, layers: int, rows: int, width: int, *, is_bundle: bool) -> Path:
    body = " ".join(f"p{n} = MatMul(h{n}, w) h{n + 1} = Tanh(p{n})" for n in range(layers))
    last = "com.microsoft.SampleOp" if is_bundle else "Identity"  # TensorRT lacks it
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 20, "com.microsoft": 1]>
        g (float[{rows}, 8] x) => (float[{rows}, 8] y) {{
            h0 = MatMul(x, up) {body} z = MatMul(h{layers}, down) y = {last}(z) }}""")
    for name, shape in {"up": (8, width), "w": (width, width), "down": (width, 8)}.items():
        weight = np.random.default_rng(0).normal(0, shape[0] ** -0.5, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    onnx.save(model, path)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--cpu", action="store_true")
    arguments = parser.parse_args()
    device, rows, width = ("cpu", 32, 256) if arguments.cpu else (0, 2048, 2048)
    feed = {"x": np.random.default_rng(1).normal(size=(rows, 8)).astype(np.float32)}
    with tempfile.TemporaryDirectory() as scratch:
        farm, folders = Farm(home=Path(scratch, "home")), {}
        for name, layers in _LAYERS.items():
            model = write_model(Path(scratch, f"{name}.onnx"), layers, rows, width, is_bundle=arguments.cpu)
            job = farm.submit(model, samples=feed, fallback=arguments.cpu).wait()
            folders[name] = job.fetch(Path(scratch, name))
        for name, folder in folders.items():
            with Engine.load(folder, device=device) as engine:
                plain = statistics.median(timeit.repeat(partial(engine.run, feed), number=1, repeat=2000))
            found = [
                diff(folders["baseline"], folder, fail_if_slower=0.05, device=device)
                for _ in range(arguments.runs)
            ]
            ratios = [own.latency[0].ratio for own in found]
            print(
                f"{name}: {1e3 * plain:.3f} ms alone; failed {sum(not own.passed for own in found)} of "
                f"{len(found)}; ratios {min(ratios):.3f} to {max(ratios):.3f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
