"""The gate's statistics, on a clock that the test winds, with noise like a busy machine's."""

import numpy as np
import pytest

from farm.runtime.turns import Turns, ratio_of


class Machine:
    """Its speed wanders, a call in twenty stalls, and the first call after another engine's is cold."""

    def __init__(self, seed, jitter=0.05):
        self.random, self.jitter = np.random.default_rng(seed), jitter
        self.now, self.pace, self.last = 0.0, 1.0, None

    def engine(self, seconds):
        def call():
            self.pace = np.clip(self.pace * np.exp(self.random.normal(0, 0.01)), 0.5, 2)
            stall, cold = 1 + 20 * (self.random.random() < 0.05), 1 + (self.last is not call)
            self.now += seconds * self.pace * stall * cold * np.exp(self.random.normal(0, self.jitter))
            self.last = call

        return call

    def ratio(self, *seconds):
        return ratio_of(Turns([self.engine(own) for own in seconds], lambda: self.now).take_for(1, 1.05))


@pytest.mark.parametrize("jitter", [0.05, 0.5])
def test_noise_is_no_regression(jitter):
    assert max(Machine(seed, jitter).ratio(1e-3, 1e-3).low for seed in range(20)) < 1.02


@pytest.mark.parametrize("seconds", [3e-4, 4e-3])
def test_a_tenth_slower_is_clear_of_a_twentieth(seconds):
    found = [Machine(seed).ratio(seconds, 1.1 * seconds) for seed in range(10)]
    assert all(1.05 < own.low < 1.1 < own.high for own in found), found


def test_a_steady_drift_cancels():
    clock = [0.0]

    def call():
        clock[0] += 0.1 + clock[0] / 100

    assert ratio_of(Turns([call, call], lambda: clock[0]).take()).value == pytest.approx(1, abs=1e-3)


def test_a_few_rounds_prove_nothing():
    assert ratio_of(np.array([[1.0, 2.0]] * 10)) == (0, 2, np.inf)
