"""All that follows from the shapes of one call's inputs. It is worked out once, and kept."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from farm.records.padding import Padded
from farm.runtime.blocks import Block, blocks_of
from farm.runtime.memory import aligned
from farm.runtime.padding import Fills
from farm.runtime.ports import Port, Shape


class Corner(NamedTuple):
    shape: Shape
    blocks: tuple[Block, ...]
    fills: Fills = ()
    pattern: bytes | None = None  # of up to 4 bytes, if repeating that fills all the rest

    @property
    def is_prefix(self) -> bool:
        return len(self.blocks) == 1 and self.blocks[0].rows == 1


@dataclass(frozen=True, slots=True)
class Slot:
    """A tensor's place in the staging memory."""

    port: Port
    shape: Shape
    offset: int
    size: int
    corner: Corner | None = None  # the caller's part of it, in an engine that pads


@dataclass(eq=False, slots=True)
class Layout:
    profile: int
    shapes: dict[str, Shape]  # of the inputs, by the model's names
    values: dict[str, Shape]  # of the shape tensors among them
    host_tensors: dict[str, NDArray[Any]]  # shape tensors, in and out, by the engine's names
    inputs: list[Slot] = field(default_factory=list)
    outputs: list[Slot] = field(default_factory=list)  # those on the device whose shapes are known
    input_bytes: int = 0
    total_bytes: int = 0
    whole: "Layout | None" = None  # of a padded call: the exact profile's own, which its context knows

    def padded_from(self, shapes: dict[str, Shape], padded: Padded) -> "Layout":
        """This layout, for a caller whose inputs have these shapes."""
        inputs = [_with_corner(s, shapes[s.port.name], padded.fills(s.port.name)) for s in self.inputs]
        outputs = [_with_corner(s, padded.kept(s.port.name, s.shape), ()) for s in self.outputs]
        return replace(self, shapes=shapes, inputs=inputs, outputs=outputs, whole=self)


def _with_corner(slot: Slot, shape: Shape, fills: Fills) -> Slot:
    dtype, values = slot.port.engine_dtype, {value for _, _, value in fills}
    pattern = None
    if len(values) == 1 and None not in values:
        element = np.array(values.pop(), dtype).tobytes()
        pattern = next((element[:n] for n in (1, 2, 4) if element[:n] * (len(element) // n) == element), None)
    blocks = tuple(blocks_of(shape, slot.shape, dtype.itemsize))
    return Slot(slot.port, slot.shape, slot.offset, slot.size, Corner(shape, blocks, fills, pattern))


def pack(tensors: Sequence[tuple[Port, Shape]], start: int) -> tuple[list[Slot], int]:
    """Slots one after another, and where they end. Even an empty tensor needs an address of its own."""
    slots = []
    for port, shape in tensors:
        size = math.prod(shape) * port.engine_dtype.itemsize
        slots.append(Slot(port, shape, start, size))
        start += aligned(size or 1)
    return slots, start
