"""The reference of a comparison, read as a submit reads its model and samples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from farm.errors import InputError
from farm.models.repository import is_repository
from farm.records.request import Request
from farm.records.shape_request import Observation
from farm.records.spec import BuildSpec, StoredModel
from farm.settings import Settings
from farm.submit.preparation import Preparer
from farm.workers.compare.given import Given
from farm.workers.convert import CONVERT
from farm.workers.convert.opening import opened
from farm.workers.pipeline.driver import Pipeline
from farm.workers.pipeline.stage import Host
from farm.workers.pipeline.task import BuildTask, Conversion
from farm.workers.preview import local_task
from farm.workers.stages import STAGES

_EDITED_FILE = "edited/reference.onnx"


@dataclass(frozen=True)
class Original:
    task: BuildTask  # its model is ONNX by now
    conversion: Conversion  # has no candidate yet
    notes: tuple[str, ...]


def open_reference(
    request: Request,
    given: Given,
    settings: Settings,
    scratch: Path,
    read_shape_set: Callable[[str], Sequence[Observation]],
) -> Original:
    """What an engine was cut or frozen by is done to the reference too."""
    if manifest := given.manifest:
        edits = {"outputs": manifest.graph.outputs, "freeze": manifest.graph.freeze}
        signature = manifest.model.signature if Path(request.model).suffix != ".onnx" else None
        request = request.model_copy(update=edits | {"signature": request.signature or signature})
        if (origin := manifest.origin) and is_repository(request.model):
            request = request.model_copy(update={"task": origin.task, "part": origin.part})
    preparer = Preparer(settings, scratch, read_shape_set)
    answers: tuple[Path, ...] = ()
    try:
        prepared = preparer.prepare(request)
        answers = prepared.answers
        spec, path, samples, notes = prepared.spec, prepared.model.path, prepared.samples, prepared.warnings
    except InputError as error:
        if error.code != "no-shapes" or not given.is_engine:  # an engine brings its own shapes
            raise
        model = preparer.read_model(request)
        stored = StoredModel(entry=model.path.name, files={}, frontend=model.frontend, signature=model.chosen)
        spec = BuildSpec(model=stored, signature=model.signature, target="rtx", graph=request.graph_options())
        path, samples, notes = model.path, (), ()
    spec = spec.model_copy(update={"verify": request.verify_options()})
    task = local_task(spec, path, samples, scratch, settings)
    pipeline = Pipeline(
        STAGES, replace(task, spec=spec, answers=answers, answer_notes=spec.answer_notes), Host()
    )
    pipeline.run(before=CONVERT)
    task = pipeline[BuildTask]
    with opened(task) as context:
        if is_edited := bool(context.repairs):
            context.save(task.folder / _EDITED_FILE)
    conversion = Conversion(signature=context.signature, reference_file=_EDITED_FILE if is_edited else None)
    return Original(task, conversion, (*notes, *task.answer_notes))
