"""Ifs with a branch that cannot run at the shapes of the calls that do not take it."""

from tests.support.flow_cases import FLAGGED, branches
from tests.support.repair_cases import RepairCase

_SIZE = "size = Shape<end=1>(x)"
_PAIRS = ", int64[3] pairs = {-1, 2, 4}"
_MERGED = "r = Reshape(x, pairs)  p = ReduceMax<keepdims=0>(r, second)"


def _by_size(then, test, constants="", sizes=(1, 6, 3)):
    graph = branches(then, "q = Neg(x)", before=f"{_SIZE}  {test}", condition="fits", constants=constants)
    return RepairCase("if-stand-ins", graph, FLAGGED, sizes)


BRANCH_CASES = {
    "windows-where-the-length-divides": _by_size(
        _MERGED, "rest = Mod(size, third)  fits = Equal(rest, first)", _PAIRS, sizes=(2, 16, 8)
    ),
    "zeros-up-to-a-length": _by_size(
        "lack = Sub(three, size)  room = Concat<axis=0>(lack, four)  z = ConstantOfShape(room)"
        "  p = Concat<axis=0>(x, z)",
        "fits = Less(size, three)",
        ", int64[1] four = {4}",
    ),
    "reflection-of-what-is-long-enough": _by_size(
        'p = Pad<mode="reflect">(x, pads)', "fits = Greater(size, third)", ", int64[4] pads = {2, 0, 2, 0}"
    ),
    "pairs-under-a-flag": RepairCase(
        "if-stand-ins", branches(_MERGED, "q = Neg(x)", constants=_PAIRS), FLAGGED, (2, 16, 8, 4)
    ),
    "halves-under-a-flag": RepairCase(
        "if-stand-ins",
        branches(
            "a = Slice(x, first, end, first, third)  b = Slice(x, second, end, first, third)  p = Sub(a, b)",
            "q = Neg(x)",
            constants=", int64[1] end = {999}",
        ),
        FLAGGED,
        (4, 16, 8, 6),
    ),
}
