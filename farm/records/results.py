"""What a build found out and made."""

from typing import Literal

from farm.errors import FarmError
from farm.records.base import Record
from farm.records.budget import Accuracy, Quantization
from farm.records.padding import PaddedDimension
from farm.records.partition import Partition
from farm.records.precisions import Precisions
from farm.records.profile import Profile
from farm.records.signature import Binding, TensorSpec
from farm.records.spec import Blob
from farm.records.targets import Flavour


class Failure(Record):
    code: str
    message: str
    hint: str = ""

    @classmethod
    def of(cls, error: FarmError) -> "Failure":
        return cls(code=error.code, message=error.message, hint=error.hint)


class Toolchain(Record):
    """All on a worker that decides what engine a spec gives."""

    flavour: Flavour
    version: str
    converter: int
    plugins: tuple[str, ...] = ()  # their SHA-256
    frontend: str | None = None  # the versions of what turned a TensorFlow or Paddle model into ONNX
    # A `trt` plan holds the kernels that were fastest on one model of GPU, and runs only on the platform
    # that built it: see RuntimePlatform in include/NvInfer.h of github.com/NVIDIA/TensorRT.
    card: str | None = None  # as a target names it; None for rtx
    architecture: str = "x86_64"  # the host's


class Repair(Record):
    name: str
    description: str
    count: int = 1
    nodes: tuple[str, ...] = ()  # the first few
    cost: str | None = None
    assumption: str | None = None


Outcome = Literal["passed", "mismatch", "not-compared"]
# Raise it when a verdict of the earlier rules can no longer be relied on. `--verify require` then asks again.
RULES = 2


class OutputError(Record):
    """How far one output was from the reference, at worst over all cases."""

    name: str
    max_abs_error: float | None = None  # None where the shapes differ, or a value is not finite
    max_rel_error: float | None = None
    passed: bool = True
    detail: str | None = None
    outcome: Outcome | None = None  # None under the first rules
    # The case that came nearest to its tolerance, and its figures as shares of the output's norm.
    case: str | None = None
    error: float | None = None
    noise: float | None = None  # how far rounding alone moves the reference
    tolerance: float | None = None


class Culprit(Record):
    """The first nodes whose error their inputs do not explain, by their names in the user's model."""

    nodes: tuple[str, ...]
    operators: tuple[str, ...] = ()  # one for each node
    case: str | None = None
    confirmed: bool = False  # the graph was seen to be right before these nodes, and wrong after them
    detail: str | None = None
    reproducer: tuple[str, ...] = ()  # its files, which are artifacts of the kind "reproducer"

    def describe(self) -> str:
        kinds = self.operators or ("",) * len(self.nodes)
        return ", ".join(
            f"{name} ({kind})" if kind else name for name, kind in zip(self.nodes, kinds, strict=True)
        )


class Verification(Record):
    level: Literal["engine", "graph", "none"] = "none"
    outcome: Literal[Outcome, "not-run"] = "not-run"
    reason: str | None = None  # why it was not run or not compared, or what did not match
    gpu: str | None = None
    rtol: float | None = None
    atol: float | None = None
    cases: int = 0
    outputs: tuple[OutputError, ...] = ()
    notes: tuple[str, ...] = ()
    rules: int = 1
    precision: str | None = None  # the coarsest arithmetic that was allowed for
    inner: tuple[OutputError, ...] = ()  # the tensors compared in place of chaotic or random outputs
    culprit: Culprit | None = None

    @property
    def meets_require(self) -> bool:
        return (self.level, self.outcome) == ("engine", "passed") and self.rules >= RULES


class Artifact(Blob):
    kind: str  # "engine", "manifest", "onnx", "part", "preprocessor", "runtime-cache" or "reproducer"
    name: str  # the file's name when it is fetched

    @classmethod
    def of(cls, kind: str, name: str, blob: Blob) -> "Artifact":
        return cls(kind=kind, name=name, sha256=blob.sha256, bytes=blob.bytes)


class ProfileTiming(Record):
    """What `farm bench` measured for one profile, at its opt shapes."""

    profile: int
    gpu: str
    shapes: dict[str, tuple[int, ...]]
    median_ms: float
    p99_ms: float
    calls_per_second: float
    activation_bytes: int


class BuildResult(Record):
    """Filled in stage by stage, so that a failed build keeps what it had learnt."""

    inputs: tuple[TensorSpec, ...] = ()
    outputs: tuple[TensorSpec, ...] = ()
    bindings: tuple[Binding, ...] = ()
    profiles: tuple[Profile, ...] = ()
    padding: dict[str, PaddedDimension] = {}
    further_profile_bytes: int = 0  # about what the profiles after the first add to the plan
    repairs: tuple[Repair, ...] = ()
    warnings: tuple[str, ...] = ()
    verification: Verification = Verification()
    partition: Partition | None = None  # set where the result is a bundle of engines and ONNX
    specialize: bool = True  # whether TensorRT-RTX may compile kernels for each shape of a range
    toolchain: Toolchain | None = None
    worker: str | None = None  # that built the engine
    built_at: str | None = None
    quantization: Quantization | None = None
    accuracy: Accuracy | None = None  # where the job has a budget
    precisions: Precisions | None = None  # where several were built and timed

    @property
    def cures(self) -> tuple[Repair, ...]:
        """The repairs that healed a mismatch."""
        return tuple(repair for repair in self.repairs if repair.name.startswith("healed-"))
