"""Every error that the farm reports says what is wrong, and what to do next."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import ClassVar

from farm.text import redact


class FarmError(Exception):
    """The root of the farm's errors. Anything else that escapes is a bug."""

    exit_status: ClassVar[int] = 1
    code: str = "error"

    def __init__(self, message: str, hint: str = "", *, code: str | None = None) -> None:
        message = redact(message)  # it may quote what the user gave, or what a library said
        super().__init__(message)
        self.message = message
        self.hint = hint
        if code:
            self.code = code

    def __str__(self) -> str:
        return f"{self.message}\nhint: {self.hint}" if self.hint else self.message


class InputError(FarmError):
    """A flag, file or value that the user gave cannot be used."""

    exit_status = 2
    code = "bad-input"


class UnreachableError(FarmError):
    """The database, broker or store does not answer, or cannot be used as it is."""

    exit_status = 3
    code = "unreachable"


class AccessError(FarmError):
    """The server does not take the token, or the token may not do this."""

    exit_status = 3
    code = "forbidden"


class JobFailedError(FarmError):
    """A result was asked of a job that has none."""

    code = "job-failed"


class ModelError(FarmError):
    """The model cannot be built as asked. Trying again would not help."""

    code = "model"


class MachineError(FarmError):
    """The machine let a build down. Another try, or another machine, may succeed."""

    code = "machine"


@contextmanager
def on_os_error(message: str, hint: str, kind: type[FarmError] = InputError) -> Iterator[None]:
    """Raise the farm's own error in place of an OSError, with the system's reason after the message."""
    try:
        yield
    except OSError as error:
        raise kind(f"{message}: {error.strerror}", hint) from None


@contextmanager
def on_missing_package() -> Iterator[None]:
    """An install that only serves engines lacks most of the farm's dependencies."""
    try:
        yield
    except ModuleNotFoundError as error:
        if not error.name or "." in error.name:
            raise
        raise InputError(
            f"this needs the module {error.name}, which is not installed",
            "install trt-farm with all its dependencies, that is, without --no-deps",
            code="missing-package",
        ) from None


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A clause that names the nearest choice, to start a hint with, or nothing."""
    from difflib import get_close_matches

    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = get_close_matches(word.lower(), by_lower_case, n=1)
    return f"did you mean {by_lower_case[nearest[0]]}? " if nearest else ""


def listed(names: Iterable[str], most: int = 12) -> str:
    names = list(names)
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def one_error(problems: Iterable[tuple[str, InputError]]) -> InputError:
    """One error that tells of several, each after the place where it was found."""
    distinct = {(f"{place}: {e.message}" if place else e.message): e for place, e in problems}
    if len(distinct) == 1:
        [(message, error)] = distinct.items()
        return InputError(message, error.hint, code=error.code)
    lines = [f"{message}\n  hint: {error.hint}" for message, error in distinct.items()]
    more = [f"... and {len(lines) - 50} more"] if len(lines) > 50 else []
    return InputError("\n".join([f"{len(lines)} problems", *lines[:50], *more]), "nothing was queued")
