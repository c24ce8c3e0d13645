"""What `--pad auto` gains on natural traffic, and how `Engine` compares with `torch.compile`.

    python -m benchmarks.padding FOLDER [NAME...] [--requests 3000] [--measure WHAT...]

It needs a GPU, torch, torchvision, transformers and onnxscript. Models are exported, and built in fp16 by an
embedded farm, in FOLDER; a second run finds them there. With `onnxruntime-gpu`, its CUDA provider is
timed too. The exit status is 1 if a target is missed.
"""

import argparse
import json
import math
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks import padding_measures as measures
from benchmarks import padding_models as models
from benchmarks.architectures import to_onnx
from benchmarks.serving import PLANNING_REQUESTS, in_a_new_process, show
from farm import Farm
from farm.records.manifest import MANIFEST_FILE, Manifest
from farm.records.padding import Router

# Each with the engines that it needs.
MEASURES = {"accuracy": ["padded"], "traffic": ["padded", "by hand", "auto"], "torch": ["fixed"]}
_ROUNDING = 0.01  # of an output's norm; a wrong fill or cut moves it by tenths


def export(name, path):
    import torch

    with torch.no_grad():
        to_onnx(models.describe(name), path.with_suffix(".partial.onnx"))
    path.with_suffix(".partial.onnx").rename(path)


def build(name, folder, wanted):
    model, log = folder / f"{name}.onnx", folder / f"{name}.jsonl"
    if not model.exists():
        in_a_new_process(export, name, model)
    sample = models.feed(name, models.steps_by_hand(name)[0])
    counts = Counter(models.traffic(name, PLANNING_REQUESTS, seed=1))
    rows = ({"shapes": dict.fromkeys(sample, shape), "count": count} for shape, count in counts.items())
    log.write_text("".join(json.dumps(row) + "\n" for row in rows))

    def exactly(shapes):
        return [",".join(f"{key}:{'x'.join(map(str, shape))}" for key in sample) for shape in shapes]

    ways = {
        "padded": {"samples": [log, sample], "pad": "auto"},
        "by hand": {"samples": sample, "shapes": exactly(models.steps_by_hand(name))},
        "auto": {"samples": [log, sample]},
        "fixed": {"shapes": exactly(models.fixed_shapes(name)), "io_precision": "fp16"},
    }
    farm = Farm(home=folder / "farm")
    jobs = {
        way: farm.submit(model, precision="fp16", **options) for way, options in ways.items() if way in wanted
    }
    for way, job in jobs.items():
        job.wait().fetch(folder / name / way)
    return [(name, way, job.report) for way, job in jobs.items()]


def prepare(names, folder, ways):
    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(3 * len(names)) as pool:
        built = [pool.submit(build, name, folder, ways) for name in names]
        shapes = [(name, shape) for name in names for shape in models.fixed_shapes(name) if "fixed" in ways]
        list(pool.map(lambda work: in_a_new_process(measures.compile_ahead, *work), shapes))
    rows = [
        (name, way, len(report.profiles), f"{report.verification.level} {report.verification.outcome}",
         (folder / name / way / "model.plan").stat().st_size / 1e6, report.further_profile_bytes / 1e6,
         "; ".join(report.warnings))
        for done in built for name, way, report in done.result()
    ]  # fmt: skip
    show(
        ("Model", "Way", "Profiles", "Verification", "Plan, MB", "For further profiles, MB", "Warnings"), rows
    )


def report_steps(name, folder, requests):
    """On requests that the planner did not see."""
    manifest = Manifest.read(folder / MANIFEST_FILE)
    router, first = Router(manifest.profiles, manifest.padding), manifest.inputs[0].name
    shapes = models.traffic(name, requests, seed=2)
    routes = [(s, router.route({tensor.name: s for tensor in manifest.inputs}, {})) for s in shapes]
    sizes = np.array([(np.prod(shape), np.prod(to.shapes[first])) for shape, to in routes if to])
    served, waste = len(sizes) / requests, sizes[:, 1].sum() / sizes[:, 0].sum() - 1
    steps = ", ".join(f"{key} {dimension.sizes}" for key, dimension in manifest.padding.items())
    print(f"{name}: {steps} serve {served:.2%} of requests, and add {waste:.1%} to their elements\n")
    return {f"{name}: the steps serve 99% with at most 30% waste": served >= 0.99 and waste <= 0.3}


def report_traffic(name, folder, requests):
    times, loads = in_a_new_process(measures.time_traffic, name, folder, requests)
    rows = {
        way: (np.mean(ms), np.median(ms), np.percentile(ms, 99), max(ms), ms[0], loads[way])
        for way, ms in times.items()
    }
    columns = ("Mean, ms", "Median, ms", "p99, ms", "Worst, ms", "First call, ms", "Load, s")
    show(("Model", "Way", *columns), [(name, way, *(f"{n:.3f}" for n in row)) for way, row in rows.items()])
    (mean, median, p99, *_), by_hand, auto = (rows[way] for way in ("padded", "by hand", "auto"))
    gain, cost, tail = auto[0] / mean, mean / by_hand[0], p99 / median
    if name == "resnet50":  # whose requests differ in their work by far more than a factor of two
        return {f"{name}: {gain:.2f} times as fast as without --pad, at least 1.4": gain >= 1.4}
    return {
        f"{name}: {cost:.2f} of the time of padding by hand, at most 1.15": cost <= 1.15,
        f"{name}: {gain:.2f} times as fast as without --pad, at least 6": gain >= 6,
        f"{name}: p99 is {tail:.2f} times the median, at most 2": tail <= 2,
    }


def report_torch(name, folder):
    work = measures.time_against_torch, name, folder / name / "fixed", folder / f"{name}.onnx"
    rows = {
        (name, "x".join(map(str, shape)), place): [
            ms.get((place, way), math.nan) for way in ("engine", "torch", "onnxruntime")
        ]
        for shape, ms in in_a_new_process(*work).items()
        for place in ("host", "device")
    }
    columns = ("Model", "Shape", "Tensors", "Engine, ms", "torch.compile, ms", "onnxruntime, ms")
    show(columns, [(*row, *(f"{own:.3f}" for own in ms)) for row, ms in rows.items()])
    return {f"{' '.join(row)}: ahead of torch.compile": ms[0] < ms[1] for row, ms in rows.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(models.NAMES))
    parser.add_argument("--requests", type=int, default=3000, help="timed for each way of serving")
    parser.add_argument("--measure", nargs="+", choices=MEASURES, default=MEASURES)
    parser.add_argument("--prepare-only", action="store_true", help="build and compile, and time nothing")
    arguments = parser.parse_args()
    names, folder, met = arguments.names or models.NAMES, arguments.folder.absolute(), {}
    ways = {way for measure in arguments.measure for way in MEASURES[measure]}
    if not all((folder / name / way).exists() for name in names for way in ways):
        prepare(names, folder, ways)

    def check(name):
        return in_a_new_process(measures.worst_error, name, folder / name / "padded", folder / f"{name}.onnx")

    with ThreadPoolExecutor() as pool:
        for name, error in zip(
            names, pool.map(check, names) if "accuracy" in arguments.measure else (), strict=False
        ):
            met[f"{name}: the worst error at any size is {error:.4f} of the norm"] = error <= _ROUNDING
    for name in () if arguments.prepare_only else names:
        if "traffic" in arguments.measure:
            met |= report_steps(name, folder / name / "padded", arguments.requests)
            met |= report_traffic(name, folder / name, arguments.requests)
        if "torch" in arguments.measure:
            met |= report_torch(name, folder)
    for target, is_met in met.items():
        print("met   " if is_met else "MISSED", target)
    raise SystemExit(not all(met.values()))


if __name__ == "__main__":
    main()
