"""`--outputs`, `--freeze` and `--io-precision`: the user's own edits, which the reference gets too."""

import onnx_ir as ir

from farm.errors import InputError, did_you_mean
from farm.workers.convert.context import Context
from farm.workers.convert.repairs.precision.ends import narrow_ends
from farm.workers.graph.nodes import as_tensor, is_used, shape_of
from farm.workers.graph.specs import frozen_array, spec_of


def apply_options(context: Context) -> None:
    options = context.task.spec.graph
    for name, text in options.freeze.items():
        _freeze(context, name, text)
    if options.outputs:
        _cut(context, list(dict.fromkeys(options.outputs)))
    if options.io_precision:
        narrow_ends(context, options.io_precision)


def _freeze(context: Context, name: str, text: str) -> None:
    graph = context.model.graph
    listed = [value.name for value in context.proto.graph.input]
    if name not in listed:
        raise InputError(
            f"--freeze: the model has no input {name}",
            f"{did_you_mean(name, listed)}its inputs are {', '.join(listed[:20])}",
        )
    value = next((v for v in graph.inputs if v.name == name), None) or graph.initializers[name]
    tensor = as_tensor(frozen_array(value, text))
    value.const_value, value.shape = tensor, shape_of(tensor)
    if value.is_graph_input():
        graph.inputs.remove(value)
        graph.register_initializer(value)
    inputs = tuple(kept for kept in context.signature.inputs if kept.name != name)
    context.signature = context.signature.model_copy(update={"inputs": inputs})
    context.record("freeze", "an input is fixed to the value that was asked for", [name])


def _cut(context: Context, names: list[str]) -> None:
    graph = context.model.graph
    values = ir.convenience.create_value_mapping(graph, include_subgraphs=False)
    for name in names:
        if name not in values:
            raise InputError(
                f"--outputs: the model has no tensor {name}", _hint_for(context, name, list(values))
            )
    graph.outputs[:] = [values[name] for name in names]
    context.record("outputs", "the graph is cut at the tensors that were asked for")
    context.infer()
    declared = {tensor.name: tensor for tensor in context.signature.outputs}
    outputs = tuple(declared.get(name) or spec_of(values[name]) for name in names)
    # An idle input stays, so that samples and shapes still fit, unless no engine could take it.
    idle = [
        v for v in graph.inputs if not is_used(v) and spec_of(v).dtype in ("string", "sequence", "undefined")
    ]
    for value in idle:
        graph.inputs.remove(value)
    inputs = tuple(t for t in context.signature.inputs if t.name not in {value.name for value in idle})
    context.signature = context.signature.model_copy(update={"inputs": inputs, "outputs": outputs})


def _hint_for(context: Context, name: str, tensors: list[str]) -> str:
    for node in context.nodes():
        results = [value.name or "" for value in node.outputs]
        if node.graph is not context.model.graph and name in (node.name, *results):
            return "that lies inside the body of an If or Loop; name a tensor of the main graph"
        if node.name == name:
            return f"that is a node; its output is {', '.join(results)}"
    return f"{did_you_mean(name, tensors)}name the output of a node, as Netron shows it"
