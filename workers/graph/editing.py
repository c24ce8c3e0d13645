"""A model that is edited only to be measured: load it, add nodes, and run it without copying its weights."""

from collections.abc import Collection
from copy import copy
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from farm.models.graph_protos import graph_protos
from farm.models.onnx_file import external_files, open_model
from farm.runtime.onnx_session import OnnxRuntimeError
from farm.workers.graph.inference import infer_model, infer_node, is_map
from farm.workers.graph.loading import load_graph, make_names_unique
from farm.workers.graph.nodes import as_tensor, remove_dead_code, shape_of
from farm.workers.graph.opsets import upgraded
from farm.workers.graph.reference import Reference
from farm.workers.graph.weightless import absent, weights_swapped

_LEAST_OPSET = 13  # from which the added nodes take their bounds and axes as inputs
_PREFIX = "farm-measure"


class EditedModel:
    def __init__(self, path: Path, inputs: Collection[str], *, opset: int = _LEAST_OPSET) -> None:
        """Raises `OnnxRuntimeError` for a model that is too old to be edited."""
        self._path = path
        proto = open_model(path)
        files = {path.name: path, **external_files(path, proto)}
        self._locations = {str(file.resolve()): name for name, file in files.items()}
        # `onnx-ir` has no maps, and drops their types.
        ends = (*proto.graph.input, *proto.graph.output)
        self._maps = {value.name: copy(value.type) for value in ends if is_map(value.type)}
        self.model = load_graph(proto, path, inputs)
        self.is_upgraded = self.model.opset_imports.setdefault("", opset) < opset
        if self.is_upgraded:
            try:
                self.model = upgraded(self.model, opset)
            except RuntimeError as error:
                raise OnnxRuntimeError(f"its opset cannot be raised: {error}") from error
            make_names_unique(self.model)
        self.graph = self.model.graph
        remove_dead_code(self.graph)
        infer_model(self.model)
        self._guess_missing_types()
        self._numbers = count()
        self._constants: dict[object, ir.Value] = {}

    def new_input(self, dtype: ir.DataType = ir.DataType.FLOAT) -> ir.Value:
        self.graph.inputs.append(ir.val(self._name(), dtype, ir.Shape(())))
        return self.graph.inputs[-1]

    def node(self, added: list[ir.Node], op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """Put a new node in `added`, for the caller to place. An input may be a number or an array."""
        values = [v if v is None or isinstance(v, ir.Value) else self._constant(v) for v in inputs]
        name = self._name()
        added.append(ir.node(op_type, values, attributes, outputs=[ir.Value(name=name)], name=name))
        return added[-1].outputs[0]

    @staticmethod
    def place_after(value: ir.Value, nodes: list[ir.Node]) -> None:
        graph = value.graph
        assert isinstance(graph, ir.Graph)
        if nodes and (producer := value.producer()):
            graph.insert_after(producer, nodes)
        elif nodes:
            graph.insert_before(graph[0], nodes)

    def open(self) -> Reference:
        def in_place(_: ir.Value, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
            if not isinstance(tensor, ir.ExternalTensor):
                return tensor
            return absent(tensor, self._locations[str(tensor.location)], tensor.offset or 0)

        with weights_swapped(self.model, in_place):
            proto = ir.serde.serialize_model(self.model)
        for value in (*proto.graph.input, *proto.graph.output):
            if value.name in self._maps:
                value.type.CopyFrom(self._maps[value.name])
        # onnxruntime shares memory between tensors whose sizes have one name, which need not be one size.
        for value in (own for graph in graph_protos(proto.graph) for own in graph.value_info):
            for size in value.type.tensor_type.shape.dim:
                size.ClearField("dim_param")
        return Reference(self._path, edited=proto)

    def _constant(self, data: Any) -> ir.Value:
        key = (data.dtype.str, data.shape, data.tobytes()) if isinstance(data, np.ndarray) else repr(data)
        if key not in self._constants:
            tensor = as_tensor(data)
            self._constants[key] = ir.val(self._name(), tensor.dtype, shape_of(tensor), const_value=tensor)
            self.graph.register_initializer(self._constants[key])
        return self._constants[key]

    def _name(self) -> str:
        return f"{_PREFIX}-{next(self._numbers)}"

    def _guess_missing_types(self) -> None:
        """ONNX cannot infer through onnxruntime's own operators. Most give the type of their first float."""
        for node in self.graph.all_nodes():
            if not node.outputs or node.outputs[0].type is not None:
                continue
            floats = (v for v in node.inputs if v is not None and v.dtype and v.dtype.is_floating_point())
            if node.domain != "com.microsoft":
                infer_node(node, self.model.opset_imports)
            elif not node.op_type.startswith(("QLinear", "QGemm", "Quantize")) and (
                first := next(floats, None)
            ):
                sums = node.outputs[3:4] if node.op_type.startswith("Skip") else ()
                for value in (node.outputs[0], *sums):
                    value.type = first.type
