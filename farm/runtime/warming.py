"""Get every exact profile ready at load, so that no call waits for a context, kernels or a CUDA graph."""

from contextlib import suppress
from typing import TYPE_CHECKING

from farm.errors import InputError
from farm.records.profile import first_fit, is_exact
from farm.runtime.errors import GpuMemoryError
from farm.runtime.runner import Runner
from farm.runtime.timing import filler

if TYPE_CHECKING:
    from farm.runtime.bundle import Bundle

_CALLS_TO_A_REPLAY = 3


def warm_up(whole: "Runner | Bundle") -> None:
    for runner in [whole] if isinstance(whole, Runner) else whole.runners.values():
        _warm(runner)


def _warm(runner: Runner) -> None:
    """A profile that does not fit in memory is left to fail on its first call."""
    result = runner.engine.result
    feeds = []
    for index, profile in enumerate(result.profiles or ({},)):
        sizes = {name: bounds.max for name, bounds in profile.items()}
        if is_exact(profile) and first_fit(result.profiles, sizes, sizes) == index:
            with suppress(GpuMemoryError):
                if runner.is_known_to_end(index) or result.padding:
                    feeds.append(
                        {port.name: filler(port, profile.get(port.name)) for port in runner.engine.inputs}
                    )
    # A graph holds addresses, so the first round lets the memory that the profiles share grow to its size.
    for calls in (1, _CALLS_TO_A_REPLAY):
        for feed in feeds:
            with suppress(GpuMemoryError, InputError):
                results = [runner.run(feed) for _ in range(calls)]  # held, as a caller holds its last result
                del results
