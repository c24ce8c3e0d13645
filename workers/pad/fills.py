"""What the added positions of each input might hold, the likeliest first."""

from collections.abc import Iterator, Mapping
from itertools import islice

import numpy as np

from farm.records.padding import Fill
from farm.records.signature import Signature
from farm.workers.cases.inputs import MASK
from farm.workers.cases.making import Generator
from farm.workers.graph.nodes import REARRANGING, reachable, source_of, stored_tensor

Value = int | float | None

_REPEAT = None
_SHUT = -1e4  # added to a score, it leaves no weight after a softmax; and fp16 holds it
_MOST_TRIES = 32


def likely_fills(
    axes: Mapping[str, tuple[int, ...]], signature: Signature, generator: Generator
) -> Iterator[dict[str, Fill]]:
    """`axes` has the dimension's axes in each input that has it."""
    dtypes = {tensor.name: np.dtype(tensor.dtype) for tensor in signature.inputs if tensor.name in axes}
    options = {name: _values(name, dtypes[name], generator) for name in axes}
    plain = {name: values[0] for name, values in options.items()}
    repeated = dict.fromkeys(axes, _REPEAT)
    masked = {name: plain[name] if MASK.search(name) else _REPEAT for name in axes}
    tries = [plain, repeated, masked] + [
        base | {name: value} for base in (plain, masked) for name in axes for value in options[name][1:]
    ]
    for values in islice(dict.fromkeys(tuple(found.items()) for found in tries), _MOST_TRIES):
        yield {name: Fill(axes=axes[name], value=value) for name, value in values}


def _values(name: str, dtype: np.dtype[np.generic], generator: Generator) -> list[Value]:
    is_float = dtype.kind in "fV"
    values: list[Value] = [0] if is_float else [*compared_with(name, dtype, generator), 0, 1]
    if MASK.search(name):
        values = [0, 1, *([_SHUT] if is_float else [])]
        if mask := next((mask for mask in generator.masks if mask.name == name), None):
            values.insert(0, _SHUT if mask.is_added and is_float else int(not mask.high_keeps))
    return list(dict.fromkeys(values))


def compared_with(name: str, dtype: np.dtype[np.generic], generator: Generator) -> Iterator[int]:
    """A model that makes its own mask looks for its padding token."""
    moving = REARRANGING | {"Cast"}
    same = reachable(
        [generator.flow.inputs[name]],
        lambda value: (node.outputs[0] for node in value.consumers() if node.op_type in moving),
    )
    for node in (node for value in same for node in value.consumers() if node.op_type == "Equal"):
        for tensor in (stored_tensor(source_of(value, moving)) for value in node.inputs if value):
            if tensor is not None and tensor.size == 1 and (token := tensor.numpy()).astype(dtype) == token:
                yield int(token.item())
