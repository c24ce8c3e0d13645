"""Count the shapes that a serving process sees, for the farm to plan profiles from."""

import atexit
import logging
import math
import os
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from farm.errors import InputError
from farm.records.shape_request import Observation, check_set_name
from farm.shapes.dimensions import MAX_COLLECTED_VALUES
from farm.shapes.export import json_lines

if TYPE_CHECKING:
    from farm.client import Farm
    from farm.db.shape_sets import ShapeSets

_log = logging.getLogger("farm.recorder")
_EXIT_WAIT = 5.0  # seconds that a farm which is down can delay the process's exit
_MAX_MATRIX_VALUES = 64  # an integer matrix with more distinct values than this holds data, such as token ids

# Every input's name, shape and values in turn, flat because that is the quickest to build and hash.
_Key = tuple[Any, ...]
_Values = tuple[int, ...] | None


class ShapeRecorder:
    """Counts each request's shapes in memory. A thread of its own writes them to a file or a shape set.

        recorder = ShapeRecorder(shape_set="prod")
        recorder.record({"input_ids": ids})

    At most `max_shapes` distinct requests wait to be written; others are only counted, in `dropped`.
    `shape_tensors` names the inputs whose values are read. By default those are all integer inputs of up to
    8 elements, and reading one that is on a GPU waits for its stream.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        shape_set: str | None = None,
        farm: "Farm | None" = None,
        flush_seconds: float = 10.0,
        max_shapes: int = 10_000,
        shape_tensors: Iterable[str] | None = None,
    ) -> None:
        if (path is None) == (shape_set is None):
            raise InputError("a recorder needs one place to write to", "pass a path, or shape_set=NAME")
        if not flush_seconds > 0 or max_shapes < 1:
            raise InputError(
                "flush_seconds and max_shapes must be above 0", "leave them out for the defaults"
            )
        self.dropped = 0
        self._path = None if path is None else Path(path).absolute()
        self._shape_set = None if shape_set is None else check_set_name(shape_set)
        self._farm = farm
        self._flush_seconds = min(flush_seconds, threading.TIMEOUT_MAX)
        self._max_shapes = max_shapes
        self._shape_tensors = None if shape_tensors is None else frozenset(shape_tensors)
        self._integer_types: dict[object, bool] = {}
        self._matrix_values: dict[str, set[_Values]] = {}
        self._closed = False
        self._start()
        _recorders.add(self)

    def record(self, inputs: Mapping[str, Any]) -> None:
        """Count one request of NumPy, torch or CuPy arrays by input name. This never raises or waits."""
        try:
            key: _Key = ()
            for name, array in inputs.items():
                try:
                    shape, is_integer = array.shape, self._integer_types[array.dtype]
                except (AttributeError, KeyError):
                    array, shape, is_integer = self._inspect(array)
                small = is_integer and 0 < math.prod(shape) <= MAX_COLLECTED_VALUES
                key += (name, shape, self._values(name, array, len(shape)) if small else None)
            self._count(key)
        except Exception as error:
            self._drop(error)

    def record_shapes(
        self, shapes: Mapping[str, Sequence[int]], values: Mapping[str, Sequence[int]] | None = None
    ) -> None:
        """Count one request whose shapes, and shape tensors' values, are already known."""
        try:
            key: _Key = ()
            for name, shape in shapes.items():
                key += (name, tuple(shape), tuple(values[name]) if values and name in values else None)
            for name in values.keys() - shapes.keys() if values else ():
                key += (name, None, tuple((values or {})[name]))
            self._count(key)
        except Exception as error:
            self._drop(error)

    def flush(self, timeout: float = 5.0) -> bool:
        """Write the counts now. False if that failed or took too long; they are kept for the next try."""
        request = _Flush()
        with self._lock:
            if self._finished or self._thread is None:
                return not self._counts
            self._flushes.append(request)
        self._wake.set()
        return request.done.wait(timeout) and request.written

    def close(self, timeout: float = 5.0) -> bool:
        """Write what is left and stop. This also happens when the process exits."""
        with self._lock:
            self._closed = True
        _recorders.discard(self)
        return self.flush(timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self) -> None:
        """Also called in a forked child, which has no thread and must not write its parent's counts again."""
        self._lock = threading.Lock()
        self._counts: dict[_Key, int] = {}
        self._flushes: list[_Flush] = []
        self._wake = threading.Event()
        self._failing = self._finished = False
        self._thread: threading.Thread | None = None
        self._shape_sets: ShapeSets | None = None

    def _count(self, key: _Key) -> None:
        with self._lock:
            count = self._counts.get(key)
            if count:
                self._counts[key] = count + 1
                return
            if len(self._counts) >= self._max_shapes or self._closed:
                self.dropped += 1
                return
            _observation(key, 1)  # what cannot be written is refused here, and spoils no batch
            self._counts[key] = 1
            if len(self._counts) * 2 >= self._max_shapes and not self._failing:
                self._wake.set()
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._write_until_closed, name="farm-recorder", daemon=True
                )
                self._thread.start()

    def _inspect(self, array: Any) -> tuple[Any, tuple[int, ...], bool]:
        """The slow way, for a type not met before and for plain numbers and lists."""
        if not hasattr(array, "dtype"):
            import numpy as np

            array = np.asarray(array)
        is_integer = str(array.dtype).removeprefix("torch.").startswith(("int", "uint"))
        if len(self._integer_types) < 256:  # strings have a type for every length
            self._integer_types[array.dtype] = is_integer
        return array, array.shape, is_integer

    def _values(self, name: str, array: Any, rank: int) -> _Values:
        if self._shape_tensors is not None and name not in self._shape_tensors:
            return None
        if rank < 2:
            return tuple(array.tolist()) if rank else (array.item(),)
        seen = self._matrix_values.get(name) or self._matrix_values.setdefault(name, set())
        if len(seen) > _MAX_MATRIX_VALUES:
            return None
        values = tuple(array.ravel().tolist())
        if self._shape_tensors is None:
            seen.add(values)
        return values

    def _drop(self, error: Exception) -> None:
        with self._lock:
            self.dropped += 1
            first = self.dropped == 1
        if first:
            _log.warning(
                "a request's shapes were not recorded; pass a dict of arrays by input name: %s", error
            )

    def _write_until_closed(self) -> None:
        if self._shape_set:
            with suppress(Exception):  # early, so that a short process's exit need not wait for it
                self._open_shape_sets()
        while not self._finished:
            self._wake.wait(self._flush_seconds)
            self._wake.clear()
            with self._lock:
                last = self._closed
                counts, self._counts = self._counts, {}
                flushes, self._flushes = self._flushes, []
            written = self._try_to_write(counts)
            with self._lock:
                if last:
                    self._finished = True
                    flushes += self._flushes
            for request in flushes:
                request.written = written
                request.done.set()

    def _try_to_write(self, counts: dict[_Key, int]) -> bool:
        try:
            if counts:
                self._write([_observation(key, count) for key, count in counts.items()])
        except Exception as error:
            if not self._failing:
                _log.warning("shapes cannot be written now, and are kept for later: %s", error)
            self._failing = True
            self._put_back(counts)
            return False
        self._failing = False
        return True

    def _put_back(self, counts: dict[_Key, int]) -> None:
        with self._lock:
            for key, count in self._counts.items():
                if key in counts or len(counts) < self._max_shapes:
                    counts[key] = counts.get(key, 0) + count
                else:
                    self.dropped += count
            self._counts = counts

    def _write(self, observations: list[Observation]) -> None:
        if self._path:
            _append(self._path, "".join(json_lines(observations)).encode())
        elif self._shape_set:
            self._open_shape_sets().add(self._shape_set, observations)

    def _open_shape_sets(self) -> "ShapeSets":
        """With connections of its own, which a forked child must not share."""
        if self._shape_sets is None:
            from farm.client.opening import open_backend

            self._shape_sets = open_backend(self._farm.settings if self._farm else None).shape_sets
        return self._shape_sets


class _Flush:
    def __init__(self) -> None:
        self.done = threading.Event()
        self.written = False


def _observation(key: _Key, count: int) -> Observation:
    inputs = list(zip(key[::3], key[1::3], key[2::3], strict=True))
    return Observation(
        shapes={name: tuple(shape) for name, shape, _ in inputs if shape is not None},
        values={name: values for name, _, values in inputs if values is not None},
        count=count,
    )


def _append(path: Path, lines: bytes) -> None:
    """One write, so that the lines of several processes do not mix."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab", buffering=0) as file:
        written = file.write(lines)
        if written < len(lines):  # the disk is full: leave no half line, as all are written again
            file.truncate(file.tell() - written)
            raise OSError(f"no room to write to {path}")


_recorders: "weakref.WeakSet[ShapeRecorder]" = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for recorder in list(_recorders):
        recorder.close(_EXIT_WAIT)


def _restart_all() -> None:
    for recorder in _recorders:
        recorder._start()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_all)
