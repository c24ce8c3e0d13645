"""What a user asks for: the arguments of `Farm.submit`, the flags of `farm submit`, an entry of farm.yaml."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from dataclasses import field as dataclass_field
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field, ValidationError

from farm.errors import InputError, did_you_mean
from farm.records.base import Record
from farm.records.budget import Budget
from farm.records.shape_request import AUTO
from farm.records.spec import (
    BuilderOptions,
    GraphOptions,
    HardwareCompatibility,
    IoPrecision,
    Precision,
    VerifyMode,
    VerifyOptions,
)
from farm.records.targets import Target
from farm.settings import Size

DEFAULT_PRIORITY = 5
DEFAULT_TIMEOUT_SECONDS = 6 * 3600
_PRECISION_SPELLINGS = {
    "float16": "fp16",
    "half": "fp16",
    "bfloat16": "bf16",
    "float32": "fp32",
    "float8": "fp8",
}


def _several(value: Any) -> Any:
    if value is None:
        return ()
    return (value,) if isinstance(value, str | os.PathLike | Mapping) else value


def _path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _word(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _precision(value: Any) -> Any:
    return _PRECISION_SPELLINGS.get(_word(value), _word(value)) if isinstance(value, str) else value


def precisions_in(value: Any) -> list[Any]:
    """A flag or a batch file may name several, each for a job of its own. With none, this is [None]."""
    given = value if isinstance(value, list | tuple) else [value]
    words = [word for own in given for word in (isinstance(own, str) and _names(own)) or [own]]
    return list({str(_precision(word)): word for word in words}.values()) or [None]


def _names(value: Any) -> Any:
    return tuple(name.strip() for text in _several(value) for name in str(text).split(",") if name.strip())


def _budgets(value: Any) -> Any:
    """Of two for one output and measure, the last wins."""
    if isinstance(value, Mapping):
        value = [f"{measure}={limit}" for measure, limit in value.items()]
    texts = _names(value if isinstance(value, list | tuple) else str(value))
    if value == "" or (isinstance(value, list | tuple) and "" in value):  # as from a variable that is not set
        Budget.parse("")
    return tuple(sorted({(b.output, b.measure): str(b) for b in map(Budget.parse, texts)}.values()))


def joined_sets(value: Any) -> Any:
    """Several shape sets go by one name, with commas between."""
    return ",".join(map(str, value)) or None if isinstance(value, list | tuple) else value


def _padded(value: Any) -> Any:
    return (AUTO,) * value if isinstance(value, bool) else _names(value)


def _frozen_values(value: Any) -> dict[str, str]:
    if isinstance(value, Mapping):
        return {name: json.dumps(item, default=lambda array: array.tolist()) for name, item in value.items()}
    return dict(map(_frozen_value, _several(value)))


def _frozen_value(flag: str) -> tuple[str, str]:
    name, _, text = flag.rpartition("=")
    with contextlib.suppress(ValueError, RecursionError):
        if name:
            return name, json.dumps(json.loads(text.lower()))
    raise ValueError(f"{flag!r} is not NAME=VALUE with a number, true, false or a list in brackets")


Texts = Annotated[tuple[str, ...], BeforeValidator(_several)]
Word = BeforeValidator(_word)


class Request(Record):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    model: Annotated[str, BeforeValidator(_path)]
    name: str | None = Field(default=None, min_length=1, max_length=200, pattern=r"^[^\x00]*$")
    target: str | None = None
    signature: str | None = None  # of a SavedModel
    task: Annotated[str | None, Word] = None  # of a repository
    part: Annotated[str | None, Word] = None  # of an encoder-decoder
    preprocessor: Annotated[str | None, BeforeValidator(_path)] = None
    column: Annotated[tuple[str, ...], BeforeValidator(_names)] = ()

    dims: Any = None
    min_shapes: Texts = ()
    opt_shapes: Texts = ()
    max_shapes: Texts = ()
    shapes: Texts = ()
    samples: Annotated[tuple[Any, ...], BeforeValidator(_several)] = ()
    shape_set: Annotated[str | None, BeforeValidator(joined_sets)] = None
    strategy: str | None = None
    max_profiles: int | None = None
    headroom: float | None = None
    pad: Annotated[tuple[str, ...], BeforeValidator(_padded)] = ()

    precision: Annotated[Precision, BeforeValidator(_precision)] = "model"
    io_precision: Annotated[IoPrecision | None, BeforeValidator(_precision)] = None
    budget: Annotated[tuple[str, ...], BeforeValidator(_budgets)] = ()
    outputs: Annotated[tuple[str, ...], BeforeValidator(_names)] = ()
    freeze: Annotated[dict[str, str], BeforeValidator(_frozen_values)] = {}
    fallback: bool = False
    min_segment: int | None = Field(default=None, ge=1)
    workspace: Size | None = Field(default=None, gt=0, lt=1 << 62)
    optimization_level: int | None = Field(default=None, ge=0, le=5)
    tf32: bool = True
    version_compatible: bool = False
    hardware_compatibility: Annotated[HardwareCompatibility, Word] = "none"

    verify: Annotated[VerifyMode, Word] = "auto"
    rtol: float | None = Field(default=None, ge=0)
    atol: float | None = Field(default=None, ge=0)
    heal: bool = True

    priority: int = Field(default=DEFAULT_PRIORITY, ge=0, le=9)
    timeout: float = Field(default=DEFAULT_TIMEOUT_SECONDS, gt=0)
    force: bool = False

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Request":
        """Check the options. One that is None takes its default."""
        try:
            return cls.model_validate({name: value for name, value in options.items() if value is not None})
        except ValidationError as error:
            raise _plain(error.errors()[0]) from None

    def graph_options(self) -> GraphOptions:
        if self.min_segment and not self.fallback:
            raise InputError("--min-segment has no effect without --fallback", "add --fallback, or drop it")
        chosen = self.model_dump(include=set(GraphOptions.model_fields), exclude_none=True)
        return GraphOptions(**chosen)

    def builder_options(self, target: Target) -> BuilderOptions:
        if target.flavour == "rtx" and (self.version_compatible or self.hardware_compatibility != "none"):
            flag = "--version-compatible" if self.version_compatible else "--hardware-compatibility"
            raise InputError(
                f"TensorRT-RTX cannot honour {flag}",
                "drop it, or use a trt:smNN target; the target rtx is portable across RTX GPUs as it is",
            )
        if self.hardware_compatibility == "ampere-plus" and (target.capability or 0) < 80:
            raise InputError(f"an ampere-plus engine cannot be built on {target}", "use trt:sm80 or later")
        return BuilderOptions(
            workspace_bytes=self.workspace,
            optimization_level=self.optimization_level,
            tf32=self.tf32,
            version_compatible=self.version_compatible,
            hardware_compatibility=self.hardware_compatibility,
        )

    def verify_options(self) -> VerifyOptions:
        if self.verify == "off" and (self.rtol, self.atol) != (None, None):
            raise InputError("a tolerance has no effect with --verify off", "drop one of the two")
        if self.verify == "off" and self.precision == "auto":
            raise InputError(
                "--precision auto runs each engine, so --verify cannot be off", "drop one of the two"
            )
        if self.verify == "off" and not self.heal:
            raise InputError("--no-heal has no effect with --verify off", "drop one of the two")
        return VerifyOptions(mode=self.verify, rtol=self.rtol, atol=self.atol, heal=self.heal)

    def shape_flags(self) -> Iterator[str]:
        """The shape options as flags. Samples that were passed in memory have none."""
        dims = self.dims
        if isinstance(dims, Mapping):
            spans = {n: span if isinstance(span, tuple | list) else (span,) for n, span in dims.items()}
            dims = [f"{name}={':'.join(map(str, span))}" for name, span in spans.items()]
        files = [sample for sample in self.samples if isinstance(sample, str | os.PathLike)]
        given = {"dim": dims, "samples": files}
        for field in ("min_shapes", "opt_shapes", "max_shapes", "shapes", "pad"):
            given[field] = getattr(self, field)
        for field in ("shape_set", "strategy", "max_profiles", "headroom"):
            given[field] = None if getattr(self, field) is None else [getattr(self, field)]
        for field, values in given.items():
            for value in _several(values):
                yield from (f"--{field.replace('_', '-')}", str(value))


@dataclass(frozen=True)
class Entry:
    """A request before it is checked, and where it was written."""

    options: Mapping[str, Any]
    origin: str = ""
    origins: Mapping[str, str] = dataclass_field(default_factory=dict)  # of single options
    shares_flags: bool = False  # its shape flags also serve other models, which may have other names


class OptionError(InputError):
    """Names the option at fault, so that a file of requests can point at its line."""

    def __init__(self, option: str, message: str, hint: str) -> None:
        super().__init__(message, hint)
        self.option = option


def _plain(problem: Mapping[str, Any]) -> OptionError:
    option = str(problem["loc"][0])
    hint = "`farm submit --help` lists the options"
    if problem["type"] == "extra_forbidden":
        known = f"the options are {', '.join(Request.model_fields)}"
        nearest = "" if option == "output" else did_you_mean(option, Request.model_fields)  # not `outputs`
        return OptionError(option, f"there is no option {option}", nearest + known)
    if problem["type"] == "missing":
        return OptionError(option, "no model is named", "give an .onnx file, or hf://OWNER/REPO")
    if problem["type"] == "value_error":
        return OptionError(option, f"{option}: {problem['ctx']['error']}", hint)
    if option == "precision" and str(problem["input"]) in ("int4", "fp4"):
        hint = "quantize the model first; one with Q/DQ nodes is built as it is"
    if option == "precision" and "," in str(problem["input"]):
        hint = "a job has one precision: make a request for each, as submit_batch takes them"
    should = problem["msg"].replace("Input should", "it should").replace("String should", "it should")
    return OptionError(
        option, f"{option.replace('_', ' ')} cannot be {problem['input']!r:.60}: {should}", hint
    )
