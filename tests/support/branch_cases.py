"""Ifs with a branch that cannot run at the shapes of the calls that do not take it."""

from tests.support.flow_cases import FLAGGED, branches
from tests.support.repair_cases import RepairCase

_SIZE = "size = Shape<end=1>(x)"
_PAIRS = ", int64[3] pairs = {-1, 2, 4}"
_HALVES = "a = Slice(x, first, end, first, third)  b = Slice(x, second, end, first, third)"
_END = ", int64[1] end = {999}"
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
    "halves-side-by-side-under-a-flag": RepairCase(
        "if-stand-ins",
        branches(
            f"{_HALVES}  both = Concat<axis=1>(a, b)  t = Transpose(both)  p = MatMul(t, b)",
            "q = Neg(x)",
            constants=_END,
        ),
        FLAGGED,
        (4, 16, 8, 6),
    ),
    "window-where-any-is-kept": RepairCase(
        "if-stand-ins",
        branches(
            "wide = Unsqueeze(x, outer)  c = Conv(wide, taps)  p = Flatten(c)",
            "q = Neg(x)",
            before="column = Gather<axis=1>(x, zero)  far = Greater(column, high)"
            "  kept = Compress<axis=0>(x, far)  count = Shape<end=1>(kept)  some = Greater(count, first)",
            condition="some",
            constants=", int64[2] outer = {0, 1}, float[1,1,3,1] taps = {1, 2, 3}, float high = {1.5}",
        ),
        FLAGGED,
        (1, 16, 8),
    ),
    "pairs-inside-a-loop": RepairCase(
        "if-stand-ins",
        f"""(float[n,4] x, bool flag) => (float[4] y) <int64[1] first = {{0}}, int64[1] second = {{1}},
            int64[1] third = {{2}}, int64 turns = {{2}}, float[4] start = {{0, 0, 0, 0}} {_PAIRS}> {{
            y = Loop(turns, , start) <body = turn (int64 i, bool go, float[4] s) => (bool on, float[4] t) {{
                on = Identity(go)  {_SIZE}  rest = Mod(size, third)  fits = Equal(rest, first)
                more = If(fits) <then_branch = a () => (float[4] mean) {{
                        {_MERGED}  mean = ReduceMean<keepdims=0>(p, first) }},
                    else_branch = b () => (float[4] q) {{ q = ReduceMin<keepdims=0>(x, first) }}>
                t = Add(s, more) }}> }}""",
        FLAGGED,
        (2, 16, 8),
    ),
    "halves-under-a-flag": RepairCase(
        "if-stand-ins",
        branches(
            f"{_HALVES}  p = Sub(a, b)",
            "q = Neg(x)",
            constants=_END,
        ),
        FLAGGED,
        (4, 16, 8, 6),
    ),
}
