"""Device and pinned memory. A block is freed when nothing refers to it."""

import ctypes
import mmap
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np
from cuda.bindings import driver

from farm.runtime.cuda import Gpu, call

ALIGNMENT = 256  # what TensorRT asks of every address


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def size_class(size: int) -> int:
    """Rounded up to a power of two or halfway to one, so that blocks suit later, similar needs."""
    step = 1 << max(12, size.bit_length() - 2)
    return max(step, -(-size // step) * step)


def trim_host_memory() -> None:
    """Give what the process has freed back to the system."""
    ctypes.CDLL(None).malloc_trim(0)


class DeviceBlock:
    def __init__(self, gpu: Gpu, size: int) -> None:
        self.size = size
        self.pointer = int(call(driver.cuMemAlloc, max(size, 1)))
        self.shared = False  # another library was given its address, and may have work queued on it
        gpu.release_with(self, driver.cuMemFree, self.pointer)


class PinnedBlock:
    """Ordinary memory, locked in place: what CUDA allocates itself would vanish in a forked child."""

    def __init__(self, gpu: Gpu, size: int) -> None:
        pages = max(1, -(-size // mmap.PAGESIZE)) * mmap.PAGESIZE
        memory = np.empty(pages + mmap.PAGESIZE, np.uint8)
        start = -memory.ctypes.data % mmap.PAGESIZE
        self.size = size
        self.bytes = memory[start : start + pages]
        self.pointer: int = self.bytes.ctypes.data
        call(driver.cuMemHostRegister, self.pointer, pages, 0)
        gpu.release_with(self, driver.cuMemHostUnregister, self.pointer, memory)


Block = TypeVar("Block", DeviceBlock, PinnedBlock)


class Lease(Generic[Block]):
    """A block that holds a result. It goes back to its pool when the last view of that result is gone."""

    __slots__ = ("_returned", "block")

    def __init__(self, block: Block, returned: "weakref.ref[deque[Block]]") -> None:
        self.block: Block = block
        self._returned: weakref.ref[deque[Block]] = returned

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "shape": (self.block.size,),
            "typestr": "|u1",
            "data": (self.block.pointer, False),
        }

    def __del__(self) -> None:
        # This runs in any thread, at any moment, so it takes no lock.
        if (returned := self._returned()) is not None:
            returned.append(self.block)


class Pool(Generic[Block]):
    """Blocks for results. The caller serializes `take`."""

    def __init__(self, allocate: Callable[[int], Block], spare_limit: int) -> None:
        self._allocate: Callable[[int], Block] = allocate
        self._spare_limit = spare_limit
        self._returned: deque[Block] = deque()
        self._spare: dict[int, list[Block]] = {}
        self._spare_bytes = 0
        self._lent_bytes = 0

    @property
    def lent_bytes(self) -> int:
        self._collect()
        return self._lent_bytes

    def take(self, size: int) -> Lease[Block]:
        self._collect()
        size = size_class(size)
        if spare := self._spare.get(size):
            block = spare.pop()
            self._spare_bytes -= size
        else:
            block = self._allocate(size)
        self._lent_bytes += size
        return Lease(block, weakref.ref(self._returned))

    def _collect(self) -> None:
        while self._returned:
            block = self._returned.popleft()
            self._lent_bytes -= block.size
            if (
                self._spare_bytes + block.size > self._spare_limit
            ):  # start afresh: the sizes in use may have changed
                self._spare, self._spare_bytes = {}, 0
            self._spare.setdefault(block.size, []).append(block)
            self._spare_bytes += block.size
