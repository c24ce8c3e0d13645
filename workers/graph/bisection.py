"""Find by halving where a model first goes wrong, when each look costs a build."""

import time
from collections.abc import Callable, Sequence

MOST_BUILDS = 14
_SECONDS = 600


def bisect(
    count: int,
    is_wrong: Callable[[int], bool | None],
    *,
    hints: Sequence[int] = (),
    near: int = 1,
    builds: int = MOST_BUILDS,
) -> tuple[int, int]:
    """The last of `count` places at which a cut was right or -1, and the first where it was wrong or `count`.

    `is_wrong` gives None for a place at which it cannot tell. The `hints` are tried first. The search ends
    when the two are `near`, or when its builds or its time are spent.
    """
    right, wrong, unknown, deadline = -1, count, set[int](), time.monotonic() + _SECONDS
    for _ in range(builds):
        places = [place for place in range(right + 1, wrong) if place not in unknown]
        if not places or (wrong < count and wrong - right <= near) or time.monotonic() > deadline:
            break
        place = next((hint for hint in hints if hint in places), places[len(places) // 2])
        if (found := is_wrong(place)) is None:
            unknown.add(place)
        else:
            right, wrong = (right, place) if found else (place, wrong)
    return right, wrong
