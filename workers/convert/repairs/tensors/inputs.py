"""Complete the inputs' shapes from what was requested, where TensorRT cannot do without."""

from collections.abc import Mapping

import onnx
import onnx_ir as ir

from farm.errors import ModelError
from farm.workers.convert.context import Context
from farm.workers.convert.observing import fixed_sizes, requested_shapes
from farm.workers.graph.nodes import all_values


def open_zero_sizes(context: Context) -> None:
    """An input's size of 0 is dynamic, unless it is 0 in all that was requested."""
    declared = {value.name: value.type.tensor_type.shape.dim for value in context.proto.graph.input}
    for tensor in context.signature.inputs:
        sizes = enumerate(declared.get(tensor.name, ()))
        zeros = [axis for axis, size in sizes if size.HasField("dim_value") and size.dim_value == 0]
        if not zeros or tensor.shape is None:
            continue
        fixed = fixed_sizes(context)
        empty = [axis for axis in zeros if fixed.get((tensor.name, axis)) == 0]
        shape = [0 if axis in empty else size for axis, size in enumerate(tensor.shape)]
        context.update_input(tensor.name, shape)
        if empty != zeros:
            for value in all_values(context.model):  # what was inferred from those zeros
                if value.producer() and value.shape is not None:
                    value.shape = ir.Shape([None if size == 0 else size for size in value.shape])
            context.record("zero-size", "an input's size of 0 is read as dynamic", [tensor.name])


def give_inputs_a_rank(context: Context) -> None:
    """The parser takes an input without a rank for a scalar."""
    for tensor in context.signature.inputs:
        if tensor.shape is not None or tensor.dtype in ("sequence", "map", "optional"):
            continue
        ranks = {len(shapes[tensor.name]) for shapes in requested_shapes(context) if tensor.name in shapes}
        if len(ranks) > 1:
            raise ModelError(
                f"{tensor.name} comes with {' and '.join(map(str, sorted(ranks)))} dimensions, and an "
                "engine's input has one rank",
                "submit the shapes of each rank as a job of their own",
                code="unsupported-model",
            )
        if ranks:
            (rank,) = ranks
            context.update_input(tensor.name, [None] * rank)
            context.record(
                "input-rank",
                "an input without a rank is given that of its shapes",
                [tensor.name],
                assumption=f"{tensor.name} has rank {rank}",
            )


def pin_dimensions(context: Context) -> None:
    """Make a dynamic dimension static if the parser needs that, and the request never varies it."""
    sizes = fixed_sizes(context) if context.is_refused() else {}
    if not sizes or not (complaints := context.complaints()):
        return
    proto = context.parser.proto_of(context.model)

    def cures(pinned: Mapping[tuple[str, int], int]) -> bool:
        left = {complaint.node for complaint in context.parser.parse(_with_sizes(proto, pinned))}
        return not left or (complaints[0].node not in left and "" not in left)

    if not cures(sizes):
        return
    for place in list(sizes):
        fewer = {other: size for other, size in sizes.items() if other != place}
        if fewer and cures(fewer):
            sizes = fewer
    for (name, axis), size in sizes.items():
        shape = next(list(tensor.shape or ()) for tensor in context.signature.inputs if tensor.name == name)
        shape[axis] = size
        context.update_input(name, shape)
        context.record(
            "static-dimension",
            "a dynamic dimension that TensorRT needs to know is made static",
            [name],
            assumption=f"dimension {axis} of {name} is always {size}",
        )


def _with_sizes(proto: onnx.ModelProto, sizes: Mapping[tuple[str, int], int]) -> onnx.ModelProto:
    pinned = onnx.ModelProto()
    pinned.CopyFrom(proto)
    for value in pinned.graph.input:
        for axis, dimension in enumerate(value.type.tensor_type.shape.dim):
            if (value.name, axis) in sizes:
                dimension.dim_value = sizes[value.name, axis]
    return pinned
