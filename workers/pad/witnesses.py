"""A change can stop by luck where a model decides or picks. So what it decides by is looked at too."""

from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from farm.runtime.padding import corner
from farm.workers.cases.flow import Flow
from farm.workers.graph.nodes import (
    REARRANGING,
    Array,
    attribute,
    input_at,
    reachable,
    source_of,
    stored_tensor,
)
from farm.workers.pad.differences import difference, finite, typical_size

_PICKING = frozenset({"ArgMax", "ArgMin", "TopK", "ReduceMax", "ReduceMin", "GlobalMaxPool"})
_DECIDING = frozenset(
    {"ArgMax", "ArgMin", "TopK", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal"}
    | {"Sign", "Round", "Floor", "Ceil", "NonZero", "NonMaxSuppression", "Hardmax", "Max", "Min", "Clip"}
)
_SQUASHING = REARRANGING | {"Sigmoid", "Softmax", "Tanh", "Relu", "Clip", "Cast"}
_MOST_NODES = 64  # the last ones, since each keeps a tensor in memory
_HOPELESS = 50  # an entry that is so far behind the winner has been masked


class Witnesses:
    def __init__(self, flow: Flow) -> None:
        data = set(reachable(flow.inputs.values(), _computed_from))
        nodes = [n for n in flow.nodes if n.op_type in _DECIDING | _PICKING and not data.isdisjoint(n.inputs)]
        self._compared: dict[str, str] = {}  # each with an output that it leads to
        self._picks: list[tuple[ir.Node, str]] = []
        for name, output in flow.outputs.items():
            if (source := source_of(output, _SQUASHING)).producer() and source.name not in flow.outputs:
                self._compared[source.name or ""] = name
        for node in nodes[-_MOST_NODES:]:
            for name in sorted(flow.outputs_after(node.outputs))[:1]:
                if node.op_type in _DECIDING:
                    inner = (v for v in node.inputs if v in data and v and v.producer())
                    self._compared |= {v.name or "": name for v in inner if v.name not in flow.outputs}
                if node.op_type in _PICKING and not _only_steadies(node):
                    self._picks.append((node, name))
        picked = (node.inputs[0] for node, _ in self._picks)
        inner_names = (value.name or "" for value in picked if value and value.producer())
        self.names = [n for n in dict.fromkeys([*self._compared, *inner_names]) if n not in flow.outputs]

    def change(self, own: Mapping[str, Array], padded: Mapping[str, Array], tolerance: float) -> str | None:
        for name, output in self._compared.items():
            wanted, whole = np.asarray(own[name]), np.asarray(padded[name])
            got = whole[corner(wanted.shape)] if whole.ndim == wanted.ndim else whole
            if (found := difference(wanted, got, tolerance)) and not _is_among(wanted, whole, tolerance):
                return f"what output {output} is chosen by {found}"
        return None

    def rival(self, own: Mapping[str, Array], padded: Mapping[str, Array], tolerance: float) -> str | None:
        """An added entry that beats any real one would win in some other request."""
        for node, output in self._picks:
            name = (node.inputs[0] and node.inputs[0].name) or ""
            if _may_win(node, np.asarray(own[name]), np.asarray(padded[name]), tolerance):
                return f"an added position may be what {node.op_type} picks for output {output}"
        return None


def _computed_from(value: ir.Value) -> Iterator[ir.Value]:
    readers = (node for node in value.consumers() if node.op_type not in ("Shape", "Size"))
    return (result for node in readers for result in node.outputs)


def _only_steadies(node: ir.Node) -> bool:
    """A softmax that is written out takes the greatest score off, and any other number would do."""
    readers = node.outputs[0].consumers()
    return bool(readers) and all(
        reader.op_type == "Sub"
        and reader.inputs[0] is node.inputs[0]
        and all(after.op_type == "Exp" for after in reader.outputs[0].consumers())
        for reader in readers
    )


def _is_among(wanted: Array, whole: Array, tolerance: float) -> bool:
    """Where rows were flattened or reversed, a request's entries lie elsewhere than in the corner."""
    if whole.size <= wanted.size:
        return False
    if wanted.dtype.kind not in "fV":
        return bool(np.isin(wanted, whole).all())
    wanted, known = finite(wanted).ravel(), np.sort(finite(whole), axis=None)
    at = np.searchsorted(known, wanted)
    gaps = np.fmin(*(np.abs(known[np.clip(at - back, 0, known.size - 1)] - wanted) for back in (0, 1)))
    return not (gaps > tolerance * (np.abs(wanted) + typical_size(wanted))).any()


def _may_win(node: ir.Node, real: Array, whole: Array, tolerance: float) -> bool:
    axes = _picked_axes(node, real.ndim) if real.ndim == whole.ndim and real.size else []
    if all(whole.shape[axis] <= real.shape[axis] for axis in axes):
        return False
    sign = -1 if node.op_type.endswith("Min") or not attribute(node, "largest", 1) else 1
    whole = whole[tuple(slice(None if axis in axes else size) for axis, size in enumerate(real.shape))]
    entries = np.prod([whole.shape[axis] for axis in axes]), np.prod([real.shape[axis] for axis in axes])
    whole, real = (
        sign * np.moveaxis(finite(array), axes, range(-len(axes), 0)).reshape(-1, count)
        for array, count in zip((whole, real), entries, strict=True)
    )
    slack = tolerance * typical_size(real)
    harmless = np.maximum(real.min(axis=1), real.max(axis=1) - _HOPELESS) + slack
    return any(
        not _is_among(rivals, np.tile(own, rivals.size + 1)[: max(own.size, rivals.size + 1)], tolerance)
        for own, row, limit in zip(real, whole, harmless, strict=True)
        if (rivals := row[row > limit]).size
    )


def _picked_axes(node: ir.Node, rank: int) -> list[int]:
    if node.op_type == "GlobalMaxPool":
        return list(range(2, rank))
    if not node.op_type.startswith("Reduce"):
        return [attribute(node, "axis", -1 if node.op_type == "TopK" else 0) % rank]
    given = input_at(node, 1)
    if given is None:
        return [axis % rank for axis in attribute(node, "axes") or range(rank)]
    known = stored_tensor(source_of(given))
    return [] if known is None else [int(axis) % rank for axis in known.numpy().flat]
