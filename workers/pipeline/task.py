"""The artifacts that pass from stage to stage."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from farm.records.base import Record, digest_of
from farm.records.budget import Budget
from farm.records.padding import Padding
from farm.records.partition import Partition
from farm.records.profile import Profile
from farm.records.results import Repair, Toolchain, Verification
from farm.records.signature import Binding, Signature
from farm.records.spec import BuildSpec
from farm.records.targets import Target


@dataclass(frozen=True)
class Cure:
    """A change to try on a build that was wrong."""

    kind: Literal["without", "fp32", "unfused", "unrolled", "unspecialized"]
    nodes: frozenset[str] = frozenset()  # by the user's names
    repair: str = ""  # the one to do without

    def describe(self) -> str:
        what = {"without": f"without {self.repair}", "unspecialized": "no specialized kernels"}.get(self.kind)
        return (what or self.kind) + (f" at {len(self.nodes):,} node(s)" if self.nodes else "")


@dataclass(frozen=True)
class Holdout:
    """A job's budgets, and its samples divided so that they are measured on some that calibrated nothing."""

    budgets: tuple[Budget, ...]  # none stands for the default
    calibration: tuple[Path, ...]
    held_out: tuple[Path, ...]
    digest: str  # of both
    original: Path | None = None  # the float model, once the task's model is the quantized one


@dataclass(frozen=True)
class BuildTask:
    spec: BuildSpec
    model: Path  # the user's .onnx file, with its external data beside it; never written to
    samples: tuple[Path, ...]
    folder: Path  # an empty folder for what the stages write
    plugins: tuple[Path, ...] = ()
    frontend: Path | None = None  # the interpreter that is to turn `model` into ONNX, if it is not that yet
    answers: tuple[Path, ...] = ()  # the framework's own outputs for each sample, as .npz files by name
    answer_notes: tuple[str, ...] = ()  # where those come from, and which are missing
    toolchain: Toolchain | None = None  # known where results are cached
    cures: tuple[Cure, ...] = ()  # a build with any is not shared, so no cache key covers them
    holdout: Holdout | None = None
    builds_apart: bool = False  # the builder gets a process of its own, since it may crash

    @property
    def target(self) -> Target:
        return self.spec.parsed_target

    @property
    def graph_key(self) -> str:
        """What the cache keys of a conversion and of an engine have in common."""
        return digest_of(self.spec.model, self.spec.signature, self.spec.graph, self.toolchain)

    def findings(self) -> dict[str, Any]:
        found: dict[str, Any] = {"inputs": self.spec.signature.inputs, "outputs": self.spec.signature.outputs}
        if self.spec.verify.mode == "off":
            found["verification"] = Verification(reason="verification is off")
        return found


class Imported(Record):
    """A front end's ONNX model. It depends on no shape, option or target, so all builds share it."""

    files: tuple[str, ...]  # relative to the task's folder
    unconverted: tuple[str, ...] = ()  # the framework's operators that were left as they are


class Conversion(Record):
    """The converter's result. Files are named relative to the task's folder, so that it can be cached."""

    signature: Signature  # what the user sees: the model's, after --outputs, with ranks filled in
    model_file: str | None = None  # None where the user's model goes to the parser untouched
    reference_file: str | None = None  # the user's model, if onnxruntime cannot be given it as it is
    files: tuple[str, ...] = ()  # every file written, external data included
    bindings: tuple[Binding, ...] = ()
    repairs: tuple[Repair, ...] = ()
    warnings: tuple[str, ...] = ()
    shape_tensors: tuple[str, ...] = ()  # the inputs whose values decide shapes; known once it is parsed

    def engine_names(self, role: str) -> dict[str, str]:
        """The inputs or outputs that have a binding, from the user's name to the engine's."""
        return {binding.name: binding.engine_name for binding in self.bindings if binding.role == role}

    def findings(self) -> dict[str, Any]:
        ends = {"inputs": self.signature.inputs, "outputs": self.signature.outputs}
        specialize = all(repair.name != "healed-unspecialized" for repair in self.repairs)
        found = {"bindings": self.bindings, "repairs": self.repairs, "warnings": self.warnings}
        return ends | found | {"specialize": specialize}

    def model_path(self, task: BuildTask) -> Path:
        """What TensorRT is to parse."""
        return task.folder / self.model_file if self.model_file else task.model

    def reference_path(self, task: BuildTask) -> Path:
        """What onnxruntime is to run for the right answers."""
        return task.folder / self.reference_file if self.reference_file else task.model


@dataclass(frozen=True)
class Planned:
    profiles: tuple[Profile, ...]  # by the user's input names
    warnings: tuple[str, ...] = ()
    padding: Padding = field(default_factory=dict)

    def findings(self) -> dict[str, Any]:
        return {"profiles": self.profiles, "warnings": self.warnings, "padding": self.padding}


@dataclass(frozen=True)
class Built:
    """The task's folder has an engine or, with a partition, a bundle's parts."""

    partition: Partition | None = None
    segments: Mapping[str, tuple[BuildTask, Conversion]] = field(default_factory=dict)  # by part

    def findings(self) -> dict[str, Any]:
        return {"partition": self.partition}


@dataclass(frozen=True)
class Verdict:
    verification: Verification
    needs_specialization: bool = False  # of a mismatch: the general kernels were right

    def findings(self) -> dict[str, Any]:
        return {"verification": self.verification}
