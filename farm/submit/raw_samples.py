"""Put texts, images and audio through a preprocessor, which leaves ordinary samples and traffic."""

from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from farm.errors import InputError
from farm.models import hub
from farm.models.repository import Repository
from farm.records.base import digest_of
from farm.records.budget import MOST_SAMPLES
from farm.records.profile import CORNERS, format_corner
from farm.records.request import Request
from farm.records.shape_request import Observation
from farm.records.signature import Signature, TensorSpec
from farm.records.spec import BuildSpec
from farm.settings import Settings
from farm.shapes.flags import read_dims
from farm.shapes.generation import Generation
from farm.shapes.inputs import ModelInputs
from farm.shapes.readers.raw import RawSamples, read_raw
from farm.submit.exports import Export, Exporter
from farm.units import counted

_PROMPT = (TensorSpec(name="input_ids", dtype="int64", shape=("batch", "sequence")),)
_STEPPED, _STEPPED_FOR_A_BUDGET = 3, 32
_OWN_PLAN = ("min_shapes", "opt_shapes", "max_shapes", "shapes", "shape_set", "strategy", "max_profiles")


@dataclass(frozen=True)
class Preprocessed:
    options: dict[str, Any] = field(default_factory=dict)  # to take the place of the request's shape options
    traffic: tuple[Observation, ...] = ()
    warnings: tuple[str, ...] = ()


@dataclass
class _Made:
    files: list[Path] = field(default_factory=list)
    with_data: list[Observation] = field(default_factory=list)  # one for each file
    others: list[Observation] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def with_raw_samples(request: Request, signature: Signature, exporter: Exporter) -> Preprocessed:
    preprocessor, export = exporter.preprocessor(request), exporter.export(request)
    if preprocessor is None:
        if request.column:
            raise InputError("--column has no effect without a tokenizer", "add --preprocessor, or drop it")
        return Preprocessed()
    model = ModelInputs(signature, request.freeze)
    found = [read_raw(sample, model, request.column) for sample in request.samples]
    ordinary = [sample for sample, raw in zip(request.samples, found, strict=True) if raw is None]
    if export is None or not export.generates:
        made = _preprocess(filter(None, found), model.tensors, preprocessor, request, exporter)
        return Preprocessed({"samples": [*made.files, *ordinary]}, tuple(made.others), tuple(made.warnings))

    inputs: Sequence[TensorSpec] = _PROMPT
    if request.part:
        encoder = exporter.export(request.model_copy(update={"part": "encoder"}))
        assert encoder is not None
        inputs = exporter.signature_of(encoder).inputs
    made = _preprocess(filter(None, found), inputs, preprocessor, request, exporter)
    assert export.repository is not None
    steps = _steps(made, export, request, exporter)
    generation = Generation(
        model.tensors,
        inputs,
        made.with_data + made.others,
        read_dims(request.dims),
        export.repository.most_generated,
    )
    options: dict[str, Any] = {"samples": [*steps, *ordinary], "pad": ()}
    if request.pad:
        made.warnings.append("a decoder is not padded, since its cache has another length in each call")
    has_own_plan = ordinary or request.headroom or any(getattr(request, name) for name in _OWN_PLAN)
    if not has_own_plan and (profiles := generation.profiles()):
        options |= {f"{c}_shapes": [format_corner(profile, c) for profile in profiles] for c in CORNERS}
        options |= {"dims": generation.other_dims, "strategy": "auto" if made.files else None}
    return Preprocessed(options, generation.traffic(), tuple(made.warnings))


def preprocess_for_job(
    settings: Settings, source: str, spec: BuildSpec, samples: Sequence[Path]
) -> tuple[Sequence[Path], Preprocessed]:
    """Further samples for a job that exists, as its own submit would have read them."""
    origin, model = spec.origin, ModelInputs(spec.signature, spec.graph.freeze)
    if not (origin and origin.files and any(read_raw(path, model, origin.columns) for path in samples)):
        return samples, Preprocessed()
    options = origin.model_dump(include={"task", "part", "preprocessor"})
    request = Request.of({"model": source, "samples": samples, "column": origin.columns, **options})
    with TemporaryDirectory(prefix="farm-") as folder, closing(Exporter(settings, Path(folder))) as exporter:
        found = with_raw_samples(request, spec.signature, exporter)
    return found.options["samples"], found


def preprocessor_hint(request: Request, signature: Signature) -> str:
    """For samples that were refused, if they may be texts, images or audio that lack a preprocessor."""
    model, repository = ModelInputs(signature, request.freeze), "hf://OWNER/REPO"
    if request.model.startswith(hub.SCHEME):
        repository = hub.SCHEME + hub.split_name(request.model)[0]
    with suppress(InputError):
        for raw in filter(None, (read_raw(sample, model) for sample in request.samples)):
            return f"\nto use {raw.kind} as samples, add --preprocessor {repository}"
    return ""


def _preprocess(
    samples: Iterable[RawSamples],
    inputs: Sequence[TensorSpec],
    preprocessor: Repository,
    request: Request,
    exporter: Exporter,
) -> _Made:
    made, export = _Made(), exporter.export(request)
    for raw in RawSamples.joined(samples):
        exporter.process.require(f"reading {raw.kind}")
        if export and export.origin.task == "sentence-embedding":
            raw = raw.unpaired()
        most_tokens = ((export and export.repository) or preprocessor).most_tokens
        folder, reply = _call(raw, inputs, preprocessor, most_tokens, request, exporter)
        made.files += [folder / f"{number}.npz" for number in range(len(reply["chosen"]))]
        made.with_data += [Observation(shapes=shapes) for shapes in reply["chosen"]]
        made.others += map(Observation.model_validate, reply["others"])
        made.warnings += raw.warnings
        if not reply["chosen"]:
            raise InputError(f"{raw.place(0)} has no tokens, and nor has any other text", "pass real texts")
        if empty := reply["empty"]:
            made.warnings.append(f"{raw.place(empty[0])} has no tokens, and is left out{_so_are(empty)}")
        if overlong := reply["overlong"]:
            index, length = next(iter(overlong.items()))
            made.warnings.append(
                f"{raw.place(int(index))} has {length:,} tokens, and the model takes "
                f"{reply['most_tokens']:,}, so it is cut to that length{_so_are(overlong)}"
            )
    return made


def _call(
    raw: RawSamples,
    inputs: Sequence[TensorSpec],
    preprocessor: Repository,
    most_tokens: int | None,
    request: Request,
    exporter: Exporter,
) -> tuple[Path, Any]:
    arguments = {
        "kind": raw.kind,
        "inputs": [tensor.to_json() for tensor in inputs],
        "rows": _rows(request, inputs),
        "most_tokens": most_tokens,
    }
    if request.graph_options().has_budget:
        arguments["most_with_data"] = MOST_SAMPLES
    files = {} if raw.kind == "texts" else {item: Path(item) for item in raw.items}
    content = list(exporter.digests(files, request).values()) or raw.items
    own = exporter.digests(preprocessor.preprocessor_files, request)

    def make(folder: Path) -> Any:
        exporter.tell(f"preprocessing {counted(len(raw.items), 'sample')}")
        paths = {"preprocessor": exporter.folder_of(preprocessor.preprocessor_files), "folder": str(folder)}
        return exporter.process.call("preprocessing.preprocess", items=raw.items, **arguments, **paths)

    key = digest_of("samples", exporter.process.version, own, content, arguments)
    return exporter.cache.get(key, make, anew=request.force)


def _rows(request: Request, inputs: Sequence[TensorSpec]) -> int:
    """A sample is a batch of one, unless `--dim` rules that size out."""
    dims = read_dims(request.dims)
    names = (name for tensor in inputs for name in (*(tensor.shape or ())[:1], f"{tensor.name}.0"))
    return max(1, next((dims[name][0] for name in names if isinstance(name, str) and name in dims), 1))


def _steps(made: _Made, export: Export, request: Request, exporter: Exporter) -> list[Path]:
    """A decoder's samples hold its cache, so they are made for a few requests only."""
    if not made.files:
        return []
    assert export.repository is not None
    count = _STEPPED_FOR_A_BUDGET if request.graph_options().has_budget else _STEPPED
    places = (min(len(made.files) * number // (count - 1), len(made.files) - 1) for number in range(count))
    chosen = dict.fromkeys(made.files[index] for index in places)
    arguments = {"model": export.model, "most_tokens": export.repository.most_generated}
    folder, _ = exporter.cache.get(
        digest_of("steps", export.key, [(file.parent.name, file.name) for file in chosen]),
        lambda folder: exporter.process.call(
            "repositories.steps", requests=[*map(str, chosen)], folder=str(folder), **arguments
        ),
        anew=request.force,
    )
    return sorted(folder.glob("*.npz"))


def _so_are(indices: Sequence[Any]) -> str:
    return f"; likewise {counted(len(indices) - 1, 'other text')}" if len(indices) > 1 else ""
