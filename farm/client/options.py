"""The options of a submit, for editors and type checkers. `Request` is what checks them."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypedDict

from farm.records.spec import HardwareCompatibility, IoPrecision, Precision, VerifyMode

_Texts = str | Sequence[str]


class _Module(Protocol):
    """A `torch.nn.Module`."""

    def named_parameters(self) -> Any: ...


class _Tensor(Protocol):
    @property
    def shape(self) -> Any: ...


Model = str | os.PathLike[str] | _Module  # an `ExportedProgram` has that method too
# A path, or arrays by input name. A module's may also be a tensor, or a tuple of its arguments.
_Sample = str | os.PathLike[str] | Mapping[str, Any] | _Tensor | tuple[_Tensor, ...]


class SubmitOptions(TypedDict, total=False):
    """The flags of `farm submit`, as keywords."""

    name: str | None
    target: str | None
    signature: str | None
    task: str | None
    part: str | None
    preprocessor: str | os.PathLike[str] | None
    column: _Texts
    dims: Mapping[str, int | str | Sequence[int]] | _Texts | None
    min_shapes: _Texts
    opt_shapes: _Texts
    max_shapes: _Texts
    shapes: _Texts
    samples: _Sample | Sequence[_Sample]
    shape_set: _Texts | None
    strategy: str | None
    max_profiles: int | None
    headroom: float | None
    pad: _Texts
    precision: Precision
    io_precision: IoPrecision | None
    budget: Mapping[str, float] | _Texts
    outputs: _Texts
    freeze: Mapping[str, Any] | _Texts
    fallback: bool
    min_segment: int | None
    workspace: int | str | None
    optimization_level: int | None
    tf32: bool
    version_compatible: bool
    hardware_compatibility: HardwareCompatibility
    verify: VerifyMode
    rtol: float | None
    atol: float | None
    heal: bool
    priority: int
    timeout: float
    force: bool


class RepeatOptions(TypedDict, total=False):
    """The flags that go with `farm submit --repeat`."""

    name: str | None
    samples: _Sample | Sequence[_Sample]
    shape_set: _Texts | None
    strategy: str | None
    max_profiles: int | None
    headroom: float | None
    priority: int
    timeout: float
    force: bool


class BatchRequest(SubmitOptions):
    """One request of `Farm.submit_batch`."""

    model: Model
