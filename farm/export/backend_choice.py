"""Which of Triton's backends serves a model: its own for TensorRT, or Python around `Engine`."""

from collections.abc import Sequence

from farm.errors import InputError
from farm.export.triton_config import TritonBackend, interface_of
from farm.records.reports import JobReport
from farm.records.targets import Target


def choose_backend(
    reports: Sequence[JobReport], wanted: TritonBackend | None, so_far: TritonBackend | None
) -> tuple[TritonBackend, str | None]:
    """The backend and, if it is Python of the farm's own accord, why. `so_far` is the model's last."""
    if wanted == "python":
        return "python", None
    try:
        for report in reports:
            _require_bare_plan(report)
    except InputError as error:
        if wanted:
            raise
        return "python", error.message
    # A model in service keeps its backend: its server may lack the farm, and its clients know its types.
    if wanted or so_far == "tensorrt":
        return "tensorrt", None
    if any(report.padding for report in reports):
        return "python", "Triton's own does not pad"
    if any(Target.parse(report.target).flavour == "rtx" for report in reports):
        return "python", "Triton's own is not known to load TensorRT-RTX plans"
    return ("python", "the model's last version has it") if so_far else ("tensorrt", None)


def _require_bare_plan(report: JobReport) -> None:
    if report.partition:
        raise InputError(
            f"job {report.id} is a bundle, and Triton's own backend loads one plan",
            "export it with --backend python, or submit without --fallback and cut the graph with --outputs",
            code="not-servable",
        )
    if not report.specialize:
        raise InputError(
            f"the engine of job {report.id} is right only without specialized kernels, "
            "and Triton's own backend cannot turn them off",
            "export it with --backend python, or submit with exact profiles (--shapes) or for a trt target",
            code="not-servable",
        )
    interface_of(report, 0)
