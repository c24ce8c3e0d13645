"""Run the model in onnxruntime, and note the shape of every tensor at which it might be cut."""

import re
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx.parser
import onnx_ir as ir

from farm.errors import ModelError
from farm.models.onnx_file import open_model
from farm.records.profile import CORNERS, Profile, fits
from farm.records.shape_request import Observation
from farm.records.signature import Dimension, TensorSpec
from farm.runtime.onnx_session import OnnxRuntimeError, OnnxSession
from farm.shapes.dimensions import MAX_COLLECTED_VALUES, MAX_SHAPE_TENSOR, static_shape, value_count
from farm.shapes.kept import write_arrays
from farm.shapes.planner import plan
from farm.workers.cases.making import Case, make_cases
from farm.workers.convert.parser import INPUT_TYPES
from farm.workers.fallback.dependence import Dependence
from farm.workers.graph.allowance import run_limited, stored_bytes
from farm.workers.graph.loading import save_graph
from farm.workers.graph.nodes import Array
from farm.workers.graph.propagation import Propagation, Tensors
from farm.workers.graph.propagation.symbols import CannotRunError
from farm.workers.graph.source import Source, names_of
from farm.workers.pipeline.task import BuildTask, Conversion
from farm.workers.plan import require_a_fitting_sample

Sizes = tuple[int, ...]

_INDEX_TYPES = (ir.DataType.INT32, ir.DataType.INT64)
_MAX_RANK = 8
_SHAPE_OF = "farm-shape:"


@dataclass
class Run:
    """What one set of inputs gave."""

    shapes: dict[str, Sizes] = field(default_factory=dict)
    values: dict[str, Sizes] = field(default_factory=dict)  # of the integer tensors that are small enough
    count: int = 1

    def observation(self, names: Sequence[str]) -> Observation:
        values = {name: self.values[name] for name in names if name in self.values}
        return Observation(
            shapes={name: self.shapes[name] for name in names}, values=values, count=self.count
        )

    def stored(self, names: Sequence[str], shape_tensors: Container[str]) -> Observation:
        """Paddle's rule keeps the values of up to 8 integers. Those of a longer shape tensor are kept too."""
        values = {
            n: v for n, v in self.values.items() if len(v) <= MAX_COLLECTED_VALUES or n in shape_tensors
        }
        return replace(self, values=values).observation(names)


class Survey:
    """The samples, and each profile of the whole model at its min, opt and max."""

    def __init__(self, task: BuildTask, whole: Conversion, source: Source, scratch: Path) -> None:
        self._task = task
        self._whole = whole
        self._source = source
        self._scratch = scratch
        self._propagation = Propagation(whole.reference_path(task), whole.signature.inputs)
        self._bounded = self._shape_tensors()
        require_a_fitting_sample(whole.signature.inputs, task.spec.shapes)
        planned = plan(whole.signature.inputs, task.spec.shapes, self._bounded, self._propagation)
        self.profiles = planned.profiles
        self.warnings = list(planned.warnings)
        self._tensors = self._find_tensors()
        self._samples: list[Case] = []
        self.runs = list(self._run_all())
        data = (value for value in source.model.graph.inputs if value.name not in self._bounded)
        self._dependence = Dependence(source, range(len(source.nodes)), data)
        for run in self.runs:
            run.count = len(CORNERS) if any(_is_opt(run, profile) for profile in self.profiles) else 1

    def groups(self) -> list[list[Run]]:
        """The runs that each of the whole model's profiles holds."""
        groups = ([r for r in self.runs if fits(p, r.shapes, r.values)] for p in self.profiles or [{}])
        return [group for group in groups if group] or [self.runs]

    def follows_data(self, value: ir.Value) -> bool:
        """Whether its shape may depend on more than the shapes of the model's inputs."""
        return value in self._dependence.sized

    def holds_data(self, value: ir.Value) -> bool:
        """Whether its content may."""
        return value in self._dependence.data

    def shape_of(self, value: ir.Value) -> tuple[Dimension, ...]:
        """The shape with which a tensor enters an engine. The runs fill in what the model leaves unsaid."""
        seen = [run.shapes[value.name or ""] for run in self.runs]
        inferred = value.shape if value.shape is not None and len(value.shape) == len(seen[0]) else None
        shape: list[Dimension] = []
        for axis, sizes in enumerate(map(set, zip(*seen, strict=True))):
            size = inferred[axis] if inferred else None
            name = size.value if isinstance(size, ir.SymbolicDim) else None
            is_steady = len(sizes) == 1 and (isinstance(size, int) or not (name or self.follows_data(value)))
            shape.append(min(sizes) if is_steady else name)
        return tuple(shape)

    def obstacle(self, value: ir.Value) -> str | None:
        """Why a value cannot enter or leave an engine."""
        if not isinstance(value.type, ir.TensorType):
            return "is not a tensor"
        if value.type.dtype == ir.DataType.STRING:
            return "holds strings"
        dtype = value.type.dtype.numpy()
        # Narrow integers travel in wider ones. onnxruntime's Python interface has only NumPy's own types.
        if dtype.isbuiltin != 1 or not (value.type.dtype in INPUT_TYPES or dtype.kind in "iu"):
            return f"is {dtype.name}"
        ranks = sorted({len(run.shapes[value.name or ""]) for run in self.runs})
        if len(ranks) > 1:
            return f"has sometimes {ranks[0]} dimensions and sometimes {ranks[-1]}"
        return f"has {ranks[0]} dimensions" if ranks[0] > _MAX_RANK else None

    def record(self, values: Sequence[ir.Value], folder: Path) -> tuple[Path, ...]:
        """Write what these tensors hold for each sample. They are a segment's own samples."""
        source = self._source
        needed = self._ancestors(values)
        session = None
        if needed and self._samples:
            piece = source.piece(needed, frozenset())
            piece = replace(piece, outputs=tuple(value for value in values if value in source.makers))
            session = self._open(source.extract(piece, {}))
        files = tuple(folder / f"sample-{number}.npz" for number in range(len(self._samples)))
        for case, file in zip(self._samples, files, strict=True):
            found = case.feed | (session.run(case.feed) if session else {})
            write_arrays(((name, found[name]) for name in names_of(values)), file)
        return files

    def _ancestors(self, values: Sequence[ir.Value]) -> list[int]:
        found: set[int] = set()
        pending = list(values)
        while pending:
            maker = self._source.makers.get(pending.pop())
            if maker is not None and maker not in found:
                found.add(maker)
                pending += self._source.reads[maker]
        return sorted(found)

    def _shape_tensors(self) -> frozenset[str]:
        """With no network to ask: the inputs without whose values fewer shapes can be worked out."""
        request, inputs = self._task.spec.shapes, self._whole.signature.inputs
        candidates = {tensor.name for tensor in inputs if value_count(tensor)}
        given = {
            name: bounds
            for profile in request.profiles[:1]
            for name, bounds in profile.items()
            if bounds.kind == "shape" or bounds.min != bounds.max or bounds.max != _shape_in(inputs, name)
        }
        found = {name for name, bounds in given.items() if bounds.kind == "values"}
        for seen in request.observations[:1]:
            values = {name: numbers for name, numbers in seen.values.items() if name in candidates}
            known = len(self._propagate(Run(seen.shapes, values))) if values else 0
            for name in values:
                others = {other: numbers for other, numbers in values.items() if other != name}
                if len(self._propagate(Run(seen.shapes, others))) < known:
                    found.add(name)
        return frozenset(found & candidates)

    def _as_planned(self, run: Run) -> Run:
        """Without the values that the whole model's profiles do not bound."""
        return Run(run.shapes, {name: run.values[name] for name in self._bounded if name in run.values})

    def _propagate(self, run: Run) -> Tensors:
        try:
            return self._propagation.tensors(run.shapes, run.values)
        except CannotRunError:
            return {}

    def _find_tensors(self) -> list[ir.Value]:
        """Those that nodes compute. onnxruntime knows the types that ONNX's inference does not."""
        source = self._source
        used = [v for v in source.makers if v in source.readers or v.is_graph_output()]
        if untyped := [value for value in used if value.type is None]:
            piece = replace(source.piece(range(len(source.nodes)), frozenset()), outputs=tuple(untyped))
            types = self._open(source.extract(piece, {})).output_types
            for value in (value for value in untyped if "map(" not in types[value.name or ""]):
                parsed = onnx.parser.parse_graph(f"g ({_as_declared(types[value.name or ''])} x) => () {{}}")
                value.type = ir.serde.deserialize_type_proto_for_type(parsed.input[0].type)
        return [v for v in used if isinstance(v.type, ir.TensorType) and v.type.dtype.numpy().isbuiltin == 1]

    def _run_all(self) -> Iterator[Run]:
        session = self._open(self._measuring_model())
        weights = stored_bytes(self._task.model, open_model(self._task.model))
        failures = []
        cases = list(make_cases(self._task, self._whole, self.profiles))
        for case in cases:
            run = Run()
            _note(run, case.feed)
            if case.too_costly and self._work_out(run):
                yield run
                continue
            try:
                with run_limited(weights, case.feed, OnnxRuntimeError):
                    _note(run, session.run(case.feed))
            except OnnxRuntimeError as error:
                failures.append(f"onnxruntime cannot run {case.label}: {error}")
                continue
            if not case.generated:
                self._samples.append(case)
            yield run
        if len(failures) == len(cases):
            raise ModelError(
                "the shapes at the cuts are found by running the model, and "
                + (failures[0] if failures else "it has no samples"),
                "pass real inputs with --samples",
                code="no-shapes",
            )
        self.warnings += [f"the segments' profiles may be too narrow: {failure}" for failure in failures]

    def _work_out(self, run: Run) -> bool:
        """Complete a run that would be slow on the CPU without making it, if no shape depends on data."""
        known = self._propagate(self._as_planned(run))
        if not all(name in known for name in names_of(self._tensors)):
            return False
        run.shapes |= {name: tensor.shape for name, tensor in known.items()}
        _note(run, {name: tensor.value for name, tensor in known.items() if tensor.value is not None})
        return True

    def _measuring_model(self) -> ir.Model:
        """It gives the shape of each tensor, and the integer tensors themselves."""
        source = self._source
        piece = replace(source.piece(range(len(source.nodes)), frozenset()), outputs=tuple(self._tensors))
        model = source.extract(piece, {})
        model.opset_imports.setdefault("", 18)
        measured = []
        for value in model.graph.outputs:
            if value.dtype in _INDEX_TYPES:
                measured.append(value)
                continue
            node = ir.node("Shape", [value], name=f"{_SHAPE_OF}{value.name}")
            node.outputs[0].name, node.outputs[0].dtype = node.name, ir.DataType.INT64
            model.graph.append(node)
            measured.append(node.outputs[0])
        model.graph.outputs[:] = measured
        return model

    def _open(self, model: ir.Model) -> OnnxSession:
        self._scratch.mkdir(parents=True, exist_ok=True)
        path = self._scratch / "survey.onnx"
        files = save_graph(model, path)
        try:
            return OnnxSession(path, as_written=True)
        except OnnxRuntimeError as error:
            raise ModelError(
                f"--fallback leaves part of the model to onnxruntime, which cannot load it: {error}",
                "export the model in operators that onnxruntime has, or cut those nodes off with --outputs",
                code="unsupported-model",
            ) from error
        finally:
            for name in files:  # the session may have them mapped, so they must never be written over
                path.with_name(name).unlink()


def _note(run: Run, arrays: Mapping[str, Array]) -> None:
    for name, array in arrays.items():
        if name.startswith(_SHAPE_OF):
            run.shapes[name.removeprefix(_SHAPE_OF)] = tuple(array.tolist())
            continue
        run.shapes[name] = array.shape
        if array.dtype.kind in "iu" and 0 < array.size <= MAX_SHAPE_TENSOR:
            run.values[name] = tuple(array.ravel().tolist())


def _is_opt(run: Run, profile: Profile) -> bool:
    return all((run.values if b.kind == "values" else run.shapes).get(n) == b.opt for n, b in profile.items())


def _shape_in(inputs: Sequence[TensorSpec], name: str) -> Sizes | None:
    return next((static_shape(tensor) for tensor in inputs if tensor.name == name), None)


def _as_declared(kind: str) -> str:
    """onnxruntime's `seq(tensor(float))` in ONNX's text syntax, `seq(float[])`."""
    return re.sub(r"tensor\((\w+)\)", r"\1[]", kind)
