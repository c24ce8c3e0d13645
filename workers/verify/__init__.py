"""Hold what was built to the original model: the engines on a GPU, or else their graphs on the CPU."""

from collections.abc import Sequence

from farm.errors import FarmError
from farm.records.profile import Profile
from farm.records.results import BuildResult, Verification
from farm.runtime.errors import CannotLoadError, GpuMemoryError, NoGpuError
from farm.workers.pipeline.stage import Host, Stage
from farm.workers.pipeline.task import BuildTask, Built, Conversion, Verdict
from farm.workers.verify.arithmetic import Arithmetic
from farm.workers.verify.candidates import ConvertedGraphs, Engines
from farm.workers.verify.trial import Evidence, Subject, Trial

Tried = tuple[Verification, Evidence]


def verify(
    task: BuildTask, host: Host, conversion: Conversion, built: Built, result: BuildResult
) -> tuple[Verdict, Evidence]:
    """A mismatch is returned, not raised."""
    with host.gpu():
        subject = subject_of(task, conversion, result.profiles, on_gpu=True)
        # `tensorrt` has just built it on this very GPU.
        found, evidence = try_engines(subject, result, must_load=task.target.flavour == "trt")
    is_changed = conversion.model_file or task.answers or built.partition
    if found.outcome == "not-run" and task.spec.verify.mode != "require" and is_changed:
        note = f"the {'engines were' if built.partition else 'engine was'} not run: {found.reason}"
        found, evidence = try_graphs(
            subject_of(task, conversion, result.profiles, on_gpu=False), built, result
        )
        found = found.model_copy(update={"notes": (*found.notes, note)})
    notes = task.answer_notes + found.notes if found.cases else found.notes
    return Verdict(found.model_copy(update={"notes": notes})), evidence


def subject_of(
    task: BuildTask, conversion: Conversion, profiles: Sequence[Profile], *, on_gpu: bool
) -> Subject:
    return Subject(task, conversion, profiles, Arithmetic.of(task.spec, on_gpu=on_gpu))


def try_engines(subject: Subject, result: BuildResult, *, must_load: bool = False) -> Tried:
    """Level `engine`. A good `rtx` engine leaves its kernels beside it."""
    task = subject.task
    try:
        engines = Engines(task, result)
    except (NoGpuError, CannotLoadError, GpuMemoryError) as error:
        return refused(error, must_load=must_load), Evidence(subject)
    trial = Trial(subject, engines)
    verification = trial.run()
    if not verification.cases:
        verification = verification.model_copy(update={"outcome": "not-run"})
    elif task.target.flavour == "rtx" and verification.outcome != "mismatch":
        engines.store_kernels(subject.conversion)
    return verification, trial.evidence


def refused(error: FarmError, *, must_load: bool) -> Verification:
    """An engine that did not start is at fault itself, unless the machine is."""
    # A damaged one loads, and has not the model's inputs and outputs.
    if error.code == "damaged-engine" or (must_load and isinstance(error, CannotLoadError)):
        return Verification(level="engine", outcome="mismatch", reason=error.message)
    return Verification(reason=error.message)


def try_graphs(subject: Subject, built: Built, result: BuildResult | None = None) -> Tried:
    """Level `graph`."""
    task, conversion = subject.task, subject.conversion
    if conversion.model_file == conversion.reference_file and not (task.answers or built.partition):
        why = "its repairs hold for the reference too" if conversion.repairs else "the graph needed no repair"
        return Verification(reason=f"{why}, so there was nothing to compare"), Evidence(subject)
    trial = Trial(subject, ConvertedGraphs(task, conversion, built, result))
    return trial.run(), trial.evidence


def is_wanted(task: BuildTask) -> bool:
    return task.spec.verify.mode != "off"


VERIFY = Stage("verify", verify, when=is_wanted)
