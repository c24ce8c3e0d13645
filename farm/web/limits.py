"""How much one token may ask of the server. docs/teams.md states these."""

import time

from farm.errors import InputError

REQUESTS_A_SECOND = 200
REQUESTS_AT_ONCE = 1000
MOST_UNFINISHED_JOBS = 10_000
MOST_FILES_A_JOB = 12_000
UPLOADS_AT_ONCE = 8  # of all tokens together there may be twice as many
SILENT_SECONDS = 30  # in the middle of a request's body


class TooManyError(InputError):
    code = "rate"


class Rates:
    """A bucket for each token. Only the event loop uses it."""

    def __init__(self) -> None:
        self._buckets: dict[str, tuple[float, float]] = {}

    def count(self, name: str) -> None:
        now = time.monotonic()
        left, then = self._buckets.get(name, (REQUESTS_AT_ONCE, now))
        left = min(REQUESTS_AT_ONCE, left + (now - then) * REQUESTS_A_SECOND)
        self._buckets[name] = (left - (left >= 1), now)
        if left < 1:
            raise TooManyError(
                f"the token {name} has sent over {REQUESTS_A_SECOND} requests a second",
                "wait a second, and go on",
            )
