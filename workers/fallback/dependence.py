"""Which tensors, and which tensors' shapes, depend on more than the shapes of some inputs."""

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from farm.shapes.dimensions import value_count
from farm.workers.graph.nodes import sizing_inputs, static_shape
from farm.workers.graph.source import Piece, Source, draws
from farm.workers.graph.specs import spec_of

# The content of any input may decide the shapes of their results.
_SELECTING = {"Compress", "If", "Loop", "NonMaxSuppression", "NonZero", "SequenceAt", "StringSplit", "Unique"}


class Dependence:
    def __init__(self, source: Source, nodes: Iterable[int], data: Iterable[ir.Value]) -> None:
        """`data` has the inputs whose content is not known beforehand."""
        self.data = set(data)  # its content depends on theirs
        self.sized: set[ir.Value] = set()  # its shape does
        for number in nodes:
            node, reads = source.nodes[number], source.reads[number]
            if node.op_type in ("Shape", "Size"):
                self.data.update(node.outputs if reads[0] in self.sized else ())
                continue
            if draws(node) or not self.data.isdisjoint(reads):
                self.data.update(node.outputs)
            shaping = reads[:1] if node.op_type.startswith("Scatter") else reads
            sizing = reads if node.op_type in _SELECTING else sizing_inputs(node)
            if not (self.sized.isdisjoint(shaping) and self.data.isdisjoint(sizing)):
                self.sized.update(value for value in node.outputs if static_shape(value) is None)
                self.data.update(node.outputs)


def sizes_from_data(source: Source, piece: Piece) -> list[ir.Value]:
    """The first small integer tensors that hold a size which a piece computes from its inputs' content."""
    found = Dependence(source, piece.own, (value for value in piece.inputs if not _may_be_size(value)))
    nodes = (source.nodes[number] for number in piece.own if source.nodes[number].op_type != "NonZero")
    pending = _small_among([value for node in nodes for value in sizing_inputs(node)], found)
    seen, first = set(pending), []
    while pending:
        value = pending.pop()
        if value in piece.inputs or source.nodes[source.makers[value]].op_type in ("Shape", "Size"):
            continue  # the shape of a selection: whatever selects would need a cut of its own
        behind = _small_among(source.reads[source.makers[value]], found)
        if _may_be_size(value) and not any(map(_may_be_size, behind)):
            first.append(value)
        else:
            pending += [other for other in behind if other not in seen]
            seen.update(behind)
    return first


def _small_among(values: Sequence[ir.Value | None], found: Dependence) -> list[ir.Value]:
    return [v for v in dict.fromkeys(values) if v and v in found.data and static_shape(v) is not None]


def _may_be_size(value: ir.Value) -> bool:
    return value.dtype in (ir.DataType.INT32, ir.DataType.INT64) and value_count(spec_of(value)) is not None
