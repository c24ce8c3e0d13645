"""After a mismatch, build again with the cheapest cure that makes the engine right."""

import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from farm.errors import ModelError
from farm.records.manifest import ENGINE_FILE, HEALED_FOLDER, REPRODUCER_FOLDER, RUNTIME_CACHE_FILE
from farm.records.results import BuildResult
from farm.workers.convert.repairs.cures import OPTIONAL_REPAIRS
from farm.workers.convert.repairs.precision.flow import is_matmul
from farm.workers.convert.repairs.speed import is_among
from farm.workers.graph.editing import EditedModel
from farm.workers.graph.nodes import stored_tensor, with_bodies
from farm.workers.locate import LOCATE, locate, worst_excess
from farm.workers.pipeline.driver import Pipeline
from farm.workers.pipeline.stage import Host, SilentHost
from farm.workers.pipeline.task import BuildTask, Built, Conversion, Cure, Planned, Verdict
from farm.workers.verify.budget import Measured
from farm.workers.verify.trial import Evidence

MOST_BUILDS = 8
_PROGRESS = 0.5  # a cure that leaves this share of the error has mended one fault of several


def heal(pipeline: Pipeline, run: Callable[[Pipeline], Any]) -> None:
    """`run` takes a pipeline to its end. If a cure works, its engine and findings replace the pipeline's."""
    task, first = pipeline[BuildTask], pipeline[Verdict].verification
    folder, kept, excess = task.folder / HEALED_FOLDER, tuple[Cure, ...](), worst_excess(first)
    cures, tried = _cures(pipeline), list[Cure]()

    def locate_if_better(
        task: BuildTask, host: Host, built: Built, verdict: Verdict, evidence: Evidence
    ) -> Verdict:
        is_better = worst_excess(verdict.verification) < _PROGRESS * excess
        return locate(task, host, built, verdict, evidence) if is_better else verdict

    while len(tried) < MOST_BUILDS and (cure := next((cure for cure in cures if cure not in tried), None)):
        pipeline[Host].begin("heal")
        print(f"trying a cure: {cure.describe()}")
        tried.append(cure)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        attempt = Pipeline(
            pipeline.stages, replace(task, folder=folder, cures=(*kept, cure)), SilentHost(pipeline[Host])
        )
        attempt.instead(LOCATE, locate_if_better)
        try:
            run(attempt)
        except ModelError as error:
            print(f"it does not build: {error.message}")
            continue
        found = attempt.result.verification
        print(f"with it: {found.reason or found.outcome}")
        if found.level == first.level and found.outcome == "passed" and attempt.result.cures:
            adopt(attempt, pipeline, f"the first build failed, and was healed: {first.reason}")
            return
        if found.culprit and found.culprit.confirmed:
            kept, excess, cures = (*kept, cure), worst_excess(found), iter([*_cures(attempt), *cures])
    shutil.rmtree(folder, ignore_errors=True)
    if tried:
        note = f"no cure worked; these were tried: {'; '.join(cure.describe() for cure in tried)}"
        pipeline.put(Verdict(first.model_copy(update={"notes": (*first.notes, note)})))


def _cures(pipeline: Pipeline) -> Iterator[Cure]:
    """From the cheapest in service to the dearest."""
    task, verdict, result = pipeline[BuildTask], pipeline[Verdict], pipeline.result
    culprit, on_gpu = verdict.verification.culprit, verdict.verification.level == "engine"
    if culprit and culprit.confirmed:
        nodes = list(EditedModel(task.model, [t.name for t in task.spec.signature.inputs], opset=1).graph)
        # Models repeat their blocks, and so their faults.
        patterns = {_pattern(node) for node in nodes if node.name in culprit.nodes}
        alike = [node for node in nodes if _pattern(node) in patterns]
        around = _widened(_widened(alike))
        near = _widened(_widened([node for node in nodes if node.name in culprit.nodes]))
        for repair in result.repairs:
            if repair.name in OPTIONAL_REPAIRS or is_among(repair, near):
                yield Cure("without", _names(_widened(around)), repair.name)
        is_half = verdict.verification.precision in ("fp16", "bf16")
        if is_half and not verdict.needs_specialization:
            yield Cure("fp32", _names_within(alike))
        if on_gpu and (loops := [n for n in near if _is_counted_loop(n)]):
            yield Cure("unrolled", _names(loops))
        if on_gpu:
            yield Cure("unfused", _names(alike))
    if verdict.needs_specialization:
        yield Cure("unspecialized")
    if culprit and culprit.confirmed and is_half:
        yield Cure("fp32", _names_within(around))
        yield Cure("fp32", _names_within([*alike, *(node for node in nodes if not is_matmul(node))]))
        last = max((place for place, node in enumerate(nodes) if node.name in culprit.nodes), default=0)
        if 2 * sum(map(is_matmul, nodes[: last + 1])) <= sum(map(is_matmul, nodes)):
            yield Cure("fp32", _names_within([*nodes[: last + 1], *around]))


def _is_counted_loop(node: ir.Node) -> bool:
    return node.op_type == "Loop" and stored_tensor(node.inputs[0]) is not None


def _pattern(node: ir.Node) -> tuple[Any, ...]:
    return node.op_type, tuple(maker.op_type for maker in node.predecessors() if maker.op_type != "Constant")


def _widened(nodes: list[ir.Node]) -> list[ir.Node]:
    return list(
        dict.fromkeys(near for node in nodes for near in (node, *node.predecessors(), *node.successors()))
    )


def _names(nodes: list[ir.Node]) -> frozenset[str]:
    return frozenset(node.name or "" for node in nodes)


def _names_within(nodes: list[ir.Node]) -> frozenset[str]:
    """A fault in a body has its If or Loop as the culprit."""
    return _names([inner for node in nodes for inner in with_bodies(node)])


def adopt(attempt: Pipeline, pipeline: Pipeline, note: str) -> None:
    """The attempt's engine and findings replace the pipeline's."""
    source, destination = attempt[BuildTask].folder, pipeline[BuildTask].folder
    result: BuildResult = attempt.result
    first = pipeline.result.partition
    for name in (part.name for part in (first.parts if first else ())):
        shutil.rmtree(destination / name)
    shutil.rmtree(destination / REPRODUCER_FOLDER, ignore_errors=True)
    names = (
        [part.name for part in result.partition.parts]
        if result.partition
        else [ENGINE_FILE, RUNTIME_CACHE_FILE]
    )
    for name in (name for name in names if (source / name).exists()):
        (source / name).replace(destination / name)
    verification = result.verification.model_copy(update={"notes": (*result.verification.notes, note)})
    pipeline.put(attempt[Conversion], attempt[Planned], attempt[Built], Verdict(verification))
    pipeline.put(result.accuracy and attempt[Measured])
