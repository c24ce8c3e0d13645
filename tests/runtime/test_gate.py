import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from farm.runtime.gate import Gate

LONG = 30


def test_threads_are_inside_together():
    gate, all_inside = Gate(), threading.Barrier(3)

    def meet(_):
        with gate:
            return all_inside.wait(LONG)

    with ThreadPoolExecutor(3) as pool:
        assert sorted(pool.map(meet, range(3))) == [0, 1, 2]


def test_whoever_is_alone_meets_nobody_and_is_not_starved():
    gate, present, done = Gate(), [], threading.Event()

    def pass_through():
        while not done.is_set():
            with gate:
                present.append("crowd")
                time.sleep(0.0005)
                present.remove("crowd")

    def be_alone(_):
        with gate.alone(LONG) as is_alone:
            present.append("one")
            time.sleep(0.0005)
            met = list(present)
            present.remove("one")
        return is_alone, met

    with ThreadPoolExecutor(6) as pool:
        for _ in range(3):
            pool.submit(pass_through)
        try:
            assert list(pool.map(be_alone, range(60))) == [(True, ["one"])] * 60
        finally:
            done.set()


def test_giving_up_holds_nobody_back():
    gate = Gate()

    def pass_through():
        with gate:
            return True

    with ThreadPoolExecutor(1) as pool, gate, gate.alone(0.01) as is_alone:
        assert not is_alone
        assert pool.submit(pass_through).result(LONG)


def test_giving_up_does_not_open_the_gate_on_another():
    gate = Gate()
    with gate.alone(0) as first:
        for _ in range(2):
            with gate.alone(0.01) as second:
                assert (first, second) == (True, False)


def test_an_error_leaves_the_gate_open():
    gate = Gate()
    for way_in in (gate, gate.alone(0)):
        with pytest.raises(KeyError), way_in:
            raise KeyError
    with gate.alone(0) as is_alone:
        assert is_alone
