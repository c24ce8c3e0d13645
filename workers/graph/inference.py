"""Work out the types and shapes of values, for a whole graph or for one new node."""

from collections.abc import Mapping
from functools import cache

import onnx
import onnx_ir as ir

from farm.models.graph_protos import graph_protos
from farm.workers.graph.nodes import Array, all_values, stored_tensor, subgraphs_of
from farm.workers.graph.weightless import is_large, weightless_proto

OWN_SIZE = "farm?"  # starts a name that the farm gave to an unknown size; an edit may make it untrue
_FAILURES = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError)


@cache
def find_schema(op_type: str, domain: str, version: int | None) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, version or 1, domain)
    except onnx.defs.SchemaError:
        return None


def schema_of(node: ir.Node, opsets: Mapping[str, int]) -> onnx.defs.OpSchema | None:
    return find_schema(node.op_type, node.domain, opsets.get(node.domain))


def forget_own_sizes(model: ir.Model) -> dict[ir.Value, ir.Shape]:
    """Returns the shapes that had any."""
    named = {v: v.shape for v in all_values(model) if v.shape and any(map(_is_own, v.shape))}
    for value, shape in named.items():
        value.shape = ir.Shape([None if _is_own(size) else size for size in shape])
    return named


def _is_own(size: int | ir.SymbolicDim) -> bool:
    return not isinstance(size, int) and str(size.value).startswith(OWN_SIZE)


def infer_model(model: ir.Model) -> None:
    proto = weightless_proto(model)
    values = {value.name: value for value in all_values(model)}
    for graph in graph_protos(proto.graph):
        # What was noted before may be stale. It is kept where nothing could derive it again.
        for noted in (*graph.value_info, *graph.output):
            node = values[noted.name].producer() if noted.name in values else None
            if node and _is_derivable(node, model.opset_imports):
                noted.ClearField("type")
    try:
        inferred = onnx.shape_inference.infer_shapes(proto, data_prop=True)
    except _FAILURES:
        return
    for graph in graph_protos(inferred.graph):
        body_inputs = () if graph is inferred.graph else graph.input
        for found in (*body_inputs, *graph.value_info, *graph.output):
            if found.name in values and values[found.name].const_value is None:
                _merge(values[found.name], found.type)


def infer_node(node: ir.Node, opsets: Mapping[str, int], known: Mapping[ir.Value, Array] = {}) -> None:
    """`known` has what some of its computed inputs hold."""
    schema = schema_of(node, opsets)
    inputs = [value for value in node.inputs if value is not None]
    if schema is None or any(value.type is None for value in inputs) or any(True for _ in subgraphs_of(node)):
        return
    types = {value.name or "": ir.serde.serialize_value(value).type for value in inputs}
    data = {
        value.name or "": ir.serde.serialize_tensor(tensor)
        for value in inputs
        if (tensor := stored_tensor(value)) is not None and not is_large(tensor)
    }
    data |= {value.name or "": onnx.numpy_helper.from_array(array) for value, array in known.items()}
    imports = [onnx.helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    try:
        found = onnx.shape_inference.infer_node_outputs(
            schema, ir.serde.serialize_node(node), types, data, opset_imports=imports
        )
    except _FAILURES:
        return
    for value in node.outputs:
        if value.name in found:
            _merge(value, found[value.name])


def is_map(kind: onnx.TypeProto) -> bool:
    return kind.HasField("map_type") or kind.sequence_type.elem_type.HasField("map_type")


def _is_derivable(node: ir.Node, opsets: Mapping[str, int]) -> bool:
    schema = schema_of(node, opsets)
    return schema is not None and schema.has_type_and_shape_inference_function


def _merge(value: ir.Value, found: onnx.TypeProto) -> None:
    if found.WhichOneof("value") is None or is_map(found):
        return
    value.type = ir.serde.deserialize_type_proto_for_type(found) or value.type
    merge_shape(value, ir.serde.deserialize_type_proto_for_shape(found))


def merge_shape(value: ir.Value, shape: ir.Shape | None) -> None:
    """Add to what is known of a value's shape."""
    if shape is None:
        return
    known = value.shape if value.shape is not None and len(value.shape) == len(shape) else shape
    value.shape = ir.Shape([_better(new, old) for new, old in zip(shape, known, strict=True)])


def _better(new: int | ir.SymbolicDim, old: int | ir.SymbolicDim) -> int | ir.SymbolicDim | None:
    """ONNX numbers its unknown sizes afresh in each run, so those names are not kept."""
    for size in (new, old):
        if isinstance(size, int) and size >= 0:
            return size
    for size in (new, old):
        if isinstance(size, ir.SymbolicDim) and size.value and not str(size.value).startswith("unk__"):
            return size
    return None
