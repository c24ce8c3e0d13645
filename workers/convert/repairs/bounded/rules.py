"""How an operator is done on padded tensors. A rule that returns None leaves the node its true sizes."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from farm.workers.convert.repairs.bounded.counts import Count, number
from farm.workers.convert.repairs.bounded.knowledge import Knowledge
from farm.workers.convert.repairs.bounded.padded import Padded
from farm.workers.convert.rewriting import CannotRepairError
from farm.workers.graph.nodes import input_at

Result = Padded | Sequence[Padded] | None
Rule = Callable[[Knowledge, ir.Node], Result]
RULES: dict[str, Rule] = {}


def rule(*operators: str) -> Callable[[Rule], Rule]:
    def declare(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(operators, function))
        return function

    return declare


def numbers_at(k: Knowledge, node: ir.Node, index: int) -> list[int] | None:
    """An optional input, such as the axes, that must be a constant."""
    given = input_at(node, index)
    known = k.b.context.constant(given)
    if given is not None and known is None:
        raise CannotRepairError("its axes or steps are not constant")
    return None if known is None else list(known.ravel().tolist())


def as_size(k: Knowledge, count: Count) -> Count:
    """A count that is to size an axis, and so needs a bound."""
    if count.most is None:
        raise CannotRepairError("a size that depends on the data has no upper bound")
    return count if count.is_natural else count.at_least(number(k.b, 0))
