"""Take a job through the pipeline: on to a bundle if it is refused, and to a cure if it is wrong."""

from farm.errors import ModelError
from farm.records.budget import QUANTIZED
from farm.records.results import BuildResult
from farm.workers.convert import BlockedError
from farm.workers.pad import without_padding
from farm.workers.pipeline.driver import Pipeline
from farm.workers.pipeline.stage import Host
from farm.workers.pipeline.task import BuildTask
from farm.workers.quantize import QUANTIZE
from farm.workers.stages import STAGES
from farm.workers.verify.budget import require_budget


def run_job(pipeline: Pipeline) -> BuildResult:
    """Leave the engine in the task's folder. A mismatch is in the result; other faults are raised."""
    precision = pipeline[BuildTask].spec.graph.precision
    if precision not in (*QUANTIZED, "auto"):
        return finish(pipeline)
    from farm.workers.choosing import choose_precision, time_against_fp16

    pipeline.run(before=QUANTIZE)
    task = pipeline[BuildTask]
    if precision == "auto":
        choose_precision(pipeline, finish)
    elif (accuracy := finish(pipeline).accuracy) and accuracy.level == "engine":
        time_against_fp16(pipeline, task, _run)
    return pipeline.result


def finish(pipeline: Pipeline) -> BuildResult:
    """The job in one precision."""
    given = pipeline[BuildTask].spec.verify
    if _run(pipeline).verification.outcome == "mismatch" and given.heal:
        from farm.workers.healing import heal

        heal(pipeline, _run)
    if (accuracy := pipeline.result.accuracy) and accuracy.missed and given.heal:
        from farm.workers.budgeting import keep_budget

        keep_budget(pipeline, _run)
    result = pipeline.result
    require_budget(result)
    found = result.verification
    if given.mode == "require" and found.outcome != "mismatch" and not found.meets_require:
        hint = "use --verify auto, or a target that this GPU runs; `farm doctor` tries each"
        if found.outcome == "not-compared":
            hint = "pass real inputs with --samples, set --rtol and --atol yourself, or use --verify auto"
        what = "bundle" if result.partition else "engine"
        message = f"the {what} was built, but --verify require cannot be met: {found.reason}"
        raise ModelError(message, hint, code=found.outcome)
    return result


def run_pipeline(task: BuildTask) -> BuildResult:
    """Build in this process, with no farm around it."""
    return run_job(Pipeline(STAGES, task, Host()))


def _run(pipeline: Pipeline) -> BuildResult:
    try:
        return pipeline.run()
    except BlockedError as error:
        if not pipeline[BuildTask].spec.graph.fallback:
            raise
        refusal = error.with_traceback(None)  # its frames hold the network, and so the weights
    from farm.workers.fallback import build_bundle

    pipeline.put(without_padding(pipeline[BuildTask]))
    return build_bundle(pipeline, refusal)
