"""Build tasks made straight from files, for tests of single stages."""

from pathlib import Path

import numpy as np

from farm.models.onnx_file import open_model, signature_of
from farm.records.shape_request import Observation, ShapeRequest
from farm.records.signature import Signature
from farm.records.spec import Blob, BuildSpec, StoredModel
from farm.workers.pipeline.task import BuildTask

CORPUS = Path(__file__).parent.parent / "data" / "corpus"
SECOND_CORPUS = CORPUS.with_name("corpus-2")


def make_task(folder, model, samples=(), target="rtx", **spec):
    feeds = [dict(np.load(sample)) for sample in samples]
    signature = signature_of(open_model(model))
    fed = tuple(tensor for tensor in signature.overridable if feeds and tensor.name in feeds[0])
    if fed:
        signature = Signature(inputs=signature.inputs + fed, outputs=signature.outputs)
    spec.setdefault("shapes", ShapeRequest(observations=tuple(map(_observe, feeds))))
    stored = StoredModel(
        entry=model.name, files={model.name: Blob(sha256="0" * 64, bytes=model.stat().st_size)}
    )
    folder.mkdir(parents=True, exist_ok=True)
    return BuildTask(
        BuildSpec(model=stored, signature=signature, target=target, **spec), model, tuple(samples), folder
    )


def corpus_task(folder, case, corpus=CORPUS, **spec):
    return make_task(
        folder, corpus / case / "model.onnx", sorted((corpus / case / "samples").iterdir()), **spec
    )


def _observe(feed):
    small = {name: array for name, array in feed.items() if array.dtype.kind == "i" and 0 < array.size <= 8}
    return Observation(
        shapes={name: array.shape for name, array in feed.items()},
        values={name: tuple(array.ravel().tolist()) for name, array in small.items()},
    )
