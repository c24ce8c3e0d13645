"""Divide the samples into those that calibrate and those that a budget is measured on."""

from dataclasses import replace

from farm.host.digests import hash_file
from farm.records.base import digest_of
from farm.records.budget import LEAST_SAMPLES, QUANTIZED, Budget, halves
from farm.workers.pipeline.task import BuildTask, Holdout


def has_samples_to_split(task: BuildTask) -> bool:
    return task.spec.graph.has_budget and task.holdout is None


def split_samples(task: BuildTask) -> BuildTask:
    """By their digests, so that neither their order nor a repeat lets calibration see what is held out."""
    graph, checked = task.spec.graph, len(task.samples) - task.spec.spare_samples
    by_digest = {hash_file(path).sha256: path for path in reversed(task.samples)}
    graph.require_samples(len(by_digest))
    distinct = tuple(by_digest[digest] for digest in sorted(by_digest))
    if graph.precision in QUANTIZED or (graph.precision == "auto" and len(distinct) >= LEAST_SAMPLES):
        calibration, held_out = (tuple(map(by_digest.__getitem__, half)) for half in halves(by_digest))
    else:  # fp16's ranges are measured on the checked samples
        spare = tuple(path for path in distinct if path not in task.samples[:checked])
        calibration, held_out = (), spare if len(spare) >= checked else distinct
    holdout = Holdout(
        tuple(map(Budget.parse, graph.budget)), calibration, held_out, digest_of(sorted(by_digest))
    )
    spec = task.spec.model_copy(update={"samples": task.spec.samples[:checked], "spare_samples": 0})
    return replace(task, spec=spec, samples=task.samples[:checked], holdout=holdout)
