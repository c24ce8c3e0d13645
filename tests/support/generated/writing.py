"""Write nodes, and chain steps that are drawn at random."""

from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count

import numpy as np
import onnx

STEPS = {}  # each with how often it is drawn
_DEEPEST = 2
END = 2**63 - 1


@dataclass(frozen=True)
class Tensor:
    """Of float32. Sizes of one name are equal, and a name that starts with ? depends on the data."""

    name: str
    shape: tuple

    @property
    def rank(self):
        return len(self.shape)

    def like(self, name):
        return Tensor(name, self.shape)

    def resized(self, name, axis, *sizes):
        return Tensor(name, (*self.shape[:axis], *sizes, *self.shape[axis + 1 :]))

    def declared(self):
        return onnx.helper.make_tensor_value_info(self.name, onnx.TensorProto.FLOAT, [None] * self.rank)


def step(weight=1.0):
    """Declare a function of a writer and a tensor. It gives a tensor, or None where it does not fit."""

    def declare(function):
        STEPS[function] = weight
        return function

    return declare


class Writer:
    def __init__(self, random):
        self.random = random
        self.nodes, self.weights, self.pool = [], [], []
        self.depth = 0
        self._numbers = count()

    @property
    def read(self):
        def names(nodes):
            for node in nodes:
                yield from node.input
                yield from (name for found in node.attribute for name in names(found.g.node))

        return set(names(self.nodes))

    @property
    def may_nest(self):
        return self.depth < _DEEPEST

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def between(self, low, high):
        return int(self.random.integers(low, high + 1))

    def chance(self, share):
        return bool(self.random.random() < share)

    def axis(self, x):
        return self.between(0, x.rank - 1)

    def fresh(self, start="v"):
        return f"{start}{next(self._numbers)}"

    def changed(self, *sizes):
        """The name of a size that follows from these."""
        return self.fresh("?" if any(str(size).startswith("?") for size in sizes) else "d")

    def normal(self, *shape):
        return (self.random.normal(size=shape) / np.sqrt(np.prod(shape[1:]))).astype("f")

    def op(self, operator, *inputs, outputs=None, **attributes):
        """Inputs are tensors, names, None, or constants."""
        names = [self.fresh() for _ in range(outputs or 1)]
        inputs = [self._name(given) for given in inputs]
        self.nodes.append(onnx.helper.make_node(operator, inputs, names, self.fresh(operator), **attributes))
        return names if outputs else names[0]

    def size(self, x, axis):
        """As a scalar."""
        return self.op("Gather", self.op("Shape", x), axis)

    def vector(self, scalar):
        return self.op("Unsqueeze", scalar, [0])

    def chain(self, x, length, fits=lambda result: True):
        """Some steps, one after another, each of whose results `fits`."""
        shares = np.array(list(STEPS.values()))
        while length:
            mark = len(self.nodes), len(self.pool)
            result = list(STEPS)[self.random.choice(len(shares), p=shares / shares.sum())](self, x)
            if result is not None and 1 <= result.rank <= 4 and fits(result):
                x, length = result, length - 1
                self.pool.append(x)
            else:
                del self.nodes[mark[0] :], self.pool[mark[1] :]
        return x

    def same_shape(self, x, length):
        return self.chain(x, length, lambda result: result.shape == x.shape)

    @contextmanager
    def body(self):
        """Gives the list that the nodes written meanwhile go to."""
        outer, known = self.nodes, len(self.pool)
        self.nodes, self.depth = [], self.depth + 1
        yield self.nodes
        self.nodes, self.depth = outer, self.depth - 1
        del self.pool[known:]

    def _name(self, given):
        if given is None or isinstance(given, Tensor | str):
            return getattr(given, "name", given or "")
        array = np.asarray(given)
        array = array.astype("f") if array.dtype == float else array
        self.weights.append(onnx.numpy_helper.from_array(array, self.fresh("c")))
        return self.weights[-1].name
