"""Raise a model's opset, so that every pass can write nodes in one modern form."""

from bisect import bisect_left
from contextlib import suppress
from copy import copy

import onnx
import onnx.version_converter
import onnx_ir as ir

from farm.models.graph_protos import graph_protos
from farm.workers.graph.inference import find_schema
from farm.workers.graph.old_forms import after_upgrade, before_upgrade
from farm.workers.graph.weightless import is_large, weightless_proto

WORKING_OPSET = 18
_REFUSALS = (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError)
_SET_ASIDE = "farm.undefined"


def upgraded(model: ir.Model, version: int) -> ir.Model:
    """A copy at that opset, with the same weights. Raises RuntimeError if ONNX cannot convert a node."""
    proto, first = weightless_proto(model), model.opset_imports[""]
    before_upgrade(graph_protos(proto.graph), first)
    # The converter stops at a node that it has no definition of, unless that is in another domain.
    for graph in graph_protos(proto.graph):
        for node in graph.node:
            if not node.domain and _is_undefined(node.op_type, first):
                node.domain = _SET_ASIDE
    proto.opset_import.add(domain=_SET_ASIDE, version=1)
    weights = {
        name: value.const_value
        for name, value in model.graph.initializers.items()
        if value.const_value is not None and is_large(value.const_value)
    }
    try:
        converted = ir.serde.deserialize_model(onnx.version_converter.convert_version(proto, version))
    except _REFUSALS as error:
        raise RuntimeError(f"{_first_refused(proto, version)}{error}") from error
    del converted.opset_imports[_SET_ASIDE]
    for made in converted.graph.all_nodes():
        made.domain = "" if made.domain == _SET_ASIDE else made.domain
    for name, value in converted.graph.initializers.items():
        value.const_value = weights.get(name, value.const_value)
    converted.ir_version = max(model.ir_version, onnx.helper.find_min_ir_version_for([_opset_id(version)]))
    if version > first:
        after_upgrade(converted, first)
    return converted


def _first_refused(proto: onnx.ModelProto, version: int) -> str:
    """ONNX seldom names the node."""

    def is_refused(count: int) -> bool:
        start = copy(proto)
        del start.graph.node[count:], start.graph.output[:], start.graph.value_info[:]
        with suppress(*_REFUSALS):
            onnx.version_converter.convert_version(start, version)
            return False
        return True

    count = bisect_left(range(len(proto.graph.node) + 1), True, key=is_refused)
    nodes = proto.graph.node[count - 1 : count] if count else []
    return "".join(f"{node.op_type} node {node.name}: " for node in nodes)


def _is_undefined(op_type: str, opset: int) -> bool:
    schema = find_schema(op_type, "", opset)
    return schema is None or schema.deprecated


def _opset_id(version: int) -> onnx.OperatorSetIdProto:
    return onnx.helper.make_opsetid("", version)
