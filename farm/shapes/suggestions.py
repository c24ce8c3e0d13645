"""The `--dim` flags to suggest for a model that was given no shapes."""

import re
import shlex
from collections.abc import Mapping, Sequence

from farm.errors import InputError
from farm.records.signature import TensorSpec
from farm.shapes.dimensions import dynamic_axes, name_of, size_of, terms_of

_USUAL_BATCH, _USUAL_LENGTH = "1:4:16", "1:128:512"
_CACHE = re.compile(r"past|cache", re.IGNORECASE)
_FROM_ENCODER = re.compile(r"encoder|cross", re.IGNORECASE)


def missing_shapes_error(
    lacking: Mapping[str, Sequence[int]], inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec] = ()
) -> InputError:
    """`lacking` lists, by input name, the dynamic axes for which nothing was given."""
    tensors = [tensor for tensor in inputs if tensor.name in lacking]
    if rankless := next((tensor for tensor in tensors if tensor.shape is None), None):
        flag = shlex.quote(f"{rankless.name}:1x3x224x224")
        return InputError(
            f"the model does not give the rank of {rankless.name}, and no shapes were given for it",
            f"pass real inputs with --samples, or give its shape, as in --shapes {flag}",
            code="no-shapes",
        )
    flags: dict[str, str] = {}
    for tensor in tensors:
        for axis in lacking[tensor.name]:
            flags.setdefault(_label(tensor, axis), _usual_range(tensor, axis))
    flags |= {label: usual for label, usual in _cache_ranges(inputs, outputs).items() if label in flags}
    needed = [label for label in flags if size_of(label, dict.fromkeys(flags.keys() - {label}, 64)) is None]
    paste = shlex.join(word for label in needed for word in ("--dim", f"{label}={flags[label]}"))
    first = tensors[0]
    what = "" if list(lacking[first.name]) == dynamic_axes(first) else f" for {', '.join(needed)}"
    return InputError(
        f"{first.name} has dynamic dimensions, and no shapes were given{what}: {first.describe_shape()}",
        f"add {paste}, or pass real inputs with --samples",
        code="no-shapes",
    )


def _cache_ranges(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> dict[str, str]:
    """A KV cache's lengths must add up. One that is declared as `past + 1` takes a token at a time."""
    axes = [
        (tensor, axis, _label(tensor, axis))
        for tensor in inputs
        for axis in dynamic_axes(tensor)
        if not _FROM_ENCODER.search(f"{tensor.name} {_label(tensor, axis)}")
        and size_of(_label(tensor, axis), {}) is None
        and _usual_range(tensor, axis) != _USUAL_BATCH
    ]
    pasts = {label for tensor, axis, label in axes if _is_past(tensor, axis, outputs)}
    if not pasts:
        return {}
    lengths = {label for tensor, axis, label in axes if _usual_range(tensor, axis) == _USUAL_LENGTH} - pasts
    steps = {label for tensor, _, label in axes if "mask" not in tensor.name.lower()}
    is_single = any(label.replace(" ", "").endswith("+1") for label in lengths) or not lengths & steps
    step, total = ("1", "1:129:257") if is_single else ("1:1:256", "1:129:512")
    ranges = {label: step if label in steps and "total" not in label.lower() else total for label in lengths}
    return ranges | dict.fromkeys(pasts, "0:128:256")


def _is_past(tensor: TensorSpec, axis: int, outputs: Sequence[TensorSpec]) -> bool:
    """Dynamo may call it `s86`. It then goes by its input's name, or by an output of `s86 + s70`."""
    shape, name = tensor.shape or (), name_of((tensor.shape or ())[axis]) or ""
    if len(terms_of(name)) > 1 or any(word in name.lower() for word in ("total", "head")):
        return False
    if "past" in name.lower():
        return True
    if len(shape) < 3 or "mask" in tensor.name.lower():
        return False
    alike = (name_of(t.shape[axis]) or "" for t in outputs if t.shape and len(t.shape) == len(shape))
    is_extended = len(shape) > 3 and any(name != other and (1, name) in terms_of(other) for other in alike)
    return bool(_CACHE.search(tensor.name) or (name and is_extended and axis < len(shape) - 1))


def _label(tensor: TensorSpec, axis: int) -> str:
    return name_of((tensor.shape or ())[axis]) or f"{tensor.name}.{axis}"


def _usual_range(tensor: TensorSpec, axis: int) -> str:
    """A range that models with such an axis can usually run. The user is meant to edit it."""
    shape = tensor.shape or ()
    name = (name_of(shape[axis]) or "").lower()
    if "batch" in name:
        return _USUAL_BATCH
    if "chan" in name:
        return "3"
    if any(word in name for word in ("seq", "len", "token", "time")):
        return _USUAL_LENGTH
    if axis == 0:
        return _USUAL_BATCH
    if len(shape) == 4 and axis == (3 if isinstance(shape[3], int) and shape[3] <= 4 else 1):
        return "3"
    return "64:224:512" if len(shape) == 4 else _USUAL_LENGTH
