"""`y[mask] = f(x[mask])`, where f treats each element or row by itself, is `Where(mask, f(x), y)`.

Every shape then follows from the inputs' shapes, so the engine never waits for the host.
"""

import onnx_ir as ir

from farm.workers.convert.repairs.operators.nonzero import as_mask, coordinates, lacks_nonzero
from farm.workers.convert.repairs.operators.row_wise import BY_ELEMENT, ON_FLOATS, is_by_element, is_row_wise
from farm.workers.convert.rewriting import Builder, Context, Replacement, rewrite
from farm.workers.graph.nodes import (
    attribute,
    have_one_shape,
    input_at,
    made_by,
    rank_of,
    reachable,
    required_inputs,
    source_of,
    static_shape,
    upstream_of,
)


def _nonzero_behind(indices: ir.Value | None) -> ir.Node | None:
    transpose = made_by(indices and source_of(indices), "Transpose")
    if transpose is None or list(attribute(transpose, "perm", [1, 0])) != [1, 0]:
        return None
    return made_by(transpose.inputs[0], "NonZero")


def _is_masked_write(context: Context, node: ir.Node) -> bool:
    nonzero = _nonzero_behind(node.inputs[1])
    return (
        nonzero is not None
        and attribute(node, "reduction", "none") == "none"
        and lacks_nonzero(context, nonzero)
    )


@rewrite(
    "ScatterND",
    name="masked-assignment",
    description="an assignment through a mask becomes a Where",
    when=_is_masked_write,
)
def assign_with_where(node: ir.Node, b: Builder) -> Replacement:
    target, indices, updates = required_inputs(node, 3)
    nonzero = _nonzero_behind(indices)
    assert nonzero is not None
    (mask,) = required_inputs(nonzero, 1)
    if not rank_of(mask) or not rank_of(target):
        return None
    updates = _without_export_wrapping(b.context, updates, indices)
    if rank_of(mask) != rank_of(target):
        return _assign_rows(b, node, mask, updates) if _leads(mask, target) else None
    if not _fits(mask, target):
        return None
    chosen = _mask_behind(mask, target)
    if dense := _Dense(b, chosen).of(updates):
        return b.Where(as_mask(b, chosen), dense, target)
    of_rows = _mask_of_rows(b.context, mask, target)
    return (of_rows and _assign_rows(b, node, of_rows, _unflattened(b.context, updates))) or _assign_rows(
        b, node, chosen, updates
    )


def _assign_rows(b: Builder, write: ir.Node, mask: ir.Value, updates: ir.Value) -> ir.Value | None:
    """The mask has the shape of the target's first axes, or of all of them."""
    (target,) = required_inputs(write, 1)
    row_axes = list(range(rank_of(mask) or 0, rank_of(target) or 0))
    if rank_of(updates) != 1 + len(row_axes) or (rows := _on_all_rows(b, write, mask, updates)) is None:
        return None
    flags = b.Unsqueeze(as_mask(b, mask), row_axes) if row_axes else as_mask(b, mask)
    return b.Where(flags, b.Reshape(rows, b.Shape(target), allowzero=1), target)


def _on_all_rows(b: Builder, write: ir.Node, mask: ir.Value, updates: ir.Value) -> ir.Value | None:
    """The updates as if the mask had selected everything. They are of use only where it did select."""
    behind = set(upstream_of(updates, ("NonZero",)))
    selections = {v for v in behind if (nonzero := _nonzero_behind(v)) and _selects_as(nonzero, mask)}
    counts = {value for value in behind if _counts(b.context, value, mask)}
    seeds = selections | counts
    redone, nodes = set(seeds), []
    for node in write.graph or ():
        is_needed = not behind.isdisjoint(node.outputs) and seeds.isdisjoint(node.outputs)
        if is_needed and not redone.isdisjoint(node.inputs):
            redone.update(node.outputs)
            nodes.append(node)
    if not is_row_wise(b.context, nodes, selections, counts, updates):
        return None
    # What was not selected may not be there to read, so those rows read the first place instead.
    flags = b.Reshape(as_mask(b, mask), [-1])
    places = b.Where(flags, b.arange(b.size(flags, 0)), 0)
    new: dict[ir.Value | None, ir.Value] = dict.fromkeys(
        selections, b.Transpose(coordinates(b, places, mask))
    )
    for count in counts:
        new[count] = b.cast(b.Reshape(b.size(flags, 0), [1] * (rank_of(count) or 0)), count.dtype)
    for node in nodes:
        inputs = [new.get(value, value) for value in node.inputs]
        if node.op_type in ("Gather", "GatherElements", "ScatterElements") and node.inputs[1] in new:
            inputs[1] = _in_range(b, node, *filter(None, inputs[:2]))
        for old, value in zip(node.outputs, b.again(node, *inputs), strict=True):
            new[old] = value
            if value.shape is None and old.shape is not None:
                value.shape = ir.Shape([None] * len(old.shape))
    return new[updates]


def _selects_as(nonzero: ir.Node, mask: ir.Value) -> bool:
    (own,) = required_inputs(nonzero, 1)
    expand = made_by(own, "Expand")
    return own is mask or (expand is not None and expand.inputs[0] is mask and _same_shape(own, mask))


def _counts(context: Context, value: ir.Value, mask: ir.Value) -> bool:
    """Whether it is the sum of the mask, which is how PyTorch's newer exporter finds the number of rows."""
    total = made_by(value, "ReduceSum")
    cast = total and made_by(total.inputs[0], "Cast")
    if not cast or static_shape(value) not in ((), (1,)) or value.dtype != ir.DataType.INT64:
        return False
    (flags,) = required_inputs(cast, 1)
    return (
        rank_of(flags) == 1
        and mask.dtype == ir.DataType.BOOL
        and mask in (flags, _unflattened(context, flags))
    )


def _mask_of_rows(context: Context, mask: ir.Value, tensor: ir.Value) -> ir.Value | None:
    """PyTorch assigns to whole rows by spreading their mask over the elements."""
    found = _expanded_to(mask, tensor)
    if rank_of(found) != rank_of(tensor):
        return None
    while unsqueeze := made_by(found, "Unsqueeze"):
        rank, axes = rank_of(found) or 0, context.constant(unsqueeze.inputs[1])
        if axes is None or not (rank and axes.size) or min(axes % rank) != rank - axes.size:
            break
        (found,) = required_inputs(unsqueeze, 1)
    return found if found and rank_of(found) and _leads(found, tensor) else None


def _unflattened(context: Context, value: ir.Value) -> ir.Value:
    flatten = made_by(value, "Reshape")
    if flatten is None or (sizes := context.constant(flatten.inputs[1])) is None or sizes.tolist() != [-1]:
        return value
    return required_inputs(flatten, 1)[0]


def _in_range(b: Builder, gather: ir.Node, data: ir.Value, index: ir.Value) -> ir.Value:
    """A row that was not selected may compute any index."""
    size = b.cast(b.Gather(b.Shape(data), b.constant(attribute(gather, "axis", 0))), index.dtype)
    return b.Max(b.Min(index, b.Sub(size, 1)), b.Sub(0, size))


class _Dense:
    """Redoes a computation on the selected elements as one on all elements."""

    def __init__(self, b: Builder, mask: ir.Value) -> None:
        self._b = b
        self._mask = mask
        self._done: dict[ir.Value, ir.Value | None] = {}

    def of(self, value: ir.Value, depth: int = 0) -> ir.Value | None:
        if value not in self._done:
            self._done[value] = self._redo(value, depth) if depth < 200 else None
        return self._done[value]

    def _redo(self, value: ir.Value, depth: int) -> ir.Value | None:
        node = value.producer()
        if static_shape(value) in ((), (1,)):
            return value
        if node is None:
            return None
        if node.op_type == "GatherND" and not attribute(node, "batch_dims"):
            data, indices = required_inputs(node, 2)
            nonzero = _nonzero_behind(indices)
            mask = None if nonzero is None else nonzero.inputs[0]
            is_same = mask is not None and _mask_behind(mask, data) is self._mask and _fits(mask, data)
            return data if is_same else None
        if not is_by_element(node):
            return None
        inputs = [source and self.of(source, depth + 1) for source in node.inputs]
        is_whole = all(new or not old for old, new in zip(node.inputs, inputs, strict=True))
        return self._b.again(node, *inputs)[0] if is_whole else None


def _expanded_to(mask: ir.Value, tensor: ir.Value) -> ir.Value | None:
    """The mask behind `Expand(mask, Shape(tensor))`."""
    if (expand := made_by(mask, "Expand")) is None:
        return None
    return expand.inputs[0] if _measured(input_at(expand, 1)) is tensor else None


def _measured(shape: ir.Value | None) -> ir.Value | None:
    """The tensor whose whole shape this is."""
    node = made_by(shape, "Shape")
    return node.inputs[0] if node and not attribute(node, "start") and "end" not in node.attributes else None


def _mask_behind(mask: ir.Value, tensor: ir.Value) -> ir.Value:
    inner = _expanded_to(mask, tensor)
    return inner if inner is not None and _same_shape(inner, tensor) else mask


def _fits(mask: ir.Value, tensor: ir.Value) -> bool:
    """A smaller mask would index a corner of the tensor, and not broadcast over it."""
    return _expanded_to(mask, tensor) is not None or _same_shape(mask, tensor)


def _leads(mask: ir.Value, tensor: ir.Value) -> bool:
    """Whether the mask has the shape of the tensor's first axes."""
    first_axes = ir.Shape(list(tensor.shape or ())[: rank_of(mask)])
    return have_one_shape(mask, ir.Value(shape=first_axes))


def _same_shape(first: ir.Value, second: ir.Value) -> bool:
    return have_one_shape(first, second) or _shape_roots(first) == _shape_roots(second)


def _shape_roots(value: ir.Value) -> set[ir.Value]:
    """The first tensors whose shapes, broadcast together, are this one's."""
    return {found for found in reachable([value], _shaped_by) if not _shaped_by(found)}


def _shaped_by(value: ir.Value) -> list[ir.Value]:
    if node := made_by(value, *BY_ELEMENT, *ON_FLOATS):
        return [source for source in node.inputs if source is not None and rank_of(source) != 0]
    if node := made_by(value, "ScatterND"):
        return required_inputs(node, 1)
    if (node := made_by(value, "ConstantOfShape", "Expand")) and (like := _measured(node.inputs[-1])):
        return [
            like,
            *(source for source in required_inputs(node, len(node.inputs) - 1) if rank_of(source) != 0),
        ]
    return []


def _without_export_wrapping(context: Context, updates: ir.Value, indices: ir.Value) -> ir.Value:
    """PyTorch flattens the updates and slices off as many as there are indices, which is all of them."""
    cut = made_by(updates, "Slice")
    if cut is None or input_at(cut, 4) is not None:
        return updates
    data, start, end = required_inputs(cut, 3)
    first = context.constant(start)
    if first is None or first.tolist() != [0] or not _is_length_of(context, end, indices):
        return updates
    if (flatten := made_by(data, "Reshape")) and rank_of(data) == 1:
        return required_inputs(flatten, 1)[0]
    return data


def _is_length_of(context: Context, value: ir.Value, indices: ir.Value) -> bool:
    for operator in ("Unsqueeze", "Gather", "Shape"):
        node = made_by(value, operator)
        if node is None or (operator == "Shape" and node.attributes):
            return False
        if operator == "Gather" and ((axis := context.constant(node.inputs[1])) is None or axis.any()):
            return False
        (value,) = required_inputs(node, 1)
    return value is indices
