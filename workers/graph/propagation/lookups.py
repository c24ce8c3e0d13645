"""A GatherND whose indices are counted out from shapes, which is how dynamo reads an attention mask.

The indices are too many to follow, but each of their columns only repeats a short range.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from farm.workers.graph.propagation.symbols import CannotRunError, Node, Tensor

_REPEATING = ("Unsqueeze", "Expand", "Reshape", "Identity")


class Lookup(NamedTuple):
    node: Node
    columns: list[str]  # the tensor that each repeats

    def check(self, tensors: Mapping[str, Tensor]) -> None:
        data, indices = map(tensors.get, self.node.inputs[:2])
        if not (data and indices and indices.size and indices.shape[-1:] == (len(self.columns),)):
            return
        for axis, (size, name) in enumerate(zip(data.shape, self.columns, strict=False)):
            value = tensors[name].value if name in tensors else None
            if value is not None and (index := value.max(initial=-1)) >= size:
                raise CannotRunError(
                    f"{self.node} reads index {index} of {self.node.inputs[0]}, {list(data.shape)}: "
                    f"dimension {axis} is only {size}"
                )


def find_lookups(nodes: Sequence[Node]) -> Iterator[Lookup]:
    """`nodes` are in order."""
    makers: dict[str, Node] = {}
    sources: dict[str, str] = {}
    for node in nodes:
        if node.operator in _REPEATING and node.inputs and node.outputs:
            sources[node.outputs[0]] = sources.get(node.inputs[0], node.inputs[0])
        elif node.operator == "Concat" and node.outputs and node.attributes.get("axis") == -1:
            makers[node.outputs[0]] = node
        elif node.operator == "GatherND" and len(node.inputs) == 2:
            joined = makers.get(node.inputs[1])
            if joined and not node.attributes.get("batch_dims"):
                yield Lookup(node, [sources.get(name, name) for name in joined.inputs])
