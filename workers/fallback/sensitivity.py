"""Tell a wrong result from one that the model itself does not determine.

Some models blow rounding up. A vocoder that takes the phase of a near-silent spectrum gives another
waveform when the last bit of an input changes.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import numpy as np

from farm.results import OutputError, Verification
from farm.workers.verify.cases import Case
from farm.workers.verify.comparison import Comparison
from farm.workers.verify.inputs import Array

Arrays = dict[str, Array]

_ALIKE = 4  # two draws of an error that has saturated are within this factor of one another


def discount_sensitivity(
    verification: Verification,
    new_comparison: Callable[[], Comparison],
    compared: Iterable[tuple[Case, Arrays]],
    original: Callable[[Arrays], Arrays],
) -> Verification:
    """A mismatch becomes "not-compared" if the original is as far from itself on inputs one bit away.

    `compared` has each case with the original's outputs.
    """
    failed = [output for output in verification.outputs if not output.passed]
    if not failed or any(output.max_rel_error is None for output in failed):
        return verification
    control = new_comparison()
    for case, expected in compared:
        moved = original(_nudged(case.feed))
        if all(moved[name].shape == array.shape for name, array in expected.items()):
            control.add(replace(case, answers=None), expected, moved)
    drifts = {output.name: output for output in control.result().outputs if not output.passed}
    if not all(output.name in drifts and _is_alike(output, drifts[output.name]) for output in failed):
        return verification
    notes = {
        output.name: f"output {output.name} is too sensitive to compare: it differs by up to "
        f"{output.max_abs_error:.3g}, and the model's own moves by up to "
        f"{drifts[output.name].max_abs_error:.3g} when the last bit of its inputs changes"
        for output in failed
    }
    excused = {"passed": True, "detail": "too sensitive: not compared"}
    outputs = tuple(o.model_copy(update=excused) if o.name in notes else o for o in verification.outputs)
    reason = "; ".join(notes.values())
    return verification.model_copy(update={"outcome": "not-compared", "reason": reason, "outputs": outputs})


def _nudged(feed: Mapping[str, Array]) -> Arrays:
    """Whole numbers stay: they are often counts or flags, on which a model rightly takes a step."""
    random = np.random.default_rng(0)
    nudged = dict(feed)
    for name, array in feed.items():
        if array.dtype.kind == "f":
            towards = random.choice([-np.inf, np.inf], array.shape).astype(array.dtype)
            nudged[name] = np.where(array == np.round(array), array, np.nextafter(array, towards))
    return nudged


def _is_alike(error: OutputError, drift: OutputError) -> bool:
    return (error.max_rel_error or 0) <= _ALIKE * (drift.max_rel_error or 0)
