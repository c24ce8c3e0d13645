"""From a float model to a quantized one that keeps its budget."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from farm.errors import ModelError, listed
from farm.records.budget import LeftLayer, Quantization
from farm.records.results import Repair
from farm.records.signature import Signature
from farm.runtime.onnx_session import OnnxRuntimeError
from farm.workers.convert.context import Context
from farm.workers.convert.opening import opened
from farm.workers.convert.repairs.quantized.fp8 import require_fp8
from farm.workers.graph.facts import GraphFacts, is_quantized
from farm.workers.graph.nodes import Array
from farm.workers.graph.reference import Reference
from farm.workers.pipeline.task import BuildTask, Conversion, Holdout
from farm.workers.quantize.calibration import calibrate
from farm.workers.quantize.layers import Layer, Source, expose_layers, find_layers, shares_of_work
from farm.workers.quantize.measures import Cases, budgets_by_output
from farm.workers.quantize.scales import FORMATS, FP8, choose_scaling
from farm.workers.quantize.search import FOR_THE_BUDGET, LEAST_SHARE, Probe, choose_layers
from farm.workers.quantize.writing import Scalings, quantized_alone, write_quantized, write_switches

_CODE = "unsupported-precision"


@dataclass(frozen=True)
class Made:
    signature: Signature
    files: tuple[Path, ...]
    quantization: Quantization
    repairs: tuple[Repair, ...]


def quantize_model(task: BuildTask, scratch: Path, destination: Path, original: Path) -> Made:
    """Writes `original` too, if the model that the budget goes by is not the task's file as it is."""
    holdout = task.holdout
    assert holdout is not None
    task = replace(task, spec=task.spec.with_graph(io_precision=None))  # the converter sees to that
    with opened(task) as context:
        files = _save(context, original) if context.repairs else ()
        try:
            quantization = _Quantizer(context, holdout, scratch, original if files else task.model).run()
        except OnnxRuntimeError as error:
            raise ModelError(
                f"the model cannot be calibrated, since onnxruntime does not run it on the samples: {error}",
                "check the samples, or use --precision fp16",
                code=_CODE,
            ) from error
        files += _save(context, destination)
    return Made(context.signature, files, quantization, tuple(context.repairs.values()))


def _save(context: Context, path: Path) -> tuple[Path, ...]:
    return tuple(path.with_name(name) for name in context.save(path))


class _Quantizer:
    def __init__(self, context: Context, holdout: Holdout, scratch: Path, original: Path) -> None:
        self._context = context
        self._holdout = holdout
        self._floats = scratch / "float.onnx"
        self._precision = context.task.spec.graph.precision
        self._format = FORMATS[self._precision]
        self._budgets = budgets_by_output(holdout.budgets, context.signature, original)
        if random := sorted(GraphFacts(original).random & {budget.output for budget in self._budgets}):
            raise ModelError(
                f"the output {random[0]} is random, so no budget can be measured on it",
                "name another output, as in --budget OUTPUT:cosine=0.99, or make the noise an input",
                code=_CODE,
            )
        self._cases = Cases(
            context.task, Conversion(signature=context.signature, reference_file=str(original.absolute()))
        )

    def run(self) -> Quantization:
        context, layers = self._context, self._layers()
        if all(layer.obstacle for layer in layers):
            raise self._too_little(layers, 0)
        context.save(self._floats)
        scalings, rows = self._calibrate([layer for layer in layers if not layer.obstacle])
        unseen = "since the samples give it no finite input"
        layers = [
            own if own.obstacle or own.source in rows else replace(own, obstacle=unseen) for own in layers
        ]
        work = shares_of_work(layers, rows)
        able = {layer.name: work[layer.name] for layer in layers if not layer.obstacle}
        if sum(able.values()) < LEAST_SHARE:
            raise self._too_little(layers, sum(able.values()))
        harms = self._search(able, scalings)
        chosen = [layer for layer in layers if layer.name in able.keys() - harms.keys()]
        names = {layer.name: context.origin_of(layer.node)[0] for layer in layers}
        left = [LeftLayer(node=names[n], reason=FOR_THE_BUDGET, harm=harm) for n, harm in harms.items()]
        left += [LeftLayer(node=names[own.name], reason=own.obstacle) for own in layers if own.obstacle]
        write_quantized(chosen, scalings, self._format)
        context.record(
            self._precision,
            f"layers are quantized to {self._precision}, and all else runs in fp32",
            [names[layer.name] for layer in chosen],
            cost="results are less exact, and it can be slower than fp16",
            assumption="real inputs are like the samples",
        )
        return Quantization(
            precision=self._precision,
            layers=len(layers),
            share=sum(able[layer.name] for layer in chosen),
            samples=len(self._holdout.calibration),
            left=tuple(left),
        )

    def _layers(self) -> list[Layer]:
        context = self._context
        if self._format is FP8:
            require_fp8(context.task.target)
        if found := [node.name or "" for node in context.nodes() if is_quantized(node)]:
            raise ModelError(
                f"the model is quantized already, at {listed(found, 3)}",
                f"drop --precision {self._precision} to build it as it is, or submit the float model",
                code=_CODE,
            )
        expose_layers(context, self._format.opset)
        return list(find_layers(context))

    def _calibrate(self, layers: Sequence[Layer]) -> tuple[Scalings, dict[Source, int]]:
        """Also returns how many rows each input had."""
        readers: dict[Source, list[Layer]] = {}
        for layer in layers:
            readers.setdefault(layer.source, []).append(layer)
        reference = Reference(self._floats, also=list(dict.fromkeys(name for name, _ in readers)))

        def runs() -> Iterator[dict[str, Array]]:
            return (reference.run(case.feed) for case in self._cases.of(self._holdout.calibration))

        found = calibrate(runs, readers, len(self._holdout.calibration))
        scalings = {
            source: choose_scaling(own, readers[source], self._format) for source, own in found.items()
        }
        return scalings, {source: own.rows for source, own in found.items()}

    def _search(self, shares: Mapping[str, float], scalings: Scalings) -> dict[str, float]:
        """The layers to leave, with their harm."""
        path, copy = self._floats.with_name("probe.onnx"), Context(self._context.task, self._floats)
        copy.infer()
        layers = [layer for layer in find_layers(copy) if layer.name in shares]
        switches = write_switches(layers, partial(quantized_alone, scalings, self._format))
        copy.save(path)
        del copy, layers  # they hold the weights
        probe = Probe(path, switches, self._cases, self._budgets)
        choice = choose_layers(
            lambda left: probe.measure(shares.keys() - left, self._holdout.held_out).measurements(),
            partial(probe.harm, self._holdout.calibration),
            shares,
        )
        choice.require_budget(self._precision, len(shares))
        return choice.left

    def _too_little(self, layers: Sequence[Layer], share: float) -> ModelError:
        reasons = "; ".join(dict.fromkeys(layer.obstacle for layer in layers if layer.obstacle))
        message = (
            f"only {share:.0%} of the model's work can be done in {self._precision}, and half is "
            f"needed. A layer stays in fp32 {reasons}"
            if layers
            else "the model has no matrix multiplication or convolution with weights to quantize"
        )
        has_convolutions = self._format is FP8 and any(layer.is_convolution for layer in layers)
        return ModelError(message, f"use --precision {'int8 or ' * has_convolutions}fp16", code=_CODE)
