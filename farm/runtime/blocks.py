"""Where an array lies when it is the corner of a larger one: as the blocks of rows that CUDA can copy."""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from farm.records.padding import Shape


class Block(NamedTuple):
    """In bytes. The rows lie end to end in the corner's own array, and `pitch` apart in the larger one."""

    offset: int  # in the corner's own array
    padded_offset: int
    width: int
    rows: int = 1
    pitch: int = 0


def blocks_of(corner: Shape, padded: Shape, itemsize: int) -> Iterator[Block]:
    if 0 in corner:
        return
    runs = [(itemsize, 1)]  # a count and a stride, from the innermost out
    for axis in reversed(range(len(corner))):
        count, stride = runs[-1]
        own_stride = math.prod(padded[axis + 1 :]) * itemsize
        if count * stride == own_stride:
            runs[-1] = (count * corner[axis], stride)
        elif corner[axis] > 1:
            runs.append((corner[axis], own_stride))
    (width, _), (rows, pitch), *outer = [*runs, (1, 0)]
    starts = product(*(range(0, count * stride or 1, stride or 1) for count, stride in reversed(outer)))
    for number, start in enumerate(starts):
        yield Block(number * rows * width, sum(start), width, rows, pitch)
