"""Keep the capture of a CUDA graph apart from the work of other threads.

CUDA refuses a wait for a whole GPU during a capture. And TensorRT-RTX can crash the process if one
engine is enqueued while another is captured.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Gate:
    """Lets any number of threads through `with gate`, or one through `alone`. A thread enters only once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._inside = 0
        self._closed = False

    def __enter__(self) -> None:
        with self._lock:
            while self._closed:
                self._changed.wait()
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if self._closed:
                self._changed.notify_all()

    @contextmanager
    def alone(self, seconds: float) -> Iterator[bool]:
        """Keep newcomers out. Gives False, with the gate open again, if the others do not leave in time."""
        is_mine = False
        try:
            with self._lock:
                if self._changed.wait_for(lambda: not self._closed, seconds):
                    self._closed = is_mine = True
                is_empty = is_mine and self._changed.wait_for(lambda: not self._inside, seconds)
            if is_empty:
                yield True
                return
        finally:
            if is_mine:
                with self._lock:
                    self._closed = False
                    self._changed.notify_all()
        yield False


CAPTURES = Gate()
